"""Reads tensors into small buffers, on every core, and takes the census of each piece while it is in the cache."""

from __future__ import annotations

import ctypes
import io
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from tensorsan._census import cpu
from tensorsan._census.codes import NOTHING, Counts, storage_code, total_of
from tensorsan._census.result import unravel
from tensorsan._files import checksums, errors
from tensorsan._files.checksums import Checksum, Stretch
from tensorsan._files.extents import Deferred, Extent
from tensorsan._files.listing import Tensor
from tensorsan._files.regions import File, Region, Source
from tensorsan._views.piece import Index

_PIECE_BYTES = 1 << 20
_PAGE_BYTES = 4096
# Small tensors share a read.
_READ_AHEAD_BYTES = 1 << 17
_JOB_BYTES = 32 << 20
_MOST_THREADS = 16


class Tally(NamedTuple):
    """What was found in the pieces of a tensor that have been read."""

    size: int
    counts: Counts
    first_bad: Index | None
    """An index of the whole tensor, unlike that of `counts`."""


EMPTY = Tally(0, NOTHING, None)
Job = list[tuple[int, Extent | Deferred]]
"""Parts, each with its tensor's number."""
Progress = Callable[[int, int], object]
"""Is told the bytes done and the bytes in all."""
_Job = TypeVar("_Job")


class Results:
    """All by the tensor's number."""

    def __init__(self, tallies: dict[int, Tally], failures: dict[int, str]) -> None:
        self.tallies = tallies
        self.failures = failures
        self.stretches: list[tuple[int, Stretch]] = []
        """The CRCs of what was read, where there are checksums to verify."""

    def add(self, number: int, tally: Tally) -> None:
        if (other := self.tallies.get(number)) is not None:
            first = min((index for index in (tally.first_bad, other.first_bad) if index is not None), default=None)
            tally = Tally(tally.size + other.size, total_of((tally.counts, other.counts)), first)
        self.tallies[number] = tally

    def absorb(self, other: Results) -> None:
        both = [(number, self.tallies[number]) for number in other.tallies if number in self.tallies]
        self.tallies.update(other.tallies)
        for number, tally in both:
            self.add(number, tally)
        self.failures.update(other.failures)
        self.stretches += other.stretches


def total_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(part.bytes for tensor in tensors for part in tensor.parts)


