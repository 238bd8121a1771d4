"""Accidental values that the program has tested or handed to NumPy. What happens next tells handling from harm."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from tensorsan._analyses.blame.shadows import Shadow
from tensorsan._analyses.blame.taints import Birth, Taint, TracedSymptom, origin_key
from tensorsan._report import Frame
from tensorsan._trace.inspector import Array
from tensorsan._trace.places import Place
from tensorsan._trace.thresholds import READS_BEFORE_A_TEST_IS_PAST, READS_BEFORE_NUMPY_KEEPS_IT

_MOST_KEPT = 100


@dataclasses.dataclass
class _Test:
    symptom: TracedSymptom
    guards_step: bool
    """Whether it asked about a loss or a gradient."""
    compares: bool
    went_on: bool = False
    """Whether the program has come to the same test again, with no optimizer step in between."""
    reads: int = 0
    """How many values the program has read since."""
    new_pass: bool = False
    """Whether a backward pass has begun since. After a line search's trial, none does before the step."""
    waiting: set[int] = dataclasses.field(default_factory=set)
    """The optimizers that have taken no step since."""

    @property
    def was_last(self) -> bool:
        """Whether the program ended right after this test. Testing more tensors in the same loop does not count."""
        if not self.went_on:
            return True
        return not (self.compares or self.new_pass) and self.reads < READS_BEFORE_A_TEST_IS_PAST

    @property
    def cost_the_step(self) -> bool:
        taint = self.symptom.taint
        if taint.in_gradients:
            return True
        # Skipping a batch with no terms in its mean loses no update.
        return self.went_on and self.new_pass and taint.birth.cause != "empty_reduction"


class Tests:
    """A test that finds a bad value is harm if it ends the program, or if it costs a training step."""

    def __init__(self, convict: Callable[[TracedSymptom], None]) -> None:
        self._convict = convict
        self.open: dict[object, _Test] = {}
        self._optimizers: set[int] = set()

    def set_optimizers(self, alive: Iterable[int]) -> None:
        self._optimizers = set(alive)
        for test in self.open.values():
            test.waiting &= self._optimizers

    def add(self, symptom: TracedSymptom, *, guards_step: bool, compares: bool) -> None:
        key = origin_key(symptom.taint.birth)
        if key in self.open and not self.open[key].guards_step:
            del self.open[key]
        if len(self.open) < _MOST_KEPT:
            self.open.setdefault(key, _Test(symptom, guards_step, compares, waiting=self._optimizers.copy()))

    def reached(self, place: Place) -> None:
        """The program reads a value here."""
        for test in self.open.values():
            test.went_on |= test.symptom.place is place
            test.reads += 1

    def began_backward(self) -> None:
        for test in self.open.values():
            test.new_pass = True

    def stepped(self, optimizer: int | None, *, idle: bool = False) -> None:
        """An `idle` step has changed no weight."""
        tests, self.open = self.open, {}
        for key, test in tests.items():
            if not test.guards_step:
                continue
            if idle or test.cost_the_step:
                self._convict(test.symptom)
            elif optimizer is not None and not test.went_on:
                test.waiting.discard(optimizer)
                if test.waiting:
                    self.open[key] = test

    def close(self, *, failed: bool, has_optimizer: bool) -> None:
        for key, test in list(self.open.items()):
            lost = test.went_on or len(test.waiting) == len(self._optimizers)
            if (failed and test.was_last) or (test.guards_step and has_optimizer and lost):
                self._convict(self.open.pop(key).symptom)

    def last(self) -> list[TracedSymptom]:
        """The tests that are to blame if the program turns out to have failed."""
        return [test.symptom for test in self.open.values() if test.was_last]


class HandedToNumpy:
    """A value in NumPy's hands is harm unless it comes back into a tensor, where it can be followed again."""

    def __init__(self, convict: Callable[[TracedSymptom], None]) -> None:
        self._convict = convict
        self.open: dict[object, TracedSymptom] = {}
        self._given: dict[object, tuple[Shadow, Array | None]] = {}
        self._reads = 0
        self._last: tuple[Birth, Frame | None] | None = None

    def add(self, symptom: TracedSymptom, value: Shadow, numbers: Array | None) -> None:
        self._given[origin_key(symptom.taint.birth)] = value, numbers
        self._last = symptom.taint.birth, symptom.place.line
        first = self.open.setdefault(origin_key(symptom.taint.birth), symptom)
        # The loop has come round and made the value anew, and the first one never came back.
        if first.taint.birth is not symptom.taint.birth or len(self.open) > _MOST_KEPT:
            self.close()

    def holds(self, taint: Taint, place: Place) -> bool:
        """Whether this very line has just handed the value over."""
        return bool(self.open) and self._last == (taint.birth, place.line)

    def count_read(self) -> None:
        self._reads += 1
        if self._reads > READS_BEFORE_NUMPY_KEEPS_IT:
            self.close()

    def returned(self, value: Shadow, numbers: Array | None) -> list[TracedSymptom]:
        """Those that have come back as this tensor: it has their bad values, or some of their finite ones."""
        keys = [key for key in self.open if _resembles(value, numbers, *self._given[key])]
        return [self.open.pop(key) for key in keys]

    def close(self) -> None:
        """None of the values has come back, so each is harm."""
        for symptom in self.open.values():
            self._convict(symptom)
        self.forget()

    def forget(self) -> None:
        self.open, self._given, self._reads = {}, {}, 0


def _resembles(value: Shadow, numbers: Array | None, given: Shadow, given_numbers: Array | None) -> bool:
    if given.size in (value.size, 1) and value.bad == given.bad:
        return True
    if numbers is None or given_numbers is None:
        return False
    # Whole numbers are shared by chance.
    return bool(np.isin(numbers[np.isfinite(numbers) & (numbers != np.round(numbers))], given_numbers).any())
