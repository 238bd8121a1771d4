"""Turns each primitive that has run into an event of the tape."""

from __future__ import annotations

import cmath
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from tensorsan._analyses.blame.causes import OVERFLOWS
from tensorsan._analyses.blame.judge import Judge
from tensorsan._trace.places import spot_of
from tensorsan._analyses.blame.taints import Birth, ChainLink, Flag, Intent
from tensorsan._frontends.jax import ops
from tensorsan._frontends.jax.arrays import Held, Record, dtype_of, format_of, value_of
from tensorsan._frontends.jax.call_sites import OVERFLOWED, Site
from tensorsan._frontends.jax.derivatives import Derivatives
from tensorsan._frontends.jax.external_inputs import Arrivals
from tensorsan._frontends.jax.inputs import Inputs
from tensorsan._frontends.jax.inspector import PrimitiveInspector, Rerun
from tensorsan._frontends.jax.training import Training, as_branch
from tensorsan._trace.ops import CAST_TO_INTEGER, OPAQUE, Role, Rule
from tensorsan._trace.thresholds import MOST_ELEMENTS
from tensorsan._trace.values import DATA
from tensorsan._trace.values import MASKS
from tensorsan._trace.values import NAN
from tensorsan._trace.values import NARROW
from tensorsan._trace.values import NEGINF
from tensorsan._trace.values import NUMBERS
from tensorsan._trace.values import Event
from tensorsan._trace.values import Value
from tensorsan._trace.places import When


class Recorder:
    def __init__(self, ignore: Iterable[str], step: int) -> None:
        self.judge = Judge(ignore)
        self.arrivals = Arrivals(self.judge, step)
        self.training = Training()
        self.step = step
        self.compared: dict[object, Flag] = {}
        """For each line, an accident that was born there and then went into a comparison."""
        self.iterations: list[int] = []
        self._born: dict[object, Birth] = {}
        """The latest birth of each op of the forward pass."""
        self._derivatives = Derivatives()
        self._inputs = Inputs(self.value)

    def when(self, site: Site) -> When:
        return When(site.phase, self.step)

    def value(self, held: Held, site: Site, user: Rule = ops.CONSTANT) -> Value:
        record = held.record
        if record.value is not None:
            return record.value
        if record.constant is None:
            return self.arrivals.array(held, site)
        if not cmath.isfinite(record.constant):
            return self.arrivals.constant(held, user)
        record.value = value_of(held.array, MASKS)
        return record.value

    def record(
        self,
        primitive: str,
        params: Mapping[str, Any],
        operands: Sequence[Held],
        results: Sequence[Any],
        site: Site,
        rerun: Rerun | None = None,
        opaque: bool = False,
    ) -> list[Held]:
        if OVERFLOWED in site.scopes:
            return [Held(results[0], Record(self.arrivals.overflowed(results[0], site)))]
        rule = OPAQUE if opaque else _rule(primitive, site, operands, results)
        first = operands[0].record if operands else None
        forward = self._derivatives.forward_op(site, primitive, first, rule.role is Role.COMPUTE)
        if first and first.constant is not None and len(operands) == 1 and _keeps(primitive, first.constant, results):
            return [Held(results[0], Record(constant=first.constant, written_at=first.written_at))]
        outputs = [value_of(result) for result in results]
        when = When("backward", self.step, derivative=True) if forward else self.when(site)
        place = site.derivative(forward) if forward else site
        listed = self._inputs.of(primitive, rule, operands, outputs, site)
        inputs = [each.value for each in listed]
        scalars = _unlisted_scalars(primitive, params, site, rule, operands, inputs, outputs)
        scalars = scalars or _scalars(primitive, params, rule, operands)
        basis = min((value.basis for value in inputs), default=NUMBERS)
        for value, result in zip(outputs, results, strict=True):
            value.basis = _basis(primitive, basis, value, result)
        event = Event(site.composite or primitive, rule, place, when, inputs, outputs, scalars, basis)
        marked = self.training.mark(event, primitive, operands, site)
        if not all(value.finite for value in (*inputs, *outputs)):
            arrays, indices = [held.array for held in operands], [each.operand for each in listed]
            exponent = scalars if rule.power and len(operands) == 1 else ()
            named = dataclasses.replace(rule, name=primitive)
            event.inspector = PrimitiveInspector(named, arrays, results, indices, rerun, exponent)
        self.judge.event(event)
        if not all(value.finite for value in outputs):
            self._note_births(event, site)
        if primitive == "is_finite":
            outputs[0].flags = _alarms(event)
        elif rule.compares and outputs[0].flags:
            outputs[0].flags = tuple(map(as_branch, outputs[0].flags))
            for flag in (flag for flag in outputs[0].flags if flag.alarm is None):
                self.compared.setdefault(spot_of(flag.taint.birth.act.place), flag)
        single = primitive == "broadcast_in_dim" and operands[0].record.single
        return [Held(result, _record(value, marked, single)) for result, value in zip(results, outputs, strict=True)]

    def origin_of(self, birth: Birth) -> Birth:
        """A derivative that fails where its op did is explained by what the forward pass then did with the result."""
        act = birth.act
        forward = self._born.get((spot_of(act.place), act.called))
        if not (act.when.derivative and forward):
            return birth
        if forward.dropped:
            birth.dropped = forward.dropped
            return birth
        return forward if birth.cause == "singular_derivative" and forward.intent is Intent.ACCIDENT else birth

    def _note_births(self, event: Event, site: Site) -> None:
        forward = site.differentiated and event.when.phase == "forward" and not site.recomputed
        if forward and event.rule.role is Role.COMPUTE:
            # An op on a side path may have dropped it, as logsumexp does when it takes the maximum.
            for taint in (taint for value in event.outputs for taint in value.taints):
                taint.birth.dropped = None
        for birth in {taint.birth for value in event.outputs for taint in value.taints if not taint.passed}:
            if birth.act.place is event.place and birth.act.when is event.when:
                if event.when.phase == "forward":
                    self._born[spot_of(event.place), event.op] = birth
                if self.iterations:
                    loops = f"in iteration {' / '.join(map(str, self.iterations))} of the loop"
                    birth.evidence = f"{birth.evidence}, {loops}" if birth.evidence else loops


