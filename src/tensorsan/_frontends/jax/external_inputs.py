"""Puts on the tape what no op computed: arguments, arrays from elsewhere, and the program's constants."""

from __future__ import annotations

import cmath
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tensorsan._analyses.blame.judge import Judge
from tensorsan._analyses.blame.taints import Birth
from tensorsan._frontends.jax import ops
from tensorsan._frontends.jax.arrays import Held, Likeness, basis_of, likeness, value_of
from tensorsan._frontends.jax.call_sites import Site
from tensorsan._frontends.jax.leaves import floats_in
from tensorsan._trace.ops import RECOUNT, Role, Rule
from tensorsan._trace.values import MASKS
from tensorsan._trace.values import NUMBERS
from tensorsan._trace.values import Event
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.values import Value
from tensorsan._trace.places import When

_MOST_ALIKE = 3
_FLAX_WEIGHTS = "['params']"
"""The collection in which Flax keeps what is trained."""


class _Named(NamedTuple):
    path: str
    array: Any
    is_weight: bool


class Arrivals:
    def __init__(self, judge: Judge, step: int) -> None:
        self._judge = judge
        self._when = When("input", step)
        self._arguments: dict[Likeness, list[_Named]] = {}
        self._closure: Mapping[str, Any] = {}
        self.weights: set[Birth] = set()
        """The births of the bad arrays that a model holds."""
        self.numbers: set[complex] = set()
        """The Python numbers among the arguments. They are data, and not constants."""
        self.names: dict[Birth, str] = {}
        self.handed_out: dict[Likeness, Value] = {}
        """Bad arrays that the program's Python code got, and may give back as NumPy's."""
        self.unseen: ExternalWrite | None = None
        """Code that ran out of sight, and may have made any array that is new to the tape."""

    def expect(self, arguments: Mapping[str, Any], model: object, closure: Mapping[str, Any]) -> None:
        """Note the arguments that hold bad values, so that a finding can name them. `model` may be among them."""
        self._closure = closure
        for name, argument in arguments.items():
            for path, leaf in floats_in(argument, name):
                self._note(path, leaf, argument is model or callable(argument))
                if not isinstance(leaf, jax.Array | jax.Ref) and not np.ndim(leaf):
                    self.numbers.add(complex(leaf))

    def is_argument(self, number: complex) -> bool:
        """JAX may have rounded it to float32."""
        return any(
            cmath.isclose(number, given, rel_tol=1e-6) or (cmath.isnan(number) and cmath.isnan(given))
            for given in self.numbers
        )

    def array(self, held: Held, site: Site, writer: ExternalWrite | None = None) -> Value:
        """The value of an array that no recorded op made. `site` is where it is first used."""
        value = value_of(held.array, basis_of(held.array))
        if not value.finite:
            alike = self._named(value)
            alike = ([each for each in alike if each.array is held.array] or alike)[:_MOST_ALIKE]
            name = " or ".join(each.path for each in alike) or None
            if name is None and (earlier := self.handed_out.get(likeness(value))):
                value.taints = earlier.taints
            else:
                self._enter(value, name, site.twin(), None if name else writer or self.unseen)
                if alike and all(each.is_weight for each in alike):
                    self.weights.update(taint.birth for taint in value.taints)
        held.record.value = value
        return value

    def constant(self, held: Held, user: Rule) -> Value:
        """The value of a NaN or an Inf that the program wrote. `user` is the op whose result holds it."""
        record = held.record
        assert record.written_at is not None and record.constant is not None
        site, value = record.written_at, value_of(held.array, MASKS)
        rule = ops.UNDEFINED if site.in_library else ops.FACTOR if user.role is Role.COMPUTE else ops.CONSTANT
        numbers = [record.constant.real, record.constant.imag]
        when = self._when._replace(phase=site.phase)
        self._judge.event(Event(site.composite or "a constant", rule, site, when, (), [value], numbers, MASKS))
        record.value = value
        return value

    def overflowed(self, array: Any, site: Site) -> Value:
        """The value of a constant that was finite as the program wrote it."""
        value, when = value_of(array, NUMBERS), self._when._replace(phase=site.phase)
        event = Event("a constant", RECOUNT, site, when, (), [value])
        event.writer = ExternalWrite("a constant", site, when, "cast_overflow")
        self._judge.event(event)
        return value

    def _note(self, path: str, leaf: Any, in_model: bool) -> None:
        if not (value := value_of(leaf)).finite:
            named = _Named(path, leaf, in_model or _FLAX_WEIGHTS in path)
            self._arguments.setdefault(likeness(value), []).append(named)

    def _named(self, value: Value) -> list[_Named]:
        """A closure may hold a data set, so it is searched only for a bad array that is no argument."""
        if likeness(value) not in self._arguments and likeness(value) not in self.handed_out:
            closure, self._closure = self._closure, {}
            for name, variable in closure.items():
                for path, leaf in floats_in(variable, name):
                    if np.ndim(leaf) and not isinstance(leaf, jax.core.Tracer):
                        self._note(path, leaf, callable(variable))
        return self._arguments.get(likeness(value), [])

    def _enter(self, value: Value, name: str | None, site: Site, writer: ExternalWrite | None) -> None:
        event = Event("an input", RECOUNT, site, self._when, (), [value])
        event.writer = writer or ExternalWrite(
            "an argument" if name else "an array from outside", site, self._when, "bad_input"
        )
        self._judge.event(event)
        if name:
            self.names.update({taint.birth: name for taint in value.taints})
