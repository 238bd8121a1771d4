"""The number that each probe gives: how it is computed in a call, and how it is read."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tensorsan._checks.jitted import widened
from tensorsan._frontends.jax import kernels, private
from tensorsan._frontends.jax.program import callbacks
from tensorsan._frontends.jax.program.exits import SMALL, Exit, Probe
from tensorsan._frontends.jax.program.infinities import FACTOR, largest_of
from tensorsan._frontends.jax.program.result_check import is_on_cpu
from tensorsan._trace.thresholds import NEGLIGIBLE_QUOTIENT
from tensorsan._trace.values import INF, NAN, NEGINF, POSINF, Value

_ALL_BAD = 1
"""It is added to twice the rank of the worst kind that is no mask. By itself it is no reason for a replay."""
_ANY_BAD = 8
"""From a probe that does not tell the kinds apart."""
_MOST_JOINED = 32
_MOST_POWERS = 257
"""Of 16, in float64."""


class Hit(NamedTuple):
    """A probe that has met a bad value. It is the same in each rewriting of a function."""

    path: callbacks.Path
    variable: Any
    cleaned: tuple[int, ...]
    code: int

    def is_in(self, value: Value) -> bool:
        """Whether a value of its variable holds what it has reported."""
        counts, is_all = value.counts, value.bad == value.size
        if self.code == _ANY_BAD:
            return not value.finite
        return bool((1, counts.neginf, counts.posinf, counts.nan)[self.code // 2] and (is_all or not self.code % 2))


class Reading(NamedTuple):
    """What a probed call gives after its own results."""

    hits: frozenset[Hit] = frozenset()
    answers: callbacks.Answers | None = None
    probes: Sequence[tuple[callbacks.Path, Probe]] = ()

    @classmethod
    def of(cls, array: Any, probes: Sequence[tuple[callbacks.Path, Probe]]) -> Reading:
        ticket, *codes = np.asarray(array if array.is_fully_addressable else array.addressable_data(0)).tolist()
        met = zip(probes, codes, strict=True) if max(codes, default=0) > _ALL_BAD else ()
        hits = frozenset(Hit(path, probe.variable, probe.cleaned, code) for (path, probe), code in met if code)
        return cls(hits, callbacks.take_answers(ticket), probes)


class Unjoined(NamedTuple):
    """Stands in for a code until `joined` has been called."""

    array: Any

    @classmethod
    def of(cls, array: Any, operands: Sequence[Any], equation: Any) -> Unjoined:
        """Off the CPU it is read back from memory, or XLA would fuse the updates of all weights into the reduction."""
        if is_on_cpu():
            return cls(array)
        stored: Any = jax.lax.optimization_barrier
        # Adam stores its second moment, but not the corrected one that it divides by.
        if equation.primitive.name in ("mul", "div") and not all(map(np.ndim, operands)):
            operands = [stored(each) if np.ndim(each) else each for each in operands]
            return cls(kernels.bind(equation.primitive, equation.params, operands)[0])
        return cls(stored(array) if np.size(array) > SMALL else array)


def code_of(array: Any, probe: Probe) -> Any:
    # A loss scaler works this out for every gradient, and XLA does so only once.
    if probe.exit is Exit.TEST:
        return _ANY_BAD * (~jnp.isfinite(array).all()).astype(np.int32)
    if probe.exit is Exit.HIDDEN:
        return _ANY_BAD * _is_bad(array).any().astype(np.int32)
    # One maximum gives the worst kind, and one minimum tells whether all values are bad.
    array, largest = _comparable(array)
    ranks = jnp.where(jnp.isnan(array), np.int8(7), np.int8(0))
    for rank, kind, found in (3, NEGINF, array < -largest), (5, POSINF, array > largest):
        ranks = jnp.where(found, np.int8(1 if kind & probe.masks else rank), ranks)
    return ranks.max().astype(np.int32) // 2 * 2 + (ranks.min() > 0).astype(np.int32)


def joined(codes: Sequence[Any]) -> list[Any]:
    """Each reduction takes a kernel or two, so arrays of one type share one."""
    codes, alike = list(codes), dict[Any, list[int]]()
    for at, code in enumerate(codes):
        if isinstance(code, Unjoined):
            alike.setdefault(jax.typeof(code.array), []).append(at)
    for group in (each[at : at + _MOST_JOINED] for each in alike.values() for at in range(0, len(each), _MOST_JOINED)):
        marks = (jnp.where(_is_bad(codes[at].array), np.int8(rank), np.int8(0)) for rank, at in enumerate(group, 1))
        last = functools.reduce(jnp.maximum, marks).max()
        for rank, at in enumerate(group, 1):
            codes[at] = _ANY_BAD * (last == rank).astype(np.int32)
    return codes


def _is_bad(array: Any) -> Any:
    array, largest = _comparable(array)
    return ~(jnp.abs(array) <= largest)


def code_of_operands(probe: Probe, operands: Sequence[Any]) -> Any:
    """Tests what the probe's equation gives with ones in place of the bad values that its operands hold anyway."""
    equation = probe.equation
    if probe.cleaned == FACTOR:
        return _size_of_factor(equation.primitive.name, operands)
    with private.settings_of(equation):
        results = kernels.bind(equation.primitive, equation.params, list(map(_cleaned, operands, probe.cleaned)))
    return code_of(results[equation.outvars.index(probe.variable)], probe)


def _size_of_factor(primitive: str, operands: Sequence[Any]) -> Any:
    """By how many powers of 16 the numbers that meet an Inf would have offset its true value."""
    (first, largest), (second, _) = map(_comparable, operands)
    first, second = jnp.abs(first), jnp.abs(second)
    factors = jnp.minimum(first, second)
    meets_inf = (jnp.maximum(first, second) > largest) & (factors > 0) & (factors <= largest)
    size = jnp.where(meets_inf, factors if primitive == "div" else 1 / factors, 1).max()
    powers = _powers_of_16(size / NEGLIGIBLE_QUOTIENT)
    if primitive == "div":
        # A lost quotient is also harmless beside a far larger one.
        beside = jnp.where(first / second <= largest, first / second, 0).max()
        powers += _MOST_POWERS * _powers_of_16(size / beside)
    return jnp.where(size > NEGLIGIBLE_QUOTIENT, _ALL_BAD + powers, 0)


def _powers_of_16(ratio: Any) -> Any:
    return jnp.clip(jnp.ceil(jnp.log2(ratio) / 4), 0, _MOST_POWERS - 1).astype(np.int32)


def _cleaned(array: Any, kinds: int) -> Any:
    if not kinds:
        return array
    numbers, largest = _comparable(array)
    kinds |= INF if kinds & INF and jnp.iscomplexobj(array) else 0
    found = {NAN: jnp.isnan(numbers), POSINF: numbers > largest, NEGINF: numbers < -largest}
    expected = functools.reduce(jnp.logical_or, (each for kind, each in found.items() if kind & kinds))
    return jax.lax.select(expected, jnp.ones_like(array), jnp.asarray(array))


def _comparable(array: Any) -> tuple[Any, float]:
    """XLA may skip the rounding to float16 for the probe alone, so a number out of range counts as an Inf."""
    largest = largest_of(jnp.result_type(array))
    with jax.numpy_dtype_promotion("standard"):
        return widened(jnp.abs(array) if jnp.iscomplexobj(array) else jnp.asarray(array)), largest
