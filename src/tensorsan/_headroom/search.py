"""Finds a small set of parts whose staying in float32 makes the conversion right."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorsan._headroom.subject import Keep

_MOST_TRIALS = 100


def fewest(suspects: Sequence[str], suffices: Callable[[Keep], bool]) -> list[str] | None:
    """Halve the suspects again and again, preferring the earlier. None if all of them together do not suffice.

    It takes about 2 k log(n / k) trials to find k of n. When the trials run out, what is still in doubt is kept.
    """
    trials = 0

    def needed(given: Keep, rest: Sequence[str], grown: bool) -> list[str]:
        nonlocal trials
        trials += grown
        if trials > _MOST_TRIALS:
            return list(rest)
        if grown and suffices(given):
            return []
        if len(rest) == 1:
            return list(rest)
        early, late = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        of_late = needed(given.union(early), late, True)
        return needed(given.union(of_late), early, bool(of_late)) + of_late

    return needed(frozenset(), suspects, False) if suspects and suffices(frozenset(suspects)) else None
