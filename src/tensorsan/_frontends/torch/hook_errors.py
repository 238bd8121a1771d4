"""How errors pass between the program and the native hook, which can neither catch nor throw one."""

from __future__ import annotations

import dis
import functools
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from tensorsan._frontends.torch import private
from tensorsan._patching import SharedPatches
from tensorsan._trace.frames import hide_own_frames

# On a GPU these refuse a NaN with an assertion, after which the process cannot use the device.
_ASSERTING = "multinomial", "binary_cross_entropy", "bernoulli", "bernoulli_", "poisson"
_checks: list[Callable[[], None]] = []
_dropped = threading.local()


class Resumption:
    """Runs code in the program's own frame as soon as that resumes after an op. There it may raise.

    It is a trace function for one event. An asynchronous exception would be swallowed by the first finalizer to run.
    """

    def __init__(self, frame: FrameType) -> None:
        self.on_error: Callable[[BaseException], None] | None = None
        """Called with the op's error, if that arrives."""
        self.then: Callable[[], None] | None = None
        """Called only where an error would be handled as one of the op's own, and no `__exit__` be skipped."""
        self.interrupt: BaseException | None = None
        self._offset = frame.f_lasti
        self._before = sys.gettrace(), frame.f_trace, frame.f_trace_opcodes
        frame.f_trace, frame.f_trace_opcodes = self, True
        sys.settrace(_trace_nothing)

    @classmethod
    def of(cls, frame: FrameType) -> Resumption:
        return frame.f_trace if isinstance(frame.f_trace, cls) and sys.gettrace() is _trace_nothing else cls(frame)

    @private.uncompiled
    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        outer, own, frame.f_trace_opcodes = self._before
        frame.f_trace = own
        sys.settrace(outer)
        try:
            if self.interrupt:
                raise self.interrupt
            if event == "exception" and self.on_error:
                self.on_error(argument[1])
            if self.then and _handler_at(frame.f_code, frame.f_lasti) == _handler_at(frame.f_code, self._offset):
                self.then()
        except BaseException as error:
            _dropped.function = outer
            hide_own_frames(error)
            raise
        return own and (own(frame, event, argument) if event != "opcode" or frame.f_trace_opcodes else own)


def restore_trace_function() -> None:
    """Python drops a thread's trace function, such as a coverage tool's, when a `Resumption` raises."""
    function, _dropped.function = getattr(_dropped, "function", None), None
    if function not in (None, _trace_nothing) and sys.gettrace() is None:
        sys.settrace(function)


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
