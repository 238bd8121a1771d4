"""Gives the operands and the result of the instruction that a frame is running.

NumPy tells of an error, but not of the arrays, and no API shows a frame's stack of values. This file holds all that is
used of CPython's private layout, which is the same from 3.11 to 3.13. Elsewhere it gives nothing.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import itertools
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from tensorsan._frontends.numpy.entry_points import entry_point

SUPPORTED = (
    sys.implementation.name == "cpython"
    and (3, 11) <= sys.version_info[:2] <= (3, 13)
    and object.__basicsize__ == 16  # 64 bits, with the GIL, and no debug build
)

_DATA, _SLOTS = 24, 72
"""Offsets: of the interpreter's frame in a frame object, and in that of the variables, which the stack follows."""
_CODE = 32 if sys.version_info[:2] == (3, 11) else 0
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_ENDS |= {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_CALLS = "PRECALL", "CALL", "CALL_KW"
_MOST_CALLS = 50_000
"""While a result is awaited, each Python call is slower. So a long call into a library is given up."""

_word_at = ctypes.c_size_t.from_address


class _Awaited(threading.local):
    def __init__(self) -> None:
        self.takers: dict[FrameType, Callable[[Any], None]] = {}
        self.calls = 0


_awaited = _Awaited()


def operands(frame: FrameType) -> list[Any] | None:
    """For a frame that has called C from an operator or a call: the operands, or the callable and its arguments."""
    span = _operand_slots(frame.f_code).get(frame.f_lasti) if SUPPORTED else None
    if span is None or (data := _data_of(frame)) is None:
        return None
    return [_object_at(address) for slot in span if (address := _word_at(data + _SLOTS + 8 * slot).value)]


def await_result(frame: FrameType, take: Callable[[Any], None]) -> bool:
    """Call `take` once the frame's instruction has ended, with its result or None. False if that cannot be done.

    It cannot while a debugger or a coverage tool traces the thread.
    """
    if not SUPPORTED or sys.gettrace() not in (None, _on_call) or frame.f_trace is not None:
        return False
    instruction = _instructions(frame.f_code).get(frame.f_lasti)
    if instruction is None or instruction.opname not in ("BINARY_OP", "CALL_FUNCTION_EX", *_CALLS):
        return False
    _awaited.takers[frame], _awaited.calls = take, 0
    # Python 3.12 needs the flag before the thread's function is set, and 3.13 needs the frame's function after it.
    frame.f_trace_lines, frame.f_trace_opcodes = False, True
    sys.settrace(_on_call)
    frame.f_trace = _on_step
    return True


@entry_point
def _on_call(frame: FrameType, event: str, argument: Any) -> None:
    _awaited.calls += 1
    if _awaited.calls > _MOST_CALLS:
        for each in reversed(list(_awaited.takers)):
            _finish(each, None)


@entry_point
def _on_step(frame: FrameType, event: str, argument: Any) -> None:
    _finish(frame, _top(frame) if event == "opcode" else None)


def _finish(frame: FrameType, result: Any) -> None:
    frame.f_trace_opcodes = False
    frame.f_trace, frame.f_trace_lines = None, True
    take = _awaited.takers.pop(frame, None)
    if not _awaited.takers and sys.gettrace() is _on_call:
        sys.settrace(None)
    if take is not None:
        take(result)


def _top(frame: FrameType) -> Any:
    code = frame.f_code
    height = stack_heights(code).get(frame.f_lasti)
    if not height or (data := _data_of(frame)) is None:
        return None
    address = _word_at(data + _SLOTS + 8 * (_variables(code) + height - 1)).value
    return _object_at(address) if address else None


def _data_of(frame: FrameType) -> int | None:
    data = _word_at(id(frame) + _DATA).value
    return data if data and _word_at(data + _CODE).value == id(frame.f_code) else None


def _object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value


def _variables(code: CodeType) -> int:
    return len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)


@functools.lru_cache(256)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    """By offset. A frame that has called Python may stand at the last of its instruction's caches."""
    instructions = list(dis.get_instructions(code))
    ends = [each.offset for each in instructions[1:]] + [len(code.co_code)]
    return {at: each for each, end in zip(instructions, ends, strict=True) for at in range(each.offset, end, 2)}


@functools.lru_cache(256)
def _operand_slots(code: CodeType) -> dict[int, range]:
    """Only these instructions keep all of their operands alive on the stack until they end."""
    first, instructions, found = _variables(code), _instructions(code), {}
    previous = None
    for offset, height in sorted(stack_heights(code).items()):
        instruction = instructions[offset]
        if instruction.opname == "BINARY_OP":
            found[offset] = range(first + height - 2, first + height)
        elif instruction.opname in _CALLS:
            count = instruction.arg or 0
            # In Python 3.11's books, PRECALL has already taken the arguments.
            end = first + height + (count if previous == "PRECALL" else 0) - (instruction.opname == "CALL_KW")
            found[offset] = range(end - count - 2, end)
        previous = previous if instruction.opname == "EXTENDED_ARG" else instruction.opname
    return found


@functools.lru_cache(256)
def stack_heights(code: CodeType) -> dict[int, int]:
    """How many values are on the stack before each instruction, as the compiler reckons it. Empty if in doubt."""
    instructions = _instructions(code)
    offsets = sorted({each.offset for each in instructions.values()})
    following = dict(itertools.pairwise(offsets))
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    waiting = [(0, 0), *((entry.target, entry.depth + entry.lasti + 1) for entry in handlers)]
    heights: dict[int, int] = {}
    while waiting:
        offset, height = waiting.pop()
        if not 0 <= height <= code.co_stacksize or heights.get(offset, height) != height:
            return {}
        if offset in heights:
            continue
        heights[offset] = height
        each = instructions[offset]
        if each.opcode in dis.hasjrel:
            waiting.append((each.argval, height + dis.stack_effect(each.opcode, each.arg, jump=True)))
        if each.opname not in _ENDS and offset in following:
            # A generator is sent a first value when it starts.
            effect = 1 if each.opname == "RETURN_GENERATOR" else dis.stack_effect(each.opcode, each.arg, jump=False)
            waiting.append((following[offset], height + effect))
    return heights
