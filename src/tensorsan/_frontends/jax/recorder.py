"""Turns each primitive that has run into a record of the tape."""

from __future__ import annotations

import cmath
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from tensorsan._frontends.jax import ops
from tensorsan._frontends.jax.arrays import ArrayState, TrackedArray, dtype_of, format_of, value_of
from tensorsan._frontends.jax.call_sites import OVERFLOWED, JaxPlace
from tensorsan._frontends.jax.derivatives import Derivatives
from tensorsan._frontends.jax.external_inputs import ExternalInputs
from tensorsan._frontends.jax.inspector import PrimitiveInspector, PrimitiveRerun
from tensorsan._frontends.jax.op_inputs import OpInputs
from tensorsan._frontends.jax.training import TrainingTracker
from tensorsan._trace.jax_records import PrimitiveOp
from tensorsan._trace.ops import CAST_TO_INTEGER, OPAQUE, Role, Rule
from tensorsan._trace.places import When
from tensorsan._trace.records import Use, UseKind
from tensorsan._trace.session import Session
from tensorsan._trace.thresholds import MOST_ELEMENTS
from tensorsan._trace.values import DATA, MASKS, NAN, NEGINF, NUMBERS, Value


class PrimitiveRecorder:
    def __init__(self, session: Session, step: int) -> None:
        self.session = session
        self.external_inputs = ExternalInputs(session, step)
        self.training = TrainingTracker()
        self.iterations: list[int] = []
        self._step = step
        self._derivatives = Derivatives()
        self._inputs = OpInputs(self.external_inputs)

    def begin_call(self, step: int, arguments: Mapping[str, Any]) -> None:
        """What follows is another call of a program that is watched as a whole."""
        self._step = step
        self.external_inputs.begin_call(step, arguments)

    def when(self, site: JaxPlace) -> When:
        return When(site.phase, self._step)

    def value(self, tracked: TrackedArray, site: JaxPlace) -> Value:
        return self.external_inputs.value(tracked, site)

    def check_failed(self, value: Value, path: str, site: JaxPlace) -> None:
        self.session.emit(Use(UseKind.CHECKED, [value], f"in {path}", site, self.when(site), "check"))

    def record(
        self,
        primitive: str,
        params: Mapping[str, Any],
        operands: Sequence[TrackedArray],
        results: Sequence[Any],
        site: JaxPlace,
        rerun: PrimitiveRerun | None = None,
        *,
        opaque: bool = False,
        scrubs_nothing: bool = False,
        row: int | None = None,
    ) -> list[TrackedArray]:
        """`scrubs_nothing` and `row` are as in `PrimitiveOp`."""
        if OVERFLOWED in site.scopes:
            return [TrackedArray(results[0], ArrayState(self.external_inputs.overflowed(results[0], site)))]
        rule = OPAQUE if opaque else _rule(primitive, site, operands, results)
        first = operands[0].state if operands else None
        forward = self._derivatives.forward_op(site, primitive, first, rule.role is Role.COMPUTE)
        if first and first.constant is not None and len(operands) == 1 and _keeps(primitive, first.constant, results):
            return [TrackedArray(results[0], ArrayState(constant=first.constant, written_at=first.written_at))]
        when = When("backward", self._step, derivative=True) if forward else self.when(site)
        place = site.derivative(forward) if forward else site
        outputs = [value_of(result, place=place) for result in results]
        listed = self._inputs.of(primitive, rule, operands, outputs, site)
        inputs = [each.value for each in listed]
        scalars = _unlisted_scalars(primitive, params, site, rule, operands, inputs, outputs)
        scalars = scalars or _scalars(primitive, params, rule, operands)
        basis = min((value.basis for value in inputs), default=NUMBERS)
        for value, result in zip(outputs, results, strict=True):
            value.basis = _basis(primitive, basis, value, result)
        marked = self.training.follow(primitive, operands, outputs, site, when)
        inspector = None
        if not all(value.finite for value in (*inputs, *outputs)):
            arrays, indices = [each.array for each in operands], [each.operand for each in listed]
            exponent = scalars if rule.power and len(operands) == 1 else ()
            named = dataclasses.replace(rule, name=primitive)
            inspector = PrimitiveInspector(named, arrays, results, indices, rerun, exponent)
        op = PrimitiveOp(
            site.composite or primitive,
            rule,
            place,
            when,
            inputs,
            outputs,
            scalars,
            basis,
            learned=marked.learned,
            differentiated=site.differentiated,
            inspector=inspector,
            primitive=primitive,
            iterations=tuple(self.iterations),
            recomputed=site.recomputed,
            adds_gradient=marked.gradient and rule.symbol in ("+", "-") and not site.differentiated,
            scrubs_nothing=scrubs_nothing,
            row=row,
        )
        self.session.emit(op)
        single = primitive == "broadcast_in_dim" and operands[0].state.single
        states = (_state_of(value, marked, single) for value in outputs)
        return list(map(TrackedArray, results, states))


