"""Checks that do not wait for their device, and are judged at the next flush."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from tensorsan._census import Counts, combine, count, cuda, portable
from tensorsan._census.backends import Lane, lane_of
from tensorsan._census.codes import NOTHING, Request, request
from tensorsan._checks.mode import EVERY_COUNT, INFO, SUBNORMAL
from tensorsan._checks.verdict import Call, Outcome, judge, log
from tensorsan._errors import TensorsanError
from tensorsan._views import Array, Foreign, View, pieces_of
from tensorsan._views.containers import Leaf

# A program that never flushes must not grow for ever. Beyond these, the oldest checks are settled early.
_MOST_PENDING = 2 * cuda.Queue.capacity
_MOST_OUTCOMES = 1000
_WORTH_COLLECTING = 64

# For each piece: its counts, or a function that waits for them, or None until the GPU has sent them.
Pending = tuple[Call, str, Array, list[Any]]
Address = tuple[Pending, int]


class _Gpu:
    def __init__(self, index: int) -> None:
        self.queue = cuda.Queue(index)
        self.queued: deque[Address] = deque()
        self.arrived: deque[Counts] = deque()
        self.watches = cuda.Watches(index)
        self.watched: dict[int, Address] = {}

    def put(self, requests: list[Request], addresses: list[Address], stream: int) -> None:
        if len(self.queued) + len(requests) > self.queue.capacity:
            self.collect(wait=True)
        self.queue.put_many(requests, stream)
        self.queued += addresses

    def collect(self, wait: bool) -> None:
        # By way of an attribute, so that a Ctrl-C in the loop cannot give results to the wrong checks.
        self.arrived += self.queue.take(wait)
        while self.arrived:
            pending, piece = self.queued[0]
            pending[3][piece] = self.arrived[0]
            del self.queued[0], self.arrived[0]

    def replays(self) -> list[Outcome]:
        news = self.watches.news() if self.watched else {}
        by_array: dict[int, tuple[Pending, list[Counts], list[tuple[int, int]]]] = {}
        for watch, (replays, faults, found) in news.items():
            pending, piece = self.watched[watch]
            _, counts, tallies = by_array.setdefault(id(pending), (pending, [NOTHING] * len(pending[3]), []))
            counts[piece] = found
            tallies.append((faults, replays))
        outcomes = []
        for (call, path, array, _), counts, tallies in by_array.values():
            faults, replays = max(tallies)
            remark = f"abnormal in {faults:,} of {replays:,}" if faults else f"normal in all {replays:,}"
            remark += " replays of its CUDA graph" + "; this is the first" * (faults > 1)
            outcomes.append(Outcome(call, path, array, combine(array, counts), remark=remark))
        return outcomes


class _Backlog:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.gpus: dict[int, _Gpu] = {}
        self.pending: deque[Pending] = deque()
        self.outcomes: list[Outcome] = []
        self.more_failures = 0
        self.error: ValueError | None = None

    def add(self, leaves: Sequence[Leaf], call: Call) -> None:
        lanes: dict[Lane, tuple[list[Request], list[Address]]] = {}
        added = []
        for path, _, array in leaves:
            counts: list[Any] = []
            pending = call, path, array.outline(), counts
            for piece in pieces_of(array):
                if isinstance(piece, View) and piece.gpu is not None:
                    requests, addresses = lanes.setdefault(lane_of(piece), ([], []))
                    requests.append(request(piece))
                    addresses.append((pending, len(counts)))
                    counts.append(None)
                else:
                    counts.append(portable.start(piece) if isinstance(piece, Foreign) else count(piece))
            added.append(pending)
        for (index, stream), (requests, addresses) in lanes.items():
            gpu = self.gpus.get(index) or self.gpus.setdefault(index, _Gpu(index))
            gpu.collect(False)
            capturing, most = stream and gpu.queue.is_capturing(stream), gpu.queue.capacity
            for at in range(0, len(requests), most):
                if capturing:
                    first = gpu.watches.put_many(requests[at : at + most], stream, bool(call.bits & SUBNORMAL))
                    gpu.watched.update(enumerate(addresses[at : at + most], first))
                else:
                    gpu.put(requests[at : at + most], addresses[at : at + most], stream)
            if capturing:
                captured = {id(pending) for pending, _ in addresses}
                added = [pending for pending in added if id(pending) not in captured]
        self.pending += added
        self.settle(keep=_MOST_PENDING)

    def add_view(self, path: str, view: View, call: Call) -> bool:
        """The everyday case, in half the time of `add`. Returns False if it is not that case."""
        gpu = self.gpus.get(view.gpu)  # type: ignore[arg-type]
        if gpu is None or view.lent or (view.stream and gpu.queue.is_capturing(view.stream)):
            return False
        if len(gpu.queued) >= _WORTH_COLLECTING:
            gpu.collect(wait=len(gpu.queued) == gpu.queue.capacity)
            self.settle(keep=_MOST_PENDING)
        pending: Pending = call, path, view.outline(), [None]
        gpu.queue.put_many([request(view)], view.stream)
        gpu.queued.append((pending, 0))
        self.pending.append(pending)
        return True

    def settle(self, keep: int) -> None:
        """Turn finished checks into outcomes, and wait for the oldest while more than `keep` remain."""
        while self.pending:
            call, path, array, counts = self.pending[0]
            quiet = not call.bits & EVERY_COUNT
            for piece, found in enumerate(counts):
                if type(found) is not tuple:
                    if len(self.pending) <= keep:
                        return
                    found = counts[piece] = found() if found else self._wait_for(counts, piece)
                quiet = quiet and found[7] == -1
            self.pending.popleft()
            if not quiet:
                self._keep(call, path, array, counts)

    def _wait_for(self, counts: list[Any], piece: int) -> Any:
        for gpu in self.gpus.values():
            gpu.collect(wait=True)
        return counts[piece]

    def _keep(self, call: Call, path: str, array: Array, counts: list[Counts]) -> None:
        try:
            outcome = Outcome(call, path, array, combine(array, counts), remark="the check was deferred")
        except ValueError as error:  # it belongs to the flush, not to whichever check came next
            self.error = self.error or ValueError(f"cannot check {path}: {error}")
            return
        if not (outcome.abnormal or call.bits & INFO):
            return
        if len(self.outcomes) < _MOST_OUTCOMES or (outcome.fails and not any(each.fails for each in self.outcomes)):
            self.outcomes.append(outcome)
        elif outcome.fails:
            self.more_failures += 1
        else:
            judge([outcome])


_backlog = _Backlog()


def defer(leaves: Sequence[Leaf], call: Call) -> None:
    with _backlog.lock:
        _backlog.add(leaves, call)


def defer_view(path: str, view: View, call: Call) -> None:
    with _backlog.lock:
        if not _backlog.add_view(path, view, call):
            _backlog.add([(path, None, view)], call)


def flush() -> None:
    """Wait for the deferred checks of every thread, and for CUDA graphs that hold checks, and judge them."""
    with _backlog.lock:
        _backlog.settle(keep=0)
        replays = [outcome for gpu in _backlog.gpus.values() for outcome in gpu.replays()]
        outcomes, more_failures, error = _backlog.outcomes + replays, _backlog.more_failures, _backlog.error
        _backlog.outcomes, _backlog.more_failures, _backlog.error = [], 0, None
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