def _record(value: Value, marked: Record, single: bool) -> Record:
    """Integers and booleans carry no weights and no gradient."""
    return dataclasses.replace(marked if value.format else Record(), value=value, single=single or value.size == 1)


def _rule(primitive: str, site: Site, operands: Sequence[Held], results: Sequence[Any]) -> Rule:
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


def _scalars(primitive: str, params: Mapping[str, Any], rule: Rule, operands: Sequence[Held]) -> tuple[float, ...]:
    """The constants that the blame wants as numbers: an exponent, an epsilon, or the Inf that a test asks for."""
    if rule.power and len(operands) == 1:
        return (2 if primitive == "square" else params["y"],)
    constants = [held.record.constant for held in operands[rule.power :]]
    numbers = [float(number.real) for number in constants if number is not None]
    if rule.role is Role.TEST:
        return tuple(numbers)
    return tuple(filter(math.isfinite, numbers)) if rule.power or rule.floors else ()


def _unlisted_scalars(
    primitive: str,
    params: Mapping[str, Any],
    site: Site,
    rule: Rule,
    operands: Sequence[Held],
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


def _alarms(event: Event) -> tuple[Flag, ...]:
    """The flags of `is_finite`. A test of float16 gradients that overflowed is a loss scaler's, and is at work."""
    return tuple(
        Flag(taint, ChainLink(event.op, event.place, event.when, value.sample()), alarm=False)
        for value in event.inputs
        for taint in value.taints[:1]
        if taint.reportable and not _is_scaled_overflow(taint.birth)
    )


def _is_scaled_overflow(birth: Birth) -> bool:
    act = birth.act
    narrow = act.sample.format is not None and act.sample.format.name in NARROW
    return narrow and act.when.phase == "backward" and birth.cause in OVERFLOWS
