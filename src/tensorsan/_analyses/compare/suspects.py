"""Picks the origin in a stretch whose results have no counterparts in the reference."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tensorsan._analyses.compare.pairing import Match
from tensorsan._trace.ops import rule_for
from tensorsan._trace.places import Place, line_of
from tensorsan._trace.results import Kind, line_key

_NEAR = 6
"""How many ops back an index is looked for."""
_STEMS = {
    **dict.fromkeys(("bmm", "matmul", "dot_general"), "mm"),
    **dict.fromkeys(("convolution", "conv_general_dilated"), "conv"),
    "safe_softmax": "softmax",
}


class Suspects:
    """`behind` gives a result with all that led to it since the last agreements."""

    def __init__(self, match: Match, behind: Callable[[int], list[int]]) -> None:
        self._match, self._side, self._other, self._behind = match, match.side, match.other, behind

    def up_to_first_surprise(self, stretch: list[int]) -> list[int]:
        """Where shapes differ, a wrong result has no near miss. But its op has had counterparts, and now has none."""
        side, match = self._side, self._match
        if not match.rearranged.any():
            return stretch
        first_miss: dict[tuple[Place, str], int] = {}
        first_run: dict[tuple[Place, str], int] = {}
        for at, result in enumerate(side.results):
            first_run.setdefault((result.place, result.op), at)
            if not match.is_explained[at]:
                first_miss.setdefault((result.place, result.op), at)
        for at in stretch:
            result = side.results[at]
            has_rows = at in side.tape.rows and not side.sketch(at)["skipped"] and not side.rearranges(at)
            was_right = first_run[result.place, result.op] < at == first_miss.get((result.place, result.op))
            expected = was_right or (line_key(result.place, result.when), result.op) in self._shared
            if has_rows and expected and not match.harmless[at] and at != stretch[-1]:
                shorter = self._behind(at)
                return shorter if len(shorter) > 1 else [*self._index_behind(at), at]
        return stretch

    def _index_behind(self, start: int) -> list[int]:
        """An op whose operands all hold rows that the reference has was given the wrong ones, as by a position."""
        side, match = self._side, self._match
        level, seen = [start], set[int]()
        for _ in range(_NEAR):
            level = [
                each for at in level for each in side.results[at].parents if not match.agrees[each] and each not in seen
            ]
            seen.update(level)
            if found := [each for each in level if not side.is_float(each) and not side.rearranges(each)]:
                return found[:1]
        return []

    @functools.cached_property
    def _shared(self) -> set[tuple[str, str]]:
        """The lines and ops that the reference runs too."""
        return {
            (line_key(place, when), op) for place, when, op in {(r.place, r.when, r.op) for r in self._other.results}
        }

    def likeliest(self, stretch: list[int], reference: list[int]) -> int:
        """The first result after the last agreement, among those of which nothing shows that they are right."""
        side, match = self._side, self._match
        if len(stretch) == 2 and not side.is_float(stretch[0]):
            return stretch[0]
        shared, in_reference = self._shared, {self._other.results[each].op for each in reference}
        in_reference = {op for op in in_reference if not rule_for(stem_of(op)).elementwise}
        right = {
            line_of(each.place)
            for at, each in enumerate(side.results)
            if match.harmless[at] == 2 and not side.rearranges(at)
        }
        tests: tuple[Callable[[int], object], ...] = (
            lambda at: match.harmless[at] < 2,
            lambda at: not match.harmless[at],
            lambda at: (line_key(side.results[at].place, side.results[at].when), side.results[at].op) not in shared,
            lambda at: side.results[at].op not in in_reference and not side.rearranges(at),
            lambda at: line_of(side.results[at].place) not in right,
            lambda at: side.results[at].kind is not Kind.INPUT,
            lambda at: not side.rearranges(at),
        )
        suspects = stretch
        for test in tests:
            suspects = [each for each in suspects if test(each)] or suspects
        likely = set(suspects)
        # Rows that are right in a result show that the steps before it only take another way.
        partly_right = next(
            (each for each in stretch if 0 < match.row_share[each] < 1 and not match.harmless[each]), None
        )
        if partly_right is not None and (made := [each for each in self._behind(partly_right) if each in likely]):
            return made[-1]
        inside, since = set(stretch), dict[int, int]()
        for at in stretch:
            parents = side.results[at].parents
            since[at] = max((since[each] if each in inside else side.depth[each] for each in parents), default=0)
        likeliest = max(suspects, key=lambda each: (since[each], -each))
        # If another line works from as late a value, and only the last op joins the two, nothing chooses between them.
        line, later = line_of(side.results[likeliest].place), {likeliest}
        for at in stretch[:-1]:
            if not later.isdisjoint(side.results[at].parents):
                later.add(at)
        rivals = (each for each in suspects[:-1] if each not in later and since[each] >= since[likeliest] - 1)
        has_rival = any(each > likeliest and line_of(side.results[each].place) != line for each in rivals)
        return stretch[-1] if has_rival else likeliest


def stem_of(op: str) -> str:
    """The name of an op without what differs between frameworks and variants."""
    name = op.removeprefix("aten.").removeprefix("_foreach_").strip("_").lower()
    return _STEMS.get(name, name)
