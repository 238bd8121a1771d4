"""Checks that do not wait for their device, and are judged at the next flush."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import repeat, starmap
from operator import itemgetter
from typing import Any

from tensorsan._census import Counts, combine, count, cuda, portable
from tensorsan._census.backends import Lane, lane_of
from tensorsan._census.codes import NOTHING, Request, request, storage_code
from tensorsan._checks.mode import EVERY_COUNT, INFO, SUBNORMAL
from tensorsan._checks.verdict import Call, Outcome, Site, judge, log
from tensorsan._errors import TensorsanError
from tensorsan._views import Array, Foreign, Index, Piece, Storage, StridedView, pieces_of
from tensorsan._views.containers import Leaf
from tensorsan._views.dynamo import uncompiled
from tensorsan._views.strided import OnGpu

# A program that never flushes must not grow for ever. Beyond these, the oldest checks are settled early.
_MOST_PORTABLE = 4096
_MOST_OUTCOMES = 1000
_WORTH_COLLECTING = 64

Pending = tuple[int, Call | Site, str, Array, list[Any]]
"""A serial number, the check, the path, the array's outline, and for each piece its counts, or None until they come."""
Address = tuple[Pending, int]

barriers: list[Callable[[], object]] = []
"""Each waits until a framework's compiled code has handed over its checks."""


def _call(site: Call | Site) -> Call:
    return site if isinstance(site, Call) else Call.at(*site)


class _Gpu:
    def __init__(self, index: int, deliver: Callable[[Pending, int, Counts], None]) -> None:
        self.queue = cuda.Queue(index)
        self.queued: deque[Address] = deque()
        self.watches = cuda.Watches(index)
        self.watched: dict[int, Address] = {}
        self._deliver = deliver

    def put(self, requests: list[Request], addresses: list[Address], stream: int) -> None:
        self.collect(wait=len(self.queued) + len(requests) > self.queue.capacity)
        self.queue.put_many(requests, stream)
        self.queued += addresses

    def collect(self, wait: bool) -> None:
        results = self.queue.take(wait)
        # All leave the line at once, so that a Ctrl-C in the loop cannot give later results to the wrong checks.
        addresses = list(starmap(self.queued.popleft, repeat((), len(results))))
        for (pending, piece), found in zip(addresses, results, strict=True):
            if found.first_bad != -1 or pending[1][0] & EVERY_COUNT or len(pending[4]) > 1:
                self._deliver(pending, piece, found)

    def replays(self) -> list[Outcome]:
        news = self.watches.news() if self.watched else {}
        by_array: dict[int, tuple[Pending, list[Counts], list[tuple[int, int]]]] = {}
        for watch, (replays, faults, found) in news.items():
            pending, piece = self.watched[watch]
            _, counts, tallies = by_array.setdefault(id(pending), (pending, [NOTHING] * len(pending[4]), []))
            counts[piece] = found
            tallies.append((faults, replays))
        outcomes = []
        for (_, site, path, array, _), counts, tallies in by_array.values():
            faults, replays = max(tallies)
            remark = f"abnormal in {faults:,} of {replays:,}" if faults else f"normal in all {replays:,}"
            remark += " replays of its CUDA graph" + "; this is the first" * (faults > 1)
            outcomes.append(Outcome(_call(site), path, array, combine(array, counts), remark=remark))
        return outcomes