def _state_of(value: Value, marked: ArrayState, single: bool) -> ArrayState:
    """Integers and booleans carry no weights and no gradient."""
    return dataclasses.replace(marked if value.format else ArrayState(), value=value, single=single or value.size == 1)


def _rule(primitive: str, site: JaxPlace, operands: Sequence[TrackedArray], results: Sequence[Any]) -> Rule:
    if primitive == "convert_element_type" and not format_of(dtype := dtype_of(results[0])):
        from_float = format_of(dtype_of(operands[0].array)) and dtype != np.bool_
        return CAST_TO_INTEGER if from_float else ops.TO_BOOLEAN
    return ops.rule_of(primitive, site.composite)


def _keeps(primitive: str, constant: complex, results: Sequence[Any]) -> bool:
    """Whether the result is still that constant, or what rounding has left of it."""
    if primitive != "convert_element_type":
        return primitive in ops.KEEP_A_CONSTANT
    format = format_of(dtype_of(results[0]))
    return abs(constant) <= format.max or not cmath.isfinite(constant) if format else cmath.isfinite(constant)


def _scalars(
    primitive: str, params: Mapping[str, Any], rule: Rule, operands: Sequence[TrackedArray]
) -> tuple[float, ...]:
    """The constants that the blame wants as numbers: an exponent, an epsilon, or the Inf that a test asks for."""
    if rule.power and len(operands) == 1:
        return (2 if primitive == "square" else params["y"],)
    constants = [tracked.state.constant for tracked in operands[rule.power :]]
    numbers = [float(number.real) for number in constants if number is not None]
    if rule.role is Role.TEST:
        return tuple(numbers)
    return tuple(filter(math.isfinite, numbers)) if rule.power or rule.floors else ()


def _unlisted_scalars(
    primitive: str,
    params: Mapping[str, Any],
    site: JaxPlace,
    rule: Rule,
    operands: Sequence[TrackedArray],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
) -> tuple[float, ...]:
    """A number that explains a bad output, and that no operand's census shows."""
    if primitive == "gather" and outputs[0].kinds & NAN:
        # Its answer for an index out of bounds. Only the elements can tell that from a NaN of the operand's.
        fills = params["mode"] is GatherScatterMode.FILL_OR_DROP and cmath.isnan(params["fill_value"] or 0)
        if not inputs[0].kinds & NAN or (fills and max(inputs[0].size, outputs[0].size) <= MOST_ELEMENTS):
            return (math.nan,)
    if (site.composite, primitive) == ("logsumexp", "log") and outputs[0].kinds & NEGINF and len(inputs) == 1:
        return (-math.inf,)  # its answer for a row that `where=` leaves empty
    if rule.casts and not outputs[0].finite and not inputs[0].format:
        return (float(np.abs(np.asarray(operands[0].array, float)).max()),)  # integers have no census
    return ()


def _basis(primitive: str, inherited: int, value: Value, result: Any) -> int:
    if primitive.startswith(("random_", "threefry", "rng_")):
        return DATA
    if value.format:
        return inherited
    # Random bits stay data on their way to becoming floats.
    dtype = dtype_of(result)
    return MASKS if dtype == np.bool_ else inherited if str(dtype).startswith("uint") else NUMBERS
