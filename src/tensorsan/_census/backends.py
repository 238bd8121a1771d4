"""Sends each piece to the backend that can count it, and waits for the results."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import islice
from typing import cast

from tensorsan._census import cpu, cuda, portable
from tensorsan._census.codes import FIRST_BAD_ONLY, NOTHING, Counts, request, storage_code
from tensorsan._census.result import Census, combine
from tensorsan._views import Array, Foreign, Piece, StridedView, adapt, pieces_of
from tensorsan._views.dynamo import uncompiled

Lane = tuple[int, int]
"""A GPU's number, or another context's, and a stream."""

KERNELS = {"cpu", "cuda"}
"""Arrays on other devices are counted by the portable backend."""

# Each waiting thread has a queue to itself, so that it waits for nothing but its own work.
_idle_queues: dict[int, list[cuda.Queue]] = {}
os.register_at_fork(after_in_child=_idle_queues.clear)


class CapturingError(RuntimeError):
    """Nothing can wait for a stream while a CUDA graph is being captured from it."""


def has_kernel(device: str) -> bool:
    return device in KERNELS and (device == "cpu" or cuda.unavailable() is None)


@uncompiled
def census(x: object) -> Census:
    """Count the NaNs, infinities, zeros and subnormals of one array, in one pass and without a copy."""
    return census_of_each([adapt(x, has_kernel)])[0]


def census_of_each(arrays: Sequence[Array]) -> list[Census]:
    pieces = [pieces_of(array) for array in arrays]
    counts = iter(count_all([piece for group in pieces for piece in group]))
    return [combine(array, list(islice(counts, len(group)))) for array, group in zip(arrays, pieces, strict=True)]


def count(piece: Piece) -> Counts:
    if not isinstance(piece, StridedView):
        return portable.start(cast("Foreign", piece))()
    if piece.gpu is None:
        return cpu.count(*request(piece))
    return _count_on_gpu([piece], lane_of(piece))[0]


def is_finite(view: StridedView) -> bool:
    if view.gpu is not None:
        return _count_on_gpu([view], lane_of(view))[0].first_bad == -1
    code = storage_code(view.storage) | FIRST_BAD_ONLY
    counts = cpu.count(view.address, code, view.shape, view.strides, view.band, view.offset, view.indirect)
    return counts.first_bad == -1


def count_all(pieces: Sequence[Piece]) -> list[Counts]:
    """The pieces that share a stream and a format share a launch."""
    lanes = by_lane(pieces)
    counts = [NOTHING] * len(pieces)
    for lane, numbers in lanes.items():
        views = cast("list[StridedView]", [pieces[number] for number in numbers])
        for number, found in zip(numbers, _count_on_gpu(views, lane) if lane else map(count, views), strict=True):
            counts[number] = found
    return counts


def by_lane(pieces: Sequence[Piece]) -> dict[Lane | None, list[int]]:
    """Group the pieces' numbers. Those that are not for the CUDA kernel have no lane."""
    lanes: dict[Lane | None, list[int]] = {}
    for number, piece in enumerate(pieces):
        lane = lane_of(piece) if isinstance(piece, StridedView) and piece.gpu is not None else None
        lanes.setdefault(lane, []).append(number)
    return lanes


def lane_of(view: StridedView) -> Lane:
    gpu = view.gpu or 0
    if not (view.raw or view.any_context):
        return gpu, view.stream
    if not all(view.shape):
        return max(gpu, 0), view.stream
    address, owner = _require_on_gpu(view) if view.raw else (view.address, cuda.device_of(view.address))
    if owner is not None and owner != gpu:
        gpu = cuda.reader_of(address, owner, gpu, view.stream)
    return gpu, view.stream


def _require_on_gpu(view: StridedView) -> tuple[int, int | None]:
    """Return the view's lowest address and its owner.

    One read outside a GPU's memory would kill the context, and the caller's program with it.
    """
    low, high = (0, 64 * view.shape[0]) if view.indirect else view.reach()
    for address in (view.address + (high - 1) // 8, view.address + low // 8):
        if (owner := cuda.device_of(address)) is None:
            raise ValueError(f"{view!r} reaches {address:#x}, which is not memory that a GPU can read")
    return address, owner


def _count_on_gpu(views: list[StridedView], lane: Lane) -> list[Counts]:
    gpu, stream = lane
    try:
        queue = _idle_queues[gpu].pop()
    except (KeyError, IndexError):
        queue = cuda.Queue(gpu)
    if stream and queue.is_capturing(stream):
        _idle_queues.setdefault(gpu, []).append(queue)
        raise CapturingError("a census cannot be read while a CUDA graph is being captured; check() works there")
    counts = []
    for start in range(0, len(views), queue.capacity):
        queue.put_many(list(map(request, views[start : start + queue.capacity])), stream)
        counts += queue.take(True)
    # After an error or a Ctrl-C it may hold results, and is dropped.
    _idle_queues.setdefault(gpu, []).append(queue)
    return counts
