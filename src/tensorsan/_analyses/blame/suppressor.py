"""Matches births against the ignore patterns, and counts what each pattern suppressed."""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Callable, Iterable

from tensorsan._analyses.blame.taints import Birth, ChainLink, Intent
from tensorsan._report import Ignored
from tensorsan._trace.patterns import Suppressions
from tensorsan._trace.places import Place, SavedPlace

DELIBERATE = "declared deliberate"
_MOST_PLACES = 1000
# The causes of a birth that only turned other non-finite values into NaN. Its `related` are their births.
_MISUSES = ("masked_row", "misused_sentinel", "unseen_kernel")


class Suppressor:
    """A suppressed value is never blamed, whatever becomes of it. The misuse of a mask is an origin of its own."""

    def __init__(self, ignore: Iterable[str], on_new_place: Callable[[], None]) -> None:
        suppressions = ignore if isinstance(ignore, Suppressions) else Suppressions(tuple(ignore))
        self.project = suppressions.project
        self._patterns = suppressions.parsed()
        self._on_new_place = on_new_place
        self._matches: weakref.WeakKeyDictionary[Place, tuple[str, ...]] = weakref.WeakKeyDictionary()
        self._mask_writers: weakref.WeakSet[Place] = weakref.WeakSet()
        self.counts: collections.Counter[Ignored] = collections.Counter()

    def take(self, birth: Birth) -> bool:
        """Suppress a new birth if a pattern matches it, or if it was made of a suppressed value."""
        if not self._patterns:
            return False
        link = birth.link
        if self.count(_named_place(link), link.op):
            (self._mask_writers.add if birth.intent is Intent.SENTINEL else self._mask_writers.discard)(link.place)
        elif birth.cause in _MISUSES and (source := next(filter(self.covers, birth.related), None)):
            birth.link = source
        else:
            return False
        birth.intent = Intent.IGNORED
        return True

    def covers(self, link: ChainLink) -> bool:
        """Whether the values that this op produced are suppressed."""
        return bool(self._patterns and self._entries_for(_named_place(link))) and link.place not in self._mask_writers

    def count(self, place: Place, op: str | None = None) -> bool:
        """Count one for each pattern that matches the place, and say whether any does."""
        entries = self._entries_for(place)
        for entry in entries:
            file, line = (place.line.file, place.line.line) if place.line else (None, None)
            row = Ignored(file, line, op, DELIBERATE, node=place.node, entry=entry)
            if row not in self.counts and len(self.counts) >= _MOST_PLACES:
                row = Ignored(None, None, None, DELIBERATE, entry=entry)
            self.counts[row] += 1
            if self.counts[row] == 1:
                self._on_new_place()
        return bool(entries)

    def rows(self) -> list[Ignored]:
        return [dataclasses.replace(row, count=count) for row, count in self.counts.items()]

    def _entries_for(self, place: Place) -> tuple[str, ...]:
        if place not in self._matches:
            self._matches[place] = tuple(dict.fromkeys(text for text, each in self._patterns if each.matches(place)))
        return self._matches[place]


def _named_place(link: ChainLink) -> Place:
    """What has no line, node or module, such as the input of an ONNX model, goes by the name of its op."""
    place = link.place
    return place if place.node or place.frames or place.module() else SavedPlace((), link.called)
