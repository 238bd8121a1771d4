"""How errors pass between the program and the native hook, which can neither catch nor throw one."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from tensorsan._frontends.torch import private
from tensorsan._patching import SharedPatches
from tensorsan._trace.frames import hide_own_frames
from tensorsan._trace.session import Session

# On a GPU these refuse a NaN with an assertion, after which the process cannot use the device.
_ASSERTING = "multinomial", "binary_cross_entropy", "bernoulli", "bernoulli_", "poisson"
_INTERRUPTIBLE = "CALL", "JUMP_BACKWARD"
_checks: list[Callable[[], None]] = []


class Resumption:
    """Runs code in the program's own frame as soon as that resumes after an op. There it may raise.

    It is a trace function for a moment. An asynchronous exception would be swallowed by the first finalizer to run.
    """

    def __init__(self, frame: FrameType) -> None:
        self.on_error: Callable[[BaseException], None] | None = None
        """Called with the op's error, if that arrives."""
        self.interrupt: BaseException | None = None
        self._session: Session | None = None
        self._offset = frame.f_lasti
        self._last_call: int | None = self._offset
        self._before = sys.gettrace(), frame.f_trace, frame.f_trace_opcodes
        self._arm(frame)

    @classmethod
    def of(cls, frame: FrameType) -> Resumption:
        if not (isinstance(armed := frame.f_trace, cls) and sys.gettrace() is _trace_nothing):
            return cls(frame)
        armed._offset = armed._last_call = frame.f_lasti
        return armed

    def deliver(self, session: Session) -> None:
        """Raise the session's findings where the op's own error would be caught, or else when the frame returns.

        Anywhere else, the error might skip the `__exit__` of a `with` block.
        """
        self._session = session

    @private.uncompiled
    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        outer, own, frame.f_trace_opcodes = self._before
        frame.f_trace, on_error, self.on_error = own, self.on_error, None
        sys.settrace(outer)
        code, session = frame.f_code, self._session
        try:
            if self.interrupt and self._may_interrupt(frame, event):
                raise self.interrupt
            if event == "exception" and on_error:
                on_error(argument[1])
            if session and (event == "return" or _handler_at(code, frame.f_lasti) == _handler_at(code, self._offset)):
                session.deliver_news()
        except BaseException as error:
            frame.f_trace = _PutBack(frame, outer, own)
            hide_own_frames(error)
            raise
        own = own and (own(frame, event, argument) if event != "opcode" or frame.f_trace_opcodes else own)
        if not (self.interrupt or (session and session.has_news)) or event == "return":
            return own
        self._arm(frame)
        return self

    def _may_interrupt(self, frame: FrameType, event: str) -> bool:
        """Python itself raises a signal's error only at a call or a loop's turn, so it never skips an `__exit__`."""
        code, offset = frame.f_code, frame.f_lasti
        if event in ("return", "exception"):
            return True
        last = self._last_call
        if event == "opcode":
            self._last_call = offset if dis.opname[code.co_code[offset]].startswith(_INTERRUPTIBLE) else None
        return last is not None and _handler_at(code, last) == _handler_at(code, offset)

    def _arm(self, frame: FrameType) -> None:
        frame.f_trace, frame.f_trace_opcodes = self, True
        sys.settrace(_trace_nothing)


class _PutBack:
    """When a trace function raises, Python drops the thread's and then the frame's. A debugger's must come back."""

    def __init__(self, frame: FrameType, outer: Any, own: Any) -> None:
        self._frame, self._outer, self._own = frame, outer, own

    def __call__(self, *args: Any) -> None:
        pass

    def __del__(self) -> None:
        self._frame.f_trace = self._own
        sys.settrace(self._outer)


@functools.lru_cache(maxsize=256)
def _handler_at(code: CodeType, offset: int) -> int | None:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return next((each.target for each in entries if each.start <= offset < each.end), None)


@private.uncompiled
def _trace_nothing(frame: FrameType, event: str, argument: Any) -> None:
    return None


def raise_before_assertions(check: Callable[[], None]) -> Callable[[], None]:
    """Have `check`, which may raise, called between the hook's look at such an op's operands and its kernel."""
    _KERNELS.acquire()
    _checks.append(check)

    def undo() -> None:
        _checks.remove(check)
        _KERNELS.release()

    return undo


@private.uncompiled
def _check_first(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        for check in tuple(_checks):
            check()
        return private.call_backend(op, keys, args, kwargs)
    except BaseException as error:
        hide_own_frames(error)
        raise


def _register(undos: list[Callable[[], object]]) -> None:
    for name in _ASSERTING:
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            # Dropout draws with a number, and is too common to slow down.
            if not any(str(each.type) == "float" for each in private.schema_of(op).arguments):
                undos.append(private.run_before_backend(op, functools.partial(_check_first, op)))


_KERNELS = SharedPatches(_register)