class _Backlog:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.serial = 0
        self.gpus: dict[int, _Gpu] = {}
        self.portable: deque[tuple[Pending, int, Callable[[], Counts]]] = deque()
        self.outcomes: list[tuple[int, Outcome]] = []
        self.more_failures = 0
        self.error: ValueError | None = None

    def add(self, leaves: Sequence[Leaf], call: Call) -> None:
        lanes: dict[Lane, tuple[list[Request], list[Address]]] = {}
        for path, _, array in leaves:
            pieces = pieces_of(array)
            self.serial += 1
            pending: Pending = self.serial, call, path, array.outline(), [None] * len(pieces)
            for number, piece in enumerate(pieces):
                if isinstance(piece, StridedView) and piece.gpu is not None:
                    requests, addresses = lanes.setdefault(lane_of(piece), ([], []))
                    requests.append(request(piece))
                    addresses.append((pending, number))
                elif isinstance(piece, Foreign):
                    self.portable.append((pending, number, portable.start(piece)))
                else:
                    self.deliver(pending, number, count(piece))
        for (index, stream), (requests, addresses) in lanes.items():
            gpu = self.gpus.get(index) or self.gpus.setdefault(index, _Gpu(index, self.deliver))
            most = gpu.queue.capacity
            for at in range(0, len(requests), most):
                if gpu.queue.is_capturing(stream):
                    first = gpu.watches.put_many(requests[at : at + most], stream, bool(call.bits & SUBNORMAL))
                    gpu.watched.update(enumerate(addresses[at : at + most], first))
                else:
                    gpu.put(requests[at : at + most], addresses[at : at + most], stream)
        self.finish_portable(keep=_MOST_PORTABLE)

    def finish_portable(self, keep: int) -> None:
        while len(self.portable) > keep:
            pending, piece, finish = self.portable.popleft()
            self.deliver(pending, piece, finish())

    def deliver(self, pending: Pending, piece: int, found: Counts) -> None:
        """Keep the outcome of an array's last piece, if the flush has anything to say about it."""
        serial, site, path, array, counts = pending
        call = _call(site)
        counts[piece] = found
        if not all(reversed(counts)):
            return
        if not call.bits & EVERY_COUNT and all(each.first_bad == -1 for each in counts):
            return
        try:
            outcome = Outcome(call, path, array, combine(array, counts), remark="the check was deferred")
        except ValueError as error:  # it belongs to the flush, not to whichever check came next
            self.error = self.error or ValueError(f"cannot check {path}: {error}")
            return
        if not (outcome.abnormal or call.bits & INFO):
            return
        if len(self.outcomes) < _MOST_OUTCOMES or (outcome.fails and not any(kept.fails for _, kept in self.outcomes)):
            self.outcomes.append((serial, outcome))
        elif outcome.fails:
            self.more_failures += 1
        else:
            judge([outcome])


_backlog = _Backlog()


def defer(leaves: Sequence[Leaf], call: Call) -> None:
    with _backlog.lock:
        _backlog.add(leaves, call)


def defer_quickly(path: str, memory: OnGpu, site: Site) -> bool:
    """The everyday case, in a third of the time of `defer`. Returns False if it is not that case after all."""
    backlog = _backlog
    address, storage, shape, strides, index, stream = memory
    with backlog.lock:
        gpu = backlog.gpus.get(index)
        if gpu is None or (stream and gpu.queue.is_capturing(stream)):
            return False
        if len(gpu.queued) >= _WORTH_COLLECTING:
            gpu.collect(wait=len(gpu.queued) == gpu.queue.capacity)
        code, outline = _code_and_outline(storage, shape)
        gpu.queue.put(address, code, shape, strides, stream)
        backlog.serial += 1
        gpu.queued.append(((backlog.serial, site, path, outline, [None]), 0))
    return True


@lru_cache(1024)
def _code_and_outline(storage: Storage, shape: Index) -> tuple[int, Piece]:
    return storage_code(storage), Piece(storage.format, shape, "cuda")


@uncompiled
def flush() -> None:
    """Wait for the deferred checks of every thread, and for CUDA graphs that hold checks, and judge them."""
    for barrier in barriers:
        barrier()
    backlog = _backlog
    with backlog.lock:
        backlog.finish_portable(keep=0)
        for gpu in backlog.gpus.values():
            gpu.collect(wait=True)
        outcomes = [outcome for _, outcome in sorted(backlog.outcomes, key=itemgetter(0))]
        outcomes += [outcome for gpu in backlog.gpus.values() for outcome in gpu.replays()]
        more_failures, error = backlog.more_failures, backlog.error
        backlog.outcomes, backlog.more_failures, backlog.error = [], 0, None
    judge(outcomes, more_failures)
    if error:
        raise error


@atexit.register
def _flush_at_exit() -> None:
    try:
        flush()
    except (TensorsanError, ValueError) as error:
        log(logging.ERROR, f"tensorsan: the program ended without flush(), which would have raised:\n{error}")


def _start_afresh() -> None:
    """The parent judges its own checks, and one of its threads may have held the lock."""
    global _backlog
    _backlog = _Backlog()


os.register_at_fork(after_in_child=_start_afresh)
