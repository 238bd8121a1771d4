"""Remembers the latest arrays in which bad values were born, and finds among them the source of another array's."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorsan._frontends.numpy.budget import Budget
from tensorsan._frontends.numpy.snapshots import Match, Proof, Snapshot
from tensorsan._trace.input_records import MISSING, ArrayBirth, InputSource, Spread
from tensorsan._trace.inspector import Array
from tensorsan._trace.places import line_of
from tensorsan._trace.spread import spread_of

_MOST_BYTES = 128 << 20
_MOST_KEPT, _MOST_OF_A_SITE = 256, 32
_MOST_SAMPLES = 6
_MOST_CANDIDATES = 3


class Kept(NamedTuple):
    site: object
    snapshot: Snapshot
    birth: ArrayBirth | None
    """None for a DataFrame that was turned into an array."""
    names: Sequence[object] | None = None
    order: int = 0


class _Link(NamedTuple):
    proof: Proof
    births: tuple[ArrayBirth, ...]
    """More than one if they fit equally well."""


class History:
    """Threads and forks share it without a lock: each change replaces a whole list, or is one step of a dict."""

    def __init__(self) -> None:
        self._kept: list[Kept] = []
        self._suspects: dict[object, ArrayBirth] = {}
        self._order = itertools.count()
        self._budgets: collections.defaultdict[object, Budget] = collections.defaultdict(Budget)

    def clear(self) -> None:
        self._kept, self._suspects = [], {}
        self._budgets.clear()

    def budget(self, site: object) -> Budget:
        if len(self._budgets) > 16 * _MOST_KEPT:
            self._budgets.clear()
        return self._budgets[site]

    def suspect(self, site: object, birth: ArrayBirth) -> None:
        """Its values may be behind any later bad input that has no known source."""
        self._suspects.pop(site, None)
        self._suspects[site] = birth
        for old in list(self._suspects)[:-_MOST_KEPT]:
            self._suspects.pop(old, None)

    def keep(self, new: Kept) -> None:
        kept = [*self._kept, new._replace(order=next(self._order))]
        while len(kept) > 1 and (site := _site_over_its_share(kept)) is not None:
            del kept[next(index for index, each in enumerate(kept) if each.site == site)]
        self._kept = kept

    def birth_of(self, array: Array, chosen: Array) -> ArrayBirth | None:
        """The birth of the chosen bad values of an array, if one is shown."""
        snapshot = Snapshot(array, chosen)
        link = _link(self._kept, snapshot, *snapshot.samples(1)[0]) if self._kept else None
        return link.births[0] if link and len(link.births) == 1 else None

    def source_of(self, array: Array, site: object) -> InputSource:
        """For an array that holds bad values, and enters a framework at this site."""
        bad = ~np.isfinite(array)
        budget = self.budget(site)
        if self._kept and budget.allows():
            return budget.spend(self._search, array, bad)
        return InputSource(spread_of(bad), candidates=self._candidates(array[bad], ()))

    def _search(self, array: Array, bad: Array) -> InputSource:
        kept, snapshot = self._kept, Snapshot(array, bad)
        frames = [each for each in reversed(kept) if each.birth is None]
        links: list[_Link | None] = []
        in_frames: list[tuple[Kept, Match]] = []
        for row, column in snapshot.samples(_MOST_SAMPLES):
            link = _link(kept, snapshot, row, column)
            found = [(each, match) for each in frames if (match := each.snapshot.find(snapshot, row, column))]
            if found:
                in_frames.append(max(found, key=lambda pair: pair[1].proof))
                frame, match = in_frames[-1]
                earlier = [each for each in kept if each.order < frame.order]
                if through := _link(earlier, frame.snapshot, match.row, match.column):
                    through = through._replace(proof=min(through.proof, match.proof))
                    link = link if link and link.proof >= through.proof else through
            links.append(link)
        spread = _spread_in_frame(in_frames, bad) if in_frames else spread_of(bad)
        shown = [link for link in links if link and len(link.births) == 1]
        rivals = [birth for link in links if link for birth in link.births]
        if not shown:
            return InputSource(spread, candidates=self._candidates(array[bad], rivals))
        # A computed value is more likely the fault than a gap in the data is.
        best = max(shown, key=lambda link: (link.births[0].cause != MISSING, link.proof))
        (birth,) = best.births
        others = _distinct([each for each in rivals if line_of(each.place) != line_of(birth.place)])
        return InputSource(spread, birth, best.proof is Proof.POSITIONS, bool(others) or not all(links), others)

    def _candidates(self, values: Array, fitting: Sequence[ArrayBirth]) -> tuple[ArrayBirth, ...]:
        """An Inf may have become NaN since, but no NaN becomes Inf."""
        if fitting or not self._suspects:
            return _distinct(fitting)
        has_nan, latest = bool(np.isnan(values).any()), list(self._suspects.values())[::-1]
        return _distinct([each for each in latest if has_nan or _may_be_infinite(each)])


def _site_over_its_share(kept: Sequence[Kept]) -> object:
    """A loop that makes many arrays pushes out its own, and not the one that another line made."""
    counts, sizes = collections.Counter[object](), collections.Counter[object]()
    for each in kept:
        counts[each.site] += 1
        sizes[each.site] += each.snapshot.nbytes
    busiest, count = counts.most_common(1)[0]
    if count > _MOST_OF_A_SITE or len(kept) > _MOST_KEPT:
        return busiest
    return sizes.most_common(1)[0][0] if sizes.total() > _MOST_BYTES else None


def _may_be_infinite(birth: ArrayBirth) -> bool:
    return birth.values is None or bool(birth.values.posinf or birth.values.neginf)


def _link(kept: Sequence[Kept], snapshot: Snapshot, row: int, column: int) -> _Link | None:
    found = []
    for each in reversed(kept):
        if each.birth and (match := each.snapshot.find(snapshot, row, column)):
            if match.proof is Proof.MEMORY:
                return _Link(match.proof, (each.birth,))
            found.append((match.proof, each.birth))
    best = max((proof for proof, _ in found), default=None)
    return _Link(best, _distinct([birth for proof, birth in found if proof is best])) if best else None


def _distinct(births: Sequence[ArrayBirth]) -> tuple[ArrayBirth, ...]:
    """The first of each line."""
    by_line: dict[object, ArrayBirth] = {}
    for birth in births:
        by_line.setdefault(line_of(birth.place), birth)
    return tuple(by_line.values())[:_MOST_CANDIDATES]


def _spread_in_frame(found: Sequence[tuple[Kept, Match]], bad: Array) -> Spread | None:
    """A sample or a batch cannot show that a column is bad throughout, but the DataFrame that it came from does."""
    frame = found[0][0]
    if any(each is not frame for each, _ in found):
        return spread_of(bad)
    whole = frame.snapshot.bad if len(frame.snapshot.shape) > 1 else frame.snapshot.bad.T
    if bad.ndim and bad.shape[-1] == whole.shape[1]:
        columns = bad.reshape(-1, whole.shape[1]).any(axis=0)
    else:
        columns = np.isin(
            np.arange(whole.shape[1]), [max(match[1:]) if len(whole) == 1 else match.column for _, match in found]
        )
    return spread_of(whole & columns, frame.names)


history = History()
"""One for the process: an array does not belong to a trace."""
