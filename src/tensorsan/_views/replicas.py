"""The copies of one shard that lie on several devices."""

from __future__ import annotations

from dataclasses import dataclass

from tensorsan._views.piece import Array, Index, Part, Whole


@dataclass(frozen=True)
class Replica(Part):
    """Replicas ought to be equal, but nothing makes them so. All are read, and one of each shard is counted."""

    shard: Index = ()
    """Where the shard starts in the whole array."""


def has_replicas(array: Array) -> bool:
    """If one part is a replica, all are."""
    return isinstance(array, Whole) and bool(array.parts) and isinstance(array.parts[0], Replica)
