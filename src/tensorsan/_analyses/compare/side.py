"""One run's tape as arrays, with the noise that was measured for each result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from tensorsan._trace.results import Array, Kind, ResultTape

FLOAT32_EPSILON = 2.0**-23
_BLOCK = 1 << 15
_REARRANGES = Kind.VIEW, Kind.MOVE


class Side:
    """With `widened`, each result stands for its shadow's values."""

    def __init__(self, tape: ResultTape, *, widened: bool) -> None:
        self.tape, self.results, self.widened = tape, tape.results, widened
        self._real = np.array([result.sketch for result in tape.results], np.intp)
        self.slots = np.array([result.wide for result in tape.results], np.intp) if widened else self._real
        self.size = np.array([math.prod(result.shape) for result in tape.results], np.int64)
        self.norm, self.noise = np.zeros(len(self)), np.zeros(len(self))
        """The noise is the distance of the real values from the shadow's."""
        for start in range(0, len(self), _BLOCK):
            block = slice(start, start + _BLOCK)
            sums = self.sums(block)
            self.norm[block] = norm(sums)
            if widened:
                self.noise[block] = norm(tape.sketches["sums"][self._real[block]] - sums)

    def __len__(self) -> int:
        return len(self.results)

    def sums(self, results: int | slice | Array) -> Array:
        found: Array = self.tape.sketches["sums"][self.slots[results]]
        return found

    def field(self, name: str) -> Array:
        found: Array = self.tape.sketches[name][self.slots]
        return found

    def sketch(self, result: int) -> np.void:
        found: np.void = self.tape.sketches[self.slots[result]]
        return found

    @functools.cached_property
    def epsilon(self) -> Array:
        """That of the narrowest format on the way to each result."""
        # An input's shadow differs from it only if it was rounded as the other program's is.
        rounded = np.where(self.is_source, 4 * relative(self.noise, self.norm, 0.0), 0)
        found: list[float] = rounded.tolist()
        for at, result in enumerate(self.results):
            most = result.epsilon if result.kind is Kind.RANDOM or result.epsilon > found[at] else found[at]
            for parent in result.parents:
                if found[parent] > most:
                    most = found[parent]
            found[at] = most
        return np.array(found)

    @functools.cached_property
    def floats(self) -> Array:
        return np.array([result.epsilon > 0 for result in self.results], bool)

    @functools.cached_property
    def plotted(self) -> Array:
        """The results that the curve shows: floats, other than views."""
        found: Array = self.floats & np.array([result.kind is not Kind.VIEW for result in self.results], bool)
        return found

    @functools.cached_property
    def is_source(self) -> Array:
        """Whether each result is an input or a random draw."""
        sources = Kind.INPUT, Kind.RANDOM
        return np.array([result.kind in sources for result in self.results], bool)

    @functools.cached_property
    def is_weight(self) -> list[bool]:
        """Whether each result is a weight, or only a copy or a view of weights."""
        found: list[bool] = []
        for at, result in enumerate(self.results):
            is_moved = self.rearranges(at) and bool(result.parents) and all(found[each] for each in result.parents)
            found.append(at in self.tape.weights or is_moved)
        return found

    @functools.cached_property
    def in_backward(self) -> Array:
        return np.array([result.when.phase == "backward" for result in self.results], bool)

    @functools.cached_property
    def depth(self) -> list[int]:
        """The longest chain of arithmetic that leads to each result."""
        found: list[int] = []
        for result in self.results:
            found.append(
                max((found[parent] for parent in result.parents), default=0) + (result.kind not in _REARRANGES)
            )
        return found

    def rearranges(self, result: int) -> bool:
        return self.results[result].kind in _REARRANGES

    def is_float(self, result: int) -> bool:
        return self.results[result].epsilon > 0

    def ancestors(self, start: int, passes: Callable[[int], object]) -> list[int]:
        """`start`, and all that is reached from it through results that pass, in the order of the tape."""
        found, stack = {start}, [start]
        while stack:
            for parent in self.results[stack.pop()].parents:
                if parent not in found and passes(parent):
                    found.add(parent)
                    stack.append(parent)
        return sorted(found)

    def descendants(self, start: int) -> Array:
        found = [False] * len(self)
        found[start] = True
        for at in range(start + 1, len(self)):
            found[at] = any(map(found.__getitem__, self.results[at].parents))
        return np.array(found)

    def parents_outside(self, results: list[int]) -> Iterator[int]:
        inside = set(results)
        return iter(sorted({parent for each in results for parent in self.results[each].parents} - inside))


def norm(sums: Array) -> Array:
    found: Array = np.sqrt(np.einsum("...i,...i", sums, sums))
    return found


def relative(distance: Array | float, one: Array | float, other: Array | float) -> Array:
    """A distance as a share of the larger of two norms."""
    found: Array = distance / np.maximum(np.maximum(one, other), 1e-200)
    return found
