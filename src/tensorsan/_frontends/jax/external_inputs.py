"""Puts on the tape what no op computed: arguments, arrays from elsewhere, and the program's constants."""

from __future__ import annotations

import cmath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tensorsan._frontends.jax import ops
from tensorsan._frontends.jax.arrays import Likeness, TrackedArray, basis_of, likeness, value_of
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.leaves import floats_in
from tensorsan._frontends.numpy.frontend import source_of
from tensorsan._trace.input_records import InputSource
from tensorsan._trace.jax_records import Constant, NamedInput, Reentry, SelectedConstant
from tensorsan._trace.ops import RECOUNT, Role, Rule
from tensorsan._trace.places import When
from tensorsan._trace.records import ExternalWrite, Op
from tensorsan._trace.session import Session
from tensorsan._trace.thresholds import MOST_ELEMENTS
from tensorsan._trace.values import MASKS, NUMBERS, Value

_MOST_ALIKE = 3
_FLAX_WEIGHTS = "['params']"
"""The collection in which Flax keeps what is trained."""


class _Named(NamedTuple):
    path: str
    array: Any
    is_weight: bool


def _source(array: Any, site: JaxPlace) -> InputSource | None:
    """The shape of an input's damage, and its past in NumPy."""
    readable = isinstance(array, np.ndarray) or (isinstance(array, jax.Array) and array.is_fully_addressable)
    if not readable or array.size > MOST_ELEMENTS or array.dtype.kind == "c":
        return None
    values = np.asarray(array)
    return source_of(values if values.dtype.kind == "f" else values.astype(np.float32), site)


class ExternalInputs:
    def __init__(self, session: Session, step: int) -> None:
        self._session = session
        self._when = When("input", step)
        self._arguments: dict[Likeness, list[_Named]] = {}
        self._closure: Mapping[str, Any] = {}
        self._numbers: set[complex] = set()
        """The Python numbers among the arguments. They are data, and not constants."""
        self.handed_out: dict[Likeness, Value] = {}
        """Bad arrays that the program's Python code got, and may give back as NumPy's."""
        self.unseen: ExternalWrite[Value] | None = None
        """Code that ran out of sight, and may have made any array that is new to the tape."""

    def value(self, tracked: TrackedArray, site: JaxPlace, user: Rule = ops.CONSTANT) -> Value:
        """The value of any operand. One that no op computed is put on the tape first."""
        state = tracked.state
        if state.constant is None:
            return state.value or self.array(tracked, site)
        if not cmath.isfinite(state.constant):
            return self._constant(tracked, user)
        state.value = state.value or value_of(tracked.array, MASKS)
        return state.value

    def expect(self, arguments: Mapping[str, Any], model: object, closure: Mapping[str, Any]) -> None:
        """Note the arguments that hold bad values, so that a finding can name them. `model` may be among them."""
        self._closure = closure
        for name, argument in arguments.items():
            for path, leaf in floats_in(argument, name):
                self._note(path, leaf, argument is model or callable(argument))
                if not isinstance(leaf, jax.Array | jax.Ref) and not np.ndim(leaf):
                    self._numbers.add(complex(leaf))

    def begin_call(self, step: int, arguments: Mapping[str, Any]) -> None:
        """Forget the last call's arguments, and expect these."""
        self._when, self._arguments, self._numbers = When("input", step), {}, set()
        self.expect(arguments, None, {})

    def written(self, tracked: TrackedArray, site: JaxPlace, writer: ExternalWrite[Value]) -> None:
        """Blame this writer for the bad values of an array."""
        value = tracked.state.value = value_of(tracked.array, place=site)
        self._session.emit(Op(writer.op, RECOUNT, site, writer.when, (), [value], writer=writer))

    def is_argument(self, number: complex) -> bool:
        """JAX may have rounded it to float32."""
        return any(
            cmath.isclose(number, given, rel_tol=1e-6) or (cmath.isnan(number) and cmath.isnan(given))
            for given in self._numbers
        )

    def array(self, tracked: TrackedArray, site: JaxPlace, writer: ExternalWrite[Value] | None = None) -> Value:
        """The value of an array that no recorded op made. `site` is where it is first used."""
        basis = basis_of(tracked.array) if tracked.state.basis is None else tracked.state.basis
        value = tracked.state.value = value_of(tracked.array, basis)
        if value.finite:
            return value
        alike = self._named(value)
        alike = ([each for each in alike if each.array is tracked.array] or alike)[:_MOST_ALIKE]
        if not alike and (earlier := self.handed_out.get(likeness(value))):
            self._session.emit(Reentry(value, earlier))
            return value
        place = value.place = site.twin()
        when = self._when
        if alike:
            writer = ExternalWrite("an argument", place, when, "bad_input", source=_source(tracked.array, site))
            path, is_weight = " or ".join(each.path for each in alike), all(each.is_weight for each in alike)
            self._session.emit(
                NamedInput("an input", RECOUNT, place, when, (), [value], writer=writer, path=path, is_weight=is_weight)
            )
        else:
            if (writer := writer or self.unseen) is None:
                source = _source(tracked.array, site)
                writer = ExternalWrite("an array from outside", place, when, "bad_input", source=source)
            self._session.emit(Op("an input", RECOUNT, place, when, (), [value], writer=writer))
        return value

    def selected_constant(self, tracked: TrackedArray, user: Rule, name: str, others: Sequence[Value]) -> Value:
        """The value of a NaN or an Inf that the program wrote, for a selection with this name and other inputs."""
        write = self._write_of(tracked, user)
        written = write.outputs[0]
        operand = Value(written.format, written.shape, written.size, written.basis, written.counts)
        self._session.emit(SelectedConstant(write, name, operand, others))
        return operand

    def overflowed(self, array: Any, site: JaxPlace) -> Value:
        """The value of a constant that was finite as the program wrote it."""
        value, when = value_of(array, NUMBERS, site), self._when._replace(phase=site.phase)
        writer: ExternalWrite[Value] = ExternalWrite("a constant", site, when, "cast_overflow")
        self._session.emit(Op("a constant", RECOUNT, site, when, (), [value], writer=writer))
        return value

    def _constant(self, tracked: TrackedArray, user: Rule) -> Value:
        """The value of a NaN or an Inf that the program wrote. `user` is the op whose result holds it."""
        write = self._write_of(tracked, user)
        self._session.emit(Constant(write))
        return write.outputs[0]

    def _write_of(self, tracked: TrackedArray, user: Rule) -> Op[Value]:
        state = tracked.state
        assert state.written_at is not None and state.constant is not None
        site = state.written_at
        value = state.value = state.value or value_of(tracked.array, MASKS, site)
        rule = ops.UNDEFINED if site.in_library else ops.FACTOR if user.role is Role.COMPUTE else ops.CONSTANT
        numbers = [state.constant.real, state.constant.imag]
        when = self._when._replace(phase=site.phase)
        return Op(site.composite or "a constant", rule, site, when, (), [value], numbers, MASKS)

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
