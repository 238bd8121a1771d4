"""Pins a GPU error on the op that caused it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from tensorsan._frontends.torch.indices import out_of_range
from tensorsan._frontends.torch.op_context import At, OpContext
from tensorsan._invocation import option, tracer
from tensorsan._render import phrases
from tensorsan._render.op_names import op_name
from tensorsan._views.pytrees import flatten
from tensorsan.status import Explanation, explain
from tensorsan.status._table import follows

listeners: list[Callable[[tuple[Explanation, ...]], None]] = []
"""Told of each GPU error that an op raises. With none, the exception gets a note instead."""

_TOLD = "_tensorsan_told"
_UNSEEN = "The GPU had failed before {} began, in a kernel that is not a PyTorch op."
_ADVICE_IF_UNSEEN = (
    "Suspect an extension, a Triton kernel, compiled code or a CUDA graph just before that line. "
    f"{option('eager')} looks inside compiled code, and compute-sanitizer names the kernel."
)
_ADVICE_IF_OUT_OF_RANGE = "Correct that value where it is made, or make the table or the layer large enough for it."
_ADVICE_IF_PINNED = "Check this op's operands. compute-sanitizer gives the kernel and the address."


class waited_for:
    """Waits for the GPU before an op and after it, so that an error between the two is that op's own."""

    def __init__(self, op_context: OpContext, op: str, args: Any, kwargs: Any, frame: FrameType | None) -> None:
        self._op_context, self._op, self._args, self._frame = op_context, op, args, frame
        self._devices = {getattr(leaf, "device", leaf) for leaf in flatten((args, kwargs)) if _is_on_gpu(leaf)}
        self._remark: str | None = None

    def __enter__(self) -> None:
        self._wait(self._unseen)
        # Once an assertion has failed, nothing can be read from the GPU.
        if self._devices:
            with contextlib.suppress(RuntimeError, IndexError):  # the op has a better error for wrong arguments
                self._remark = out_of_range(self._op, self._args)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            self._wait(self._blamed)
        elif self._devices and isinstance(error, RuntimeError):
            _tell(error, self._blamed)

    def _wait(self, with_place: Callable[[Explanation], Explanation]) -> None:
        try:
            # Not for the whole device: a collective on another stream may be waiting for this very rank.
            for device in self._devices:
                torch.cuda.current_stream(device).synchronize()
        except RuntimeError as error:
            _tell(error, with_place)
            raise

    def _blamed(self, status: Explanation) -> Explanation:
        status = _pinned(status, self._op_context.of(self._frame), self._op)
        if status.sticky and self._remark:
            return replace(status, notes=(self._remark,), causes="", advice=_ADVICE_IF_OUT_OF_RANGE)
        return replace(status, advice=_ADVICE_IF_PINNED) if tracer("sync") in status.advice else status

    def _unseen(self, status: Explanation) -> Explanation:
        at = _pinned(status, self._op_context.of(self._frame), self._op)
        note = _UNSEEN.format(" at ".join(filter(None, (op_name(self._op), phrases.place(at.file, at.line)))))
        return replace(status, notes=(note,), advice=_ADVICE_IF_UNSEEN)


def op_raised(at: At, op: str, error: BaseException) -> None:
    """Without waiting, only a lack of memory is known to be the op's own."""
    if listeners and isinstance(error, RuntimeError):
        own = isinstance(error, torch.OutOfMemoryError)
        _tell(error, lambda status: _pinned(status, at, op) if own else status)


def _is_on_gpu(leaf: object) -> bool:
    return leaf.is_cuda if isinstance(leaf, torch.Tensor) else isinstance(leaf, torch.device) and leaf.type == "cuda"


def _tell(error: RuntimeError, with_place: Callable[[Explanation], Explanation]) -> None:
    """An op that is made of others sees their errors again, and the innermost knows best."""
    if hasattr(error, _TOLD) or not (statuses := explain(error)):
        return
    setattr(error, _TOLD, True)
    if follows(statuses[0]):
        statuses = _sticky_error() + statuses
    root = with_place(statuses[0])
    for listener in listeners:
        listener((root, *statuses[1:]))
    if not listeners:
        culprit = phrases.join(root.op, phrases.module(root.module), phrases.place(root.file, root.line))
        error.add_note(" ".join(["tensorsan:", *([f"Caused by {culprit}."] if culprit else []), *root.notes]))


def _sticky_error() -> tuple[Explanation, ...]:
    """After a kernel has died, cuBLAS says only that it could not start. The runtime knows why."""
    try:
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            torch.cuda.current_stream().query()
    except RuntimeError as error:
        return explain(str(error))
    return ()


def _pinned(status: Explanation, at: At, op: str) -> Explanation:
    site, when = at
    status = replace(status, op=op, module=site.module(), phase=when.phase)
    return replace(status, file=line.file, line=line.line, source=line.source) if (line := site.line) else status
