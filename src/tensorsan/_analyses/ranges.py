"""The magnitudes of a run, op by op, and which of the large ones are only masks.

A mask starts as a constant near or beyond the limit. It is moved, added, or multiplied by ones and zeros, and ends in
an op that levels it off, such as a softmax. A constant that meets any other op is a real number.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsan._census import census
from tensorsan._report.headroom import Layer
from tensorsan._trace.ops import Role, Rule
from tensorsan.formats import Format

MARGIN = 2.0
LEAST_MASK = 1e9
"""A model's output that is this negative is taken as masked out."""

_CARRIERS = ("add", "sub", "rsub", "neg")
_LEVELLERS = ("sigmoid", "tanh", "exp", "logsumexp")
_MOSTLY = 0.5


@dataclasses.dataclass(eq=False)
class _Seed:
    """A constant that may be a mask."""

    real: bool = False


class Mark(NamedTuple):
    """What is known of one tensor."""

    max_abs: float = 0.0
    seeds: frozenset[_Seed] = frozenset()
    finite: bool = True

    @property
    def mask(self) -> bool:
        """It is final only once the run is over."""
        return bool(self.seeds) and not any(seed.real for seed in self.seeds)


class Operand(NamedTuple):
    values: Any
    """An array of any framework, or a number."""
    mark: Mark


@dataclasses.dataclass
class _Tally:
    max_abs: float = 0.0
    flushed: int = 0
    nonzero: int = 0
    large: set[frozenset[_Seed]] = dataclasses.field(default_factory=set)

    def layer(self, name: str, op: str, kept: bool) -> Layer:
        mask = bool(self.large) and all(Mark(seeds=seeds).mask for seeds in self.large)
        return Layer(name, op, self.max_abs, self.flushed / (self.nonzero or 1), mask, kept)


class Survey:
    def __init__(self, format: Format, *, counts_flushed: bool = True) -> None:
        self.format = format
        self._counts_flushed = counts_flushed
        self.near = format.max / MARGIN
        self._layers: dict[tuple[str, str], _Tally] = {}
        self._constants: dict[tuple[str, str], _Tally] = {}
        self._marks: dict[Hashable, Mark] = {}

    def given(self, name: str, values: Any) -> Mark:
        """An input of the model."""
        return self._count(self._layers.setdefault((name, "input"), _Tally()), values, frozenset())

    def constant(self, name: str, values: Any, kind: str = "constant", identity: Hashable = None) -> Mark:
        """A weight or a constant, which is counted once. `identity` tells apart those of one name."""
        key = name, identity
        if key not in self._marks:
            tally = self._constants.setdefault((name, kind), _Tally())
            self._marks[key] = self._count(tally, values, frozenset({_Seed()}))
        return self._marks[key]

    def op(self, name: str, op: str, rule: Rule, operands: Sequence[Operand], results: Sequence[Any]) -> list[Mark]:
        """`results` are the op's floating-point outputs."""
        seeds = frozenset(seed for operand in operands for seed in operand.mark.seeds)
        if seeds and results and not _suits_a_mask(rule, operands):
            for seed in seeds:
                seed.real = True
        if any(operand.mark.max_abs > self.near and not operand.mark.seeds for operand in operands):
            seeds = frozenset()
        may_overflow = all(operand.mark.finite for operand in operands) and not (rule.domain or rule.divides)
        tallies = (self._layers.setdefault((name, op), _Tally()) for _ in results)
        return [self._count(tally, each, seeds, may_overflow) for tally, each in zip(tallies, results, strict=True)]

    def returned(self, mark: Mark) -> None:
        for seed in mark.seeds if mark.max_abs < LEAST_MASK else ():
            seed.real = True

    def layers(self, is_kept: Callable[[str], bool] = lambda name: False) -> tuple[Layer, ...]:
        return tuple(tally.layer(name, op, is_kept(name)) for (name, op), tally in self._layers.items())

    def constants(self, is_kept: Callable[[str], bool] = lambda name: False) -> tuple[Layer, ...]:
        """Those that do not fit."""
        layers = (tally.layer(name, kind, is_kept(name)) for (name, kind), tally in self._constants.items())
        return tuple(layer for layer in layers if layer.max_abs > self.format.max or layer.flushed > _MOSTLY)

    def _count(self, tally: _Tally, values: Any, seeds: frozenset[_Seed], may_overflow: bool = False) -> Mark:
        found = census(values)
        tally.max_abs = max(tally.max_abs, found.max_abs)
        tally.nonzero += found.size - found.zero
        if found.max_abs and self._counts_flushed:
            tally.flushed += self._vanishing(values) - found.zero
        largest = math.inf if may_overflow and not found.finite else found.max_abs
        if largest <= self.near:
            return Mark(largest, finite=found.finite)
        tally.large.add(seeds)
        return Mark(largest, seeds, found.finite)

    def _vanishing(self, values: Any) -> int:
        small = abs(values) <= self.format.smallest_subnormal / 2
        return int(small.count_nonzero() if hasattr(small, "count_nonzero") else np.count_nonzero(small))


def _suits_a_mask(rule: Rule, operands: Sequence[Operand]) -> bool:
    if rule.role in (Role.COPY, Role.MOVE) or rule.softmax or rule.name in (*_CARRIERS, *_LEVELLERS):
        return True
    if rule.symbol not in ("*", "/") or len(operands) != 2:
        return False
    mask, other = operands if operands[0].mark.seeds or rule.symbol == "/" else operands[::-1]
    if other.mark.seeds:
        return False
    # Scores may be scaled after their mask was added.
    if _size(other.values) == 1 and _size(mask.values) > 1:
        return True
    switches = (other.values == 0) | (other.values == 1) | (other.values == -1)
    return bool(switches if isinstance(switches, bool) else switches.all())


def _size(values: Any) -> int:
    return math.prod(getattr(values, "shape", ()))
