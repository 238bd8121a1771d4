"""Picks the replica that stands for a shard: the one with the most bad values, and among equals the first."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from tensorsan._census.codes import Counts
from tensorsan._views import Array, Index, Part, Piece, Whole, pieces_of
from tensorsan._views.replicas import Replica, has_replicas


def worst_replicas(array: Array, counts: Sequence[Counts]) -> tuple[Array, Sequence[Counts]]:
    """Return the array with one replica of each shard, and the counts of its pieces."""
    if not (isinstance(array, Whole) and has_replicas(array)):
        return array, counts
    worst: dict[Index, tuple[Part, Counts]] = {}
    for part, found in zip(array.parts, counts, strict=True):
        assert isinstance(part, Replica)
        if part.shard not in worst or _severity(found) > _severity(worst[part.shard][1]):
            worst[part.shard] = Part(part.piece, part.place, part.label), found
    parts, kept = zip(*worst.values(), strict=True)
    if not (array.kind or parts[0].label):  # an array that is not split, as its first replica shows it
        return parts[0].piece, kept
    return dataclasses.replace(array, parts=parts), kept


def one_replica(array: Array, count_all: Callable[[Sequence[Piece]], Sequence[Counts]]) -> Array:
    """The same for a caller that has no counts yet. An array without replicas is not read."""
    return worst_replicas(array, count_all(pieces_of(array)))[0] if has_replicas(array) else array


def _severity(counts: Counts) -> tuple[int, int, int]:
    return counts.nan, counts.posinf + counts.neginf, counts.subnormal
