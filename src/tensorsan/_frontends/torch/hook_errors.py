"""How errors pass between the program and the native hook, which can neither catch nor throw one."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from tensorsan._frontends.torch import private
from tensorsan._patching import SharedPatches
from tensorsan._trace.frames import hide_own_frames

# On a GPU these refuse a NaN with an assertion, after which the process cannot use the device.
_ASSERTING = "multinomial", "binary_cross_entropy", "bernoulli", "bernoulli_", "poisson"
_checks: list[Callable[[], None]] = []


def can_raise_in(frame: FrameType | None) -> bool:
    """The interpreter looks for a pending error at the end of each call.

    After an operator it would look only later, perhaps as the `__exit__` of a `with` begins, which then never runs.
    """
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("CALL", "PRECALL"))


def raising(error: BaseException) -> type[BaseException]:
    """A pending error must be a class. The interpreter calls this one, and gets the error itself."""
    return type(type(error).__name__, (type(error),), {"__new__": lambda *_: error})


def on_next_error(frame: FrameType, handler: Callable[[BaseException], None]) -> None:
    """Call the handler, which may raise another, if an error is the next thing that happens in this frame."""
    outer, own = sys.gettrace(), frame.f_trace

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        frame.f_trace = own
        sys.settrace(outer)
        if event == "exception":
            try:
                handler(argument[1])
            except BaseException as error:
                hide_own_frames(error)
                raise
        return own and own(frame, event, argument)

    frame.f_trace = private.uncompiled(on_event)
    sys.settrace(_trace_nothing)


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
