"""Brings what a DataLoader's workers compute onto the tape of the process that uses their batches.

Each batch travels with its piece of the worker's tape and with its shadows. The piece is spliced in when the program
takes the batch, and not when it arrives, so the tape does not depend on how far the workers have run ahead.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.patches import Patch, Watch, unwatched
from tensorsan._frontends.torch.results.frontend import TorchResults
from tensorsan._frontends.torch.results.memory import layout_of, parts_of
from tensorsan._patching import wrap
from tensorsan._trace.results import Recording
from tensorsan._trace.substitutes import Substitutes
from tensorsan._trace.tape_pieces import Cutter, Piece, Splicer
from tensorsan._views.results import contents_of

if TYPE_CHECKING:
    from tensorsan._patching import Undo

WHAT = "what a DataLoader's workers computed"
_UNRECORDED = "they were spawned, or started before the call; use forked ones that end with it, or `tensorsan compare`"
_UNMATCHED = "a batch was rearranged on its way from the worker"


class _Label(NamedTuple):
    pid: int
    number: int
    """Among the worker's batches."""
    forked_from: uuid.UUID | None
    """The recording whose results it has too."""
    recording: Recording


class _Held(NamedTuple):
    """What is known of one tensor of a batch."""

    shape: tuple[int, ...]
    result: int
    shadows: list[Tensor]


@dataclass(eq=False)
class _Parcel:
    batch: object
    label: _Label
    history: bytes
    """The piece, and a `_Held` for each tensor. Pickled at once, since the worker goes on before the queue sends it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.batch, self.label, self.history)


@dataclass
class _Worker:
    splicer: Splicer
    spliced: int = 0
    waiting: list[_Parcel] = field(default_factory=list)


class Loaders:
    """Both ends, since a forked worker has a copy of its parent's."""

    def __init__(self, frontend: TorchResults) -> None:
        self._frontend, self._writer, self._ops = frontend, frontend.writer, frontend.ops
        self._id = uuid.uuid4()
        self._workers: dict[int, _Worker] = {}
        self._iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._label, self._cutter = _Label(os.getpid(), 0, None, frontend.recording), Cutter(self._writer)
        _open[frontend] = self
        frontend.restore.callback(_open.pop, frontend)

    def forked(self) -> None:
        self._label = _Label(os.getpid(), 0, self._id, self._frontend.recording)
        self._cutter = Cutter.after_fork(self._writer)
        self._id, self._workers = uuid.uuid4(), {}

    def pack(self, batch: object, frame: FrameType) -> object:
        frontend, shadows = self._frontend, self._ops.shadows
        with frontend.paused(), frontend.session.record_tracer_errors(WHAT), private.no_torch_function():
            at, held = frontend.at(frame), []
            for tensor in _tensors_in(batch):
                result = self._ops.dataflow.read(tensor, at) if self._writer.records_results else -1
                lanes = (shadows and shadows.stored(tensor)) or []
                held.append(_Held(tuple(tensor.shape), result, [lane.clone() for lane in lanes]))
            piece = self._cutter.cut(each.result for each in held)
            piece.gaps += frontend.session.report().unchecked
            label, self._label = self._label, self._label._replace(number=self._label.number + 1)
            return _Parcel(batch, label, pickle.dumps((piece, held), pickle.HIGHEST_PROTOCOL))
        return batch

    def arrived(self, parcel: _Parcel) -> None:
        label = parcel.label
        if label.forked_from in (None, self._id) and label.recording == self._frontend.recording:
            self._workers.setdefault(label.pid, _Worker(Splicer(self._writer))).waiting.append(parcel)

    def parcel_of(self, batch: object, pids: list[int] | None = None) -> _Parcel | None:
        workers = (worker for pid, worker in list(self._workers.items()) if pids is None or pid in pids)
        return next((each for worker in workers for each in worker.waiting if each.batch is batch), None)

    def taken(self, iterator: Any, pids: list[int], batch: object) -> None:
        if iterator not in self._iterators:
            self._iterators.add(iterator)
            weakref.finalize(iterator, _forget, self._workers, pids)
        if (parcel := self.parcel_of(batch, pids)) is None:
            self._writer.leave_unchecked(WHAT, _UNRECORDED)
            return
        worker = self._workers[parcel.label.pid]
        while (first := worker.waiting.pop(0)).label.number == worker.spliced:
            # Only our own workers write to the loader's queue, whose batches are pickles too.
            history: tuple[Piece, list[_Held]] = pickle.loads(first.history)
            worker.splicer.splice(history[0], self._frontend.op_context.step, is_used=first is parcel)
            worker.spliced += 1
            if first is parcel:
                self._take_up(_tensors_in(batch), history[1], worker.splicer)
                return
        self._writer.leave_unchecked(WHAT, _UNRECORDED)

    def _take_up(self, tensors: list[Tensor], held: list[_Held], splicer: Splicer) -> None:
        if [tuple(tensor.shape) for tensor in tensors] != [each.shape for each in held]:
            self._writer.leave_unchecked(WHAT, _UNMATCHED)
            return
        for tensor in tensors:
            self._ops.memories.forget(tensor)
        for tensor, each in zip(tensors, held, strict=True):
            memory = self._ops.memories.of(tensor)
            memory.result, memory.is_old = splicer.id_of(each.result), False
            if self._frontend.recording.close:
                memory.views = {**(memory.views or {}), layout_of(tensor): memory.result}
            if each.shadows and self._ops.shadows:
                for view, lane in zip(self._ops.shadows.writable(tensor), each.shadows, strict=True):
                    # An expanded tensor cannot be written as it is.
                    once = tuple(slice(None if stride else 1) for stride in view.stride())
                    view[once].copy_(lane[once])


