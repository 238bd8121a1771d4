"""Looks into an abnormal array: where the damage starts, what lies around it, and its shape.

It takes censuses of slices, so it works alike for every backend and copies nothing but the values that it shows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorsan._census import Census, Counts, count, count_all
from tensorsan._census.replicas import one_replica
from tensorsan._census.result import ravel, unravel
from tensorsan._census.values import all_values
from tensorsan._checks import wording
from tensorsan._views import Array, Index, Part, Piece, Whole, parts_of
from tensorsan._views.dynamo import uncompiled

_NEIGHBOURS = 3


@dataclass(frozen=True)
class Survey:
    first: Index | None
    label: str = ""
    around: str = ""
    shape: str = ""


@uncompiled
def survey(array: Array, census: Census) -> Survey:
    """Describe the NaNs and infinities, or the subnormals if there are none."""
    if isinstance(array, Whole) and array.implicit_zeros is not None:
        return Survey(census.first_bad)
    array = one_replica(array, count_all)
    parts = parts_of(array)

    def hurt(counts: Counts) -> int:
        return counts.subnormal if census.finite else counts.bad

    suspects = [
        (part, counts, unravel(counts.first_bad, part.piece.shape) or _first_subnormal(part.piece, census.finite))
        for part, counts in zip(parts, count_all([part.piece for part in parts]), strict=True)
        if hurt(counts)
    ]
    if not suspects:  # another thread has written to it meanwhile
        return Survey(census.first_bad)
    part, _, first = min(suspects, key=lambda suspect: suspect[0].place(suspect[2]))
    total = sum(hurt(counts) for _, counts, _ in suspects)
    if total == census.size:
        shape = "every value" if total > 1 else ""
    elif total == 1 or len(suspects) > 1:
        shape = ""
    else:
        slices = [part.piece.narrow(axis, at, at + 1) for axis, at in enumerate(first)]
        shape = _shape(array, part, first, [hurt(counts) == total for counts in count_all(slices)], total)
    return Survey(part.place(first), part.label, _around(part, first), shape)


def _first_subnormal(piece: Piece, wanted: bool) -> Index:
    """A census has no index for subnormals, so halve each axis in turn."""
    first = []
    for axis in range(len(piece.shape) if wanted else 0):
        at = 0
        while (length := piece.shape[axis]) > 1:
            front = piece.narrow(axis, 0, length // 2)
            if count(front).subnormal:
                piece = front
            else:
                piece, at = piece.narrow(axis, length // 2, length), at + length // 2
        first.append(at)
    return tuple(first)


def _shape(array: Array, part: Part, first: Index, confined: list[bool], total: int) -> str:
    """`confined` says for each axis whether all the damage shares the first value's place on it."""
    piece, place = part.piece, part.place(first)
    if len(place) < len(first):  # the piece has an axis that the array lacks
        return ""
    confined = [fixed and length > 1 for fixed, length in zip(confined, piece.shape, strict=True)]
    region = piece
    for axis, at in enumerate(first):
        region = region.narrow(axis, at, at + 1) if confined[axis] else region
    # Axes of length 1 say nothing, and are shown as fixed only before one that is.
    lead = next((axis for axis, length in enumerate(piece.shape) if length > 1), 0)
    leading = len(place) - len(first) + (lead if any(confined) else 0)
    fixed = [True] * leading + confined[leading - len(place) + len(first) :]
    if not any(fixed):
        to_the_end = piece.shape == tuple(array.shape) and total == piece.size - ravel(first, piece.shape)
        return (
            f"every value from {wording.index(place)} on" if to_the_end and piece.size == math.prod(piece.shape) else ""
        )
    # A shard's slice is only a part of the array's.
    entire = total == region.size and (len(place) > len(first) or piece.shape == tuple(array.shape))
    where = wording.index(at if is_fixed else ":" for at, is_fixed in zip(place, fixed, strict=True))
    name = _name(fixed, isinstance(array, Whole) and array.batched)
    return f"{'all of' if entire else 'only in'} {where}" + (f", one {name}" if name else "")


def _name(fixed: list[bool], batched: bool) -> str:
    if batched and not any(fixed[1:]):
        return "batch"
    if batched or len(fixed) == 2:
        return {(True, False): "row", (False, True): "column"}.get((fixed[-2], fixed[-1]), "")
    if fixed.count(True) == 1 and (fixed[-1] or (len(fixed) > 3 and fixed[1])):
        return "channel"
    if fixed[0] and not any(fixed[1:]):
        return "sample"
    return "row" if all(fixed[:-1]) and not fixed[-1] else ""


def _around(part: Part, first: Index) -> str:
    if not first:
        return ""
    piece = part.piece
    begin, end = max(first[-1] - _NEIGHBOURS, 0), min(first[-1] + _NEIGHBOURS + 1, piece.shape[-1])
    for axis, at in enumerate(first[:-1]):
        piece = piece.narrow(axis, at, at + 1)
    values = all_values(piece.narrow(len(first) - 1, begin, end))
    *leading, start = part.place((*first[:-1], begin))
    where = wording.index([*leading, f"{start}:{start + len(values)}"])
    return f"{where} = {wording.index(map(wording.number, values))}"
