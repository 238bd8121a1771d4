"""Reads tensors into small buffers, on every core, and takes the census of each piece while it is in the cache."""

from __future__ import annotations

import ctypes
import io
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensorsan._census import cpu
from tensorsan._census.codes import storage_code
from tensorsan._census.result import unravel
from tensorsan._files import errors
from tensorsan._files.extents import Deferred, Extent
from tensorsan._files.listing import Tensor
from tensorsan._files.regions import File, Source
from tensorsan._views.piece import Index

_PIECE_BYTES = 1 << 20
# Small tensors share a read.
_READ_AHEAD_BYTES = 1 << 17
_JOB_BYTES = 32 << 20
_MOST_THREADS = 16

Tally = tuple[int, int, int, int, int, int, int, float, Index | None]
"""size, nan, posinf, neginf, zero, subnormal, at_max, max_abs and first_bad, as in a Census."""
EMPTY: Tally = (0, 0, 0, 0, 0, 0, 0, 0.0, None)
Job = list[tuple[int, Extent | Deferred]]
"""Parts, each with its tensor's number."""
Progress = Callable[[int, int], object]
"""Is told the bytes done and the bytes in all."""


class Results(NamedTuple):
    """Both by the tensor's number."""

    tallies: dict[int, Tally]
    failures: dict[int, str]

    def add(self, number: int, tally: Tally) -> None:
        if (other := self.tallies.get(number)) is not None:
            first = min((index for index in (tally[8], other[8]) if index is not None), default=None)
            tally = (*map(operator.add, tally[:7], other[:7]), max(tally[7], other[7]), first)  # type: ignore[assignment]
        self.tallies[number] = tally

    def absorb(self, other: Results) -> None:
        both = [(number, self.tallies[number]) for number in other.tallies if number in self.tallies]
        self.tallies.update(other.tallies)
        for number, tally in both:
            self.add(number, tally)
        self.failures.update(other.failures)


def total_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(part.bytes for tensor in tensors for part in tensor.parts)


def count(tensors: Sequence[Tensor], progress: Progress | None = None, rank: int = 0, ranks: int = 1) -> Results:
    """Count this rank's share of the bytes."""
    total, done = total_bytes(tensors), 0
    jobs = _jobs(tensors, total, rank, ranks)
    results = Results({}, {})
    lock, stop = threading.Lock(), threading.Event()
    crashes: list[BaseException] = []

    def work() -> None:
        nonlocal done
        try:
            with _Buffer() as buffer:
                while not stop.is_set():
                    with lock:
                        job, size = next(jobs, ([], 0))
                    if not job:
                        return
                    found = _run(job, buffer, stop)
                    with lock:
                        results.absorb(found)
                        done += size
                        if progress:
                            progress(min(done * ranks, total), total)
        except BaseException as crash:  # Ctrl-C too
            crashes.append(crash)
            stop.set()

    wanted = min(cpu.thread_limit(), _MOST_THREADS, total // ranks // _JOB_BYTES + 1)
    helpers = [threading.Thread(target=work, daemon=True) for _ in range(wanted - 1)]
    try:
        for helper in helpers:
            helper.start()
        work()
        for helper in helpers:
            helper.join()
    finally:
        stop.set()
    if crashes:
        raise crashes[0]
    return results


def _jobs(tensors: Sequence[Tensor], total: int, rank: int, ranks: int) -> Iterator[tuple[Job, int]]:
    """Each rank takes one stretch of the bytes: the pieces whose middle lies in it."""
    limit = max(min(_JOB_BYTES, total // ranks // 16), _READ_AHEAD_BYTES)
    begin, end = total * rank // ranks, total * (rank + 1) // ranks
    job: Job = []
    position = size = 0
    for number, tensor in enumerate(tensors):
        for part in tensor.parts:
            length = part.bytes
            if not length or position + length <= begin or position >= end:
                position += length
                continue
            divisible = length > limit and isinstance(part, Extent) and isinstance(part.source, File)
            for piece in part.split(limit) if divisible else (part,):  # type: ignore[union-attr]
                offset = (piece.start - part.start) // 8 if divisible else 0  # type: ignore[union-attr]
                piece_bytes = piece.bytes if divisible else length
                if begin <= position + offset + (piece_bytes - 1) // 2 < end:
                    job.append((number, piece))
                    size += piece_bytes
                if size >= limit:
                    yield job, size
                    job, size = [], 0
            position += length
    yield job, size


def _run(job: Job, buffer: _Buffer, stop: threading.Event) -> Results:
    results = Results({}, {})
    for number, part in job:
        try:
            if type(part) is Extent and part.span <= 8 * _PIECE_BYTES:
                results.add(number, buffer.census(part))
                continue
            for extent in part.find() if isinstance(part, Deferred) else (part,):
                for piece in extent.split(_PIECE_BYTES):
                    if stop.is_set():
                        return results
                    results.add(number, buffer.census(piece))
        except Exception as error:
            results.failures[number] = errors.cause_of(error)
            buffer.release()
    return results


class _Buffer:
    """The only memory that a kernel is ever pointed at."""

    def __init__(self) -> None:
        self._memory = memoryview(bytearray(_PIECE_BYTES + 1))
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._source: Source | None = None
        self._reader = io.RawIOBase()
        self._begin = self._end = 0

    def __enter__(self) -> _Buffer:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.release()

    def release(self) -> None:
        self._reader.close()
        self._source = None

    def census(self, piece: Extent) -> Tally:
        source, start, storage, shape, strides, span, origin = piece
        if not span:
            return EMPTY
        begin, end = start // 8, (start + span + 7) // 8
        if source is not self._source or begin < self._begin or end > self._end:
            self._fill(source, begin, end)
        counts = cpu.count(self._address, storage_code(storage), shape, strides, None, start - 8 * self._begin)
        first = None if counts[7] < 0 else unravel(counts[7], shape)
        if first and origin:
            first = tuple(map(operator.add, first, origin))
        return math.prod(shape), *counts[:7], first

    def _fill(self, source: Source, begin: int, end: int) -> None:
        if source is not self._source:
            self.release()
            self._reader, self._source = source.open(), source
        room = self._memory[: max(end - begin, _READ_AHEAD_BYTES)]
        self._begin = self._end = self._reader.seek(begin)
        while self._end < end:
            if not (received := self._reader.readinto(room[self._end - begin :])):
                raise errors.cut_short(end - self._end)
            self._end += received
