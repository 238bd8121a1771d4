"""Accidental values that the program has tested or handed to NumPy. What happens next tells handling from harm."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from tensorsan._origin.strands import Birth, Harm, Strand, origin_key
from tensorsan._origin.tape import Place
from tensorsan._origin.thresholds import READS_BEFORE_NUMPY_KEEPS_IT
from tensorsan._report import Frame

_MOST_KEPT = 100


@dataclasses.dataclass
class _Test:
    harm: Harm
    guards_step: bool
    """Whether it asked if a loss or a gradient is finite."""
    went_on: bool = False
    """Whether the program has come to the same test again, with no optimizer step in between."""


class Tests:
    """A test that finds a bad value is harm if it ends the program, or if it costs a training step."""

    def __init__(self, convict: Callable[[Harm], None]) -> None:
        self._convict = convict
        self.open: dict[object, _Test] = {}

    def add(self, harm: Harm, *, guards_step: bool) -> None:
        key = origin_key(harm.strand.birth)
        if key in self.open and not self.open[key].guards_step:
            del self.open[key]
        if len(self.open) < _MOST_KEPT:
            self.open.setdefault(key, _Test(harm, guards_step))

    def reached(self, place: Place) -> None:
        """The program reads a value here."""
        for test in self.open.values():
            test.went_on |= test.harm.place is place

    def stepped(self) -> None:
        tests, self.open = self.open, {}
        for test in tests.values():
            if test.guards_step and test.went_on:
                self._convict(test.harm)

    def close(self, *, failed: bool, has_optimizer: bool) -> None:
        for key, test in list(self.open.items()):
            if (failed and not test.went_on) or (test.guards_step and has_optimizer):
                self._convict(self.open.pop(key).harm)

    def last(self) -> list[Harm]:
        """The tests that are to blame if the program turns out to have failed."""
        return [test.harm for test in self.open.values() if not test.went_on]


class HandedToNumpy:
    """A value in NumPy's hands is harm unless it comes back into a tensor, where it can be followed again."""

    def __init__(self, convict: Callable[[Harm], None]) -> None:
        self._convict = convict
        self.open: dict[object, Harm] = {}
        self._reads = 0
        self._last: tuple[Birth, Frame | None] | None = None

    def add(self, harm: Harm) -> None:
        self._last = harm.strand.birth, harm.place.line
        first = self.open.setdefault(origin_key(harm.strand.birth), harm)
        # The loop has come round and made the value anew, and the first one never came back.
        if first.strand.birth is not harm.strand.birth or len(self.open) > _MOST_KEPT:
            self.close()

    def holds(self, strand: Strand, place: Place) -> bool:
        """Whether this very line has just handed the value over."""
        return bool(self.open) and self._last == (strand.birth, place.line)

    def count_read(self) -> None:
        self._reads += 1
        if self._reads > READS_BEFORE_NUMPY_KEEPS_IT:
            self.close()

    def take_back(self) -> list[Harm]:
        harms, self.open, self._reads = list(self.open.values()), {}, 0
        return harms

    def close(self) -> None:
        for harm in self.take_back():
            self._convict(harm)
