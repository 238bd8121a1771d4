"""Finds a small set of parts whose staying in float32 makes the conversion right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorsan._headroom.subject import Keep


class Found(NamedTuple):
    parts: Keep
    settled: bool
    """False if the trials ran out, so that some parts may be kept for nothing."""


def fewest(
    tiers: Sequence[Sequence[str]], suffices: Callable[[Keep], bool], cost: Callable[[Keep], float], trials: int
) -> Found | None:
    """Keep all, then give up group after group, and halve a group that cannot go. None if all do not suffice.

    The last tier goes first, and within a tier the group that costs most to keep. So the set suffices whenever the
    trials run out, and they were spent where there was most to gain. To find k of n takes about 2 k log(n / k).
    """
    kept = frozenset(part for tier in tiers for part in tier)
    if not kept or not suffices(kept):
        return None
    for tier in filter(None, reversed(tiers)):
        groups = {tuple(tier): 0.0}
        while groups:
            if not trials:
                return Found(kept, settled=False)
            trials -= 1
            group = max(groups, key=groups.__getitem__)
            del groups[group]
            if suffices(kept.difference(group)):
                kept = kept.difference(group)
            elif middle := len(group) // 2:
                groups |= {half: cost(frozenset(half)) for half in (group[middle:], group[:middle])}
    return Found(kept, settled=True)