def count(tensors: Sequence[Tensor], progress: Progress | None = None, rank: int = 0, ranks: int = 1) -> Results:
    """Count this rank's share of the bytes."""
    total, done = total_bytes(tensors), 0
    results = Results({}, {})

    def collect(found: Results, size: int) -> None:
        nonlocal done
        results.absorb(found)
        done += size
        if progress:
            progress(min(done * ranks, total), total)

    _in_threads(_jobs(tensors, total, rank, ranks), total // ranks, _run, collect)
    return results


def verify(expected: Sequence[Checksum], tensors: Sequence[Tensor], results: Results) -> dict[int, str]:
    """Read what the census left unread. Return why each checksum fails that does, by its number."""
    known: dict[Source, list[Stretch]] = {}
    for number, stretch in results.stretches:
        # A tensor in several parts does not say which one was read. Its members are read again.
        if len(parts := tensors[number].parts) == 1 and isinstance(parts[0], Extent):
            known.setdefault(parts[0].source, []).append(stretch)
    for stretches in known.values():
        stretches.sort()
    covers: dict[int, list[Stretch]] = {}
    gaps: list[tuple[int, Region]] = []
    for number, (_, region, _) in enumerate(expected):
        covers[number] = []
        for begin, end, crc in checksums.cover(region, known.get(region.source, ())):
            if crc is not None:
                covers[number].append((begin, end, crc))
                continue
            step = _JOB_BYTES if isinstance(region.source, File) else end - begin
            gaps += [(number, Region(region.source, at, min(step, end - at))) for at in range(begin, end, step)]
    failures: dict[int, str] = {}

    def collect(found: Results, _size: int) -> None:
        failures.update(found.failures)
        for number, stretch in found.stretches:
            covers[number].append(stretch)

    _in_threads(_gap_jobs(gaps), sum(gap.size for _, gap in gaps), _read_gaps, collect)
    for number, cover in covers.items():
        if number not in failures and not checksums.holds(expected[number], sorted(cover)):
            failures[number] = checksums.MISMATCH
    return failures


def _in_threads(
    jobs: Iterator[tuple[list[_Job], int]],
    total: int,
    run: Callable[[list[_Job], _Buffer, threading.Event], Results],
    collect: Callable[[Results, int], None],
) -> None:
    """Each job comes with its bytes, which add up to `total`."""
    lock, stop = threading.Lock(), threading.Event()
    crashes: list[BaseException] = []

    def work() -> None:
        try:
            with _Buffer() as buffer:
                while not stop.is_set():
                    with lock:
                        job, size = next(jobs, ([], 0))
                    if not job:
                        return
                    found = run(job, buffer, stop)
                    with lock:
                        collect(found, size)
        except BaseException as crash:  # Ctrl-C too
            crashes.append(crash)
            stop.set()

    wanted = min(cpu.thread_limit(), _MOST_THREADS, total // _JOB_BYTES + 1)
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


def _gap_jobs(gaps: list[tuple[int, Region]]) -> Iterator[tuple[list[tuple[int, Region]], int]]:
    """In the order in which they are stored, since a stream goes back only by starting again."""
    places = {source: at for at, source in enumerate(dict.fromkeys(gap.source for _, gap in gaps))}
    job: list[tuple[int, Region]] = []
    size = 0
    for number, gap in sorted(gaps, key=lambda each: (places[each[1].source], each[1].start)):
        if size >= _JOB_BYTES and (isinstance(gap.source, File) or gap.source is not job[-1][1].source):
            yield job, size
            job, size = [], 0
        job.append((number, gap))
        size += gap.size
    yield job, size


def _run(job: Job, buffer: _Buffer, stop: threading.Event) -> Results:
    results = Results({}, {})
    for number, part in job:
        try:
            if type(part) is Extent and part.span <= 8 * _PIECE_BYTES:
                results.add(number, buffer.census(part))
            else:
                found = part.find() if isinstance(part, Deferred) else (part,)
                for piece in (
                    piece for each in found if isinstance(each, Extent) for piece in each.split(_PIECE_BYTES)
                ):
                    if stop.is_set():
                        return results
                    results.add(number, buffer.census(piece))
                if isinstance(part, Deferred):
                    _verify_now(found, buffer)
            if buffer.stretches:
                results.stretches += [(number, stretch) for stretch in buffer.take_stretches()]
        except Exception as error:
            results.failures[number] = errors.cause_of(error)
            buffer.release()
            buffer.take_stretches()
    return results


def _verify_now(found: Sequence[Extent | Checksum], buffer: _Buffer) -> None:
    """The checksums of a deferred part are known only to the thread that counts it."""
    known = sorted(buffer.take_stretches())
    sources = {each.source for each in found if isinstance(each, Extent)}
    for checksum in (each for each in found if isinstance(each, Checksum)):
        source = checksum.region.source
        cover = [
            (begin, end, buffer.crc(source, begin, end) if crc is None else crc)
            for begin, end, crc in checksums.cover(checksum.region, known if sources == {source} else ())
        ]
        if not checksums.holds(checksum, cover):
            raise errors.UnreadableError(checksums.MISMATCH)


def _read_gaps(job: list[tuple[int, Region]], buffer: _Buffer, stop: threading.Event) -> Results:
    results = Results({}, {})
    for number, (source, begin, size) in job:
        if stop.is_set():
            break
        try:
            results.stretches.append((number, (begin, begin + size, buffer.crc(source, begin, begin + size))))
        except Exception as error:
            results.failures[number] = errors.cause_of(error)
            buffer.release()
    return results


class _Buffer:
    """The only memory that a kernel is ever pointed at."""

    def __init__(self) -> None:
        # The system copies faster into memory that starts at a page, and no vector straddles two cache lines.
        memory = memoryview(bytearray(_PIECE_BYTES + 1 + _PAGE_BYTES))
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._memory, self._address = memory[-address % _PAGE_BYTES :], address + -address % _PAGE_BYTES
        self._source: Source | None = None
        self._reader = io.RawIOBase()
        self._begin = self._end = 0
        self.stretches: list[Stretch] = []
        """What the census has read of sources with checksums."""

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
        if source.has_checksums:
            # A piece that goes on from the last one lengthens its stretch.
            follows = self.stretches and self.stretches[-1][1] == begin
            since, _, crc = self.stretches.pop() if follows else (begin, begin, 0)
            self.stretches.append((since, end, self._crc_of_memory(begin, end, crc)))
        first = unravel(counts.first_bad, shape)
        if first and origin:
            first = tuple(map(operator.add, first, origin))
        return Tally(math.prod(shape), counts, first)

    def take_stretches(self) -> list[Stretch]:
        taken, self.stretches = self.stretches, []
        return taken

    def crc(self, source: Source, begin: int, end: int) -> int:
        crc = 0
        for at in range(begin, end, _PIECE_BYTES):
            until = min(at + _PIECE_BYTES, end)
            if source is not self._source or at < self._begin or until > self._end:
                self._fill(source, at, until)
            crc = self._crc_of_memory(at, until, crc)
        return crc

    def _crc_of_memory(self, begin: int, end: int, crc: int) -> int:
        return cpu.crc32(self._address + begin - self._begin, end - begin, crc)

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