_open: dict[TorchResults, Loaders] = {}


def watch_loaders(find: Callable[[], TorchResults | None]) -> list[Patch]:
    return [
        Patch(*private.NEXT_BATCH, _next_batch, find),
        # Its ops only rebuild tensors, in the order in which they happen to arrive.
        Patch(*private.RECEIVE_BATCH, unwatched, find),
        Patch(*private.PIN_BATCH, _pinned, find),
    ]


def pack_batches(find: Callable[[], TorchResults | None]) -> Undo:
    def packing(fetch: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(fetch)
        def fetch_and_pack(*args: Any, **kwargs: Any) -> object:
            caller = sys._getframe(1)
            is_sent = caller.f_code.co_name == private.WORKER_LOOP and torch.utils.data.get_worker_info() is not None
            if not is_sent or (frontend := find()) is None:
                return fetch(*args, **kwargs)
            # Substitutes are planned by the ids of the parent's tape, which mean other results here.
            frontend.writer.substitutes = Substitutes(Recording(), frontend.writer.tape)
            return _open[frontend].pack(fetch(*args, **kwargs), caller)

        return fetch_and_pack

    undos = [wrap(fetcher, "fetch", packing) for fetcher in private.FETCHERS]
    return lambda: [undo() for undo in undos]


def _next_batch(frontend: TorchResults, frame: FrameType, iterator: Any) -> Watch:
    pids = private.workers_of(iterator)
    batch = yield
    if pids:
        with frontend.paused():
            _open[frontend].taken(iterator, pids, batch)


def _pinned(frontend: TorchResults, frame: FrameType, batch: object, *args: Any, **kwargs: Any) -> Watch:
    if (parcel := _open[frontend].parcel_of(batch)) is None:
        yield
        return
    with frontend.paused():
        parcel.batch = yield


def _unpack(batch: object, label: _Label, history: bytes) -> object:
    """The loader gets the plain batch, also if the recording has ended since."""
    for loaders in list(_open.values()):
        loaders.arrived(_Parcel(batch, label, history))
    return batch


def _tensors_in(batch: object) -> list[Tensor]:
    return parts_of(leaf for _, leaf in contents_of(batch).arrays)


def _forget(workers: dict[int, _Worker], pids: list[int]) -> None:
    for pid in pids:
        workers.pop(pid, None)


def _after_fork() -> None:
    for loaders in _open.values():
        loaders.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
