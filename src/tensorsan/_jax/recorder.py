"""Turns each primitive that has run into an event of the tape."""

from __future__ import annotations

import cmath
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tensorsan._census import census
from tensorsan._jax import ops, selection
from tensorsan._jax.arrays import Held, Record, dtype_of, format_of, value_of
from tensorsan._jax.arrivals import Arrivals
from tensorsan._jax.derivatives import Derivatives
from tensorsan._jax.places import OVERFLOWED, Site
from tensorsan._origin.causes import OVERFLOWS
from tensorsan._origin.evidence import ArrayInspector
from tensorsan._origin.judge import Judge
from tensorsan._origin.ledger import spot_of
from tensorsan._origin.ops import CAST_TO_INTEGER, OPAQUE, Role, Rule
from tensorsan._origin.strands import Act, Birth, Flag, Intent, Strand
from tensorsan._origin.tape import DATA, MASKS, NAN, NARROW, NEGINF, NUMBERS, Event, Value, When
from tensorsan._report import Damage


class Recorder:
    def __init__(self, ignore: Iterable[str], step: int) -> None:
        self.judge = Judge(ignore)
        self.arrivals = Arrivals(self.judge, step)
        self.step = step
        self.iterations: list[int] = []
        self._born: dict[object, Birth] = {}
        """The latest birth of each op of the forward pass."""
        self._derivatives = Derivatives()
        self._masked: dict[object, Value] = {}
        """For each call of logsumexp, the operand that held a mask."""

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
        inputs = self._inputs(primitive, rule, operands, outputs, site)
        scalars = _unlisted_scalars(primitive, site, rule, operands, inputs, outputs)
        scalars = scalars or _scalars(primitive, params, rule, operands)
        basis = min((value.basis for value in inputs), default=NUMBERS)
        for value, result in zip(outputs, results, strict=True):
            value.basis = _basis(primitive, basis, value, result)
        event = Event(site.composite or primitive, rule, place, when, inputs, outputs, scalars, basis)
        if all(value.finite for value in outputs):
            self.judge.event(event)
        else:
            self._judge_with_evidence(event, primitive, operands, results)
            if site.differentiated and when.phase == "forward" and rule.role is Role.COMPUTE and not site.recomputed:
                # An op on a side path may have dropped it, as logsumexp does when it takes the maximum.
                for strand in (strand for value in outputs for strand in value.strands):
                    strand.birth.dropped = None
        if primitive == "is_finite":
            outputs[0].flags = _alarms(event)
        return [Held(result, Record(value)) for result, value in zip(results, outputs, strict=True)]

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

    def _inputs(
        self, primitive: str, rule: Rule, operands: Sequence[Held], outputs: Sequence[Value], site: Site
    ) -> list[Value]:
        finite = all(value.finite for value in outputs)
        if primitive == "select_n" and not finite:
            return self._selected(operands, rule, site)
        # An infinite constant that leaves no trace, such as the start of a maximum, is no birth worth listing.
        used = [held for held in operands if not _is_sentinel(held) or not (finite or _is_start(primitive, held))]
        inputs = [self.value(held, site, rule) for held in used]
        if site.composite == "logsumexp":
            # It takes log(0) for a row that is all masked, where the mask is what it passes on.
            if primitive == "sub" and inputs[0].kinds & NEGINF:
                self._masked[site.call[0]] = inputs[0]
            elif primitive in ("log", "div") and not finite and site.call[0] in self._masked:
                inputs.insert(0, self._masked[site.call[0]])
        return inputs

    def _selected(self, operands: Sequence[Held], rule: Rule, site: Site) -> list[Value]:
        which, *cases = operands
        inputs = [self.value(which, site)]
        for number, held in enumerate(cases):
            if not _is_sentinel(held) and (value := self.value(held, site)).finite:
                inputs.append(value)
                continue
            kinds = selection.selected_kinds(which.array, number, held.array)
            if not _is_sentinel(held):
                inputs.append(selection.narrowed(value, kinds))
            elif kinds and site.composite == "slogdet" and (poles := self._poles(cases, site)):
                # It answers the log(0) of a singular matrix with a -Inf of its own.
                inputs.append(_standing_for(held, poles))
            elif kinds and site.in_library and (tested := [flag.strand for flag in inputs[0].flags if flag.alarm]):
                # JAX answers a NaN that it has found with one of its own, as in a median.
                inputs.append(_standing_for(held, tested))
            elif kinds:
                inputs.append(self.value(held, site, rule))
        return inputs

    def _poles(self, cases: Sequence[Held], site: Site) -> tuple[Strand, ...]:
        values = (self.value(held, site) for held in cases if not _is_sentinel(held))
        return tuple(strand for value in values for strand in value.strands if strand.kinds & NEGINF)

    def _judge_with_evidence(
        self, event: Event, primitive: str, operands: Sequence[Held], results: Sequence[Any]
    ) -> None:
        shown = [held.array for held in operands]
        if event.rule.power and len(operands) == 1:
            shown += event.scalars
        rule = dataclasses.replace(event.rule, name=primitive)
        event.inspector = _Inspector(rule, shown, results)
        self.judge.event(event)
        for birth in {strand.birth for value in event.outputs for strand in value.strands if not strand.passed}:
            if birth.act.place is event.place and birth.act.when is event.when:
                if event.when.phase == "forward":
                    self._born[spot_of(event.place), event.op] = birth
                if self.iterations:
                    loops = f"in iteration {' / '.join(map(str, self.iterations))} of the loop"
                    birth.evidence = f"{birth.evidence}, {loops}" if birth.evidence else loops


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


def _standing_for(constant: Held, strands: Iterable[Strand]) -> Value:
    value = value_of(constant.array)
    value.strands = tuple(strands)
    return value


def _is_sentinel(held: Held) -> bool:
    return held.record.constant is not None and not cmath.isfinite(held.record.constant)


def _is_start(primitive: str, held: Held) -> bool:
    return held.record.constant == {"max": -math.inf, "min": math.inf}.get(primitive)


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
    primitive: str, site: Site, rule: Rule, operands: Sequence[Held], inputs: Sequence[Value], outputs: Sequence[Value]
) -> tuple[float, ...]:
    """A number that explains a bad output, and that no operand's census shows."""
    if primitive == "gather" and outputs[0].kinds & NAN and not inputs[0].kinds & NAN:
        return (math.nan,)  # its answer for an index out of bounds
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


class _Inspector(ArrayInspector):
    def evidence(self, position: int, index: tuple[int, ...]) -> str | None:
        if _is_hidden(self._results[position]):
            return "the replicas differ, and the one that JAX shows is not the worst"
        return super().evidence(position, index)

    def damage(self, position: int) -> Damage | None:
        return None if _is_hidden(self._results[position]) else super().damage(position)


def _is_hidden(result: Any) -> bool:
    """Whether the values that were counted lie in another replica than the one that is copied to the host."""
    return (
        isinstance(result, jax.Array)
        and result.sharding.num_devices > 1
        and census(result) != census(np.asarray(result))
    )


def _alarms(event: Event) -> tuple[Flag, ...]:
    """The flags of `is_finite`. A test of float16 gradients that overflowed is a loss scaler's, and is at work."""
    return tuple(
        Flag(strand, Act(event.op, event.place, event.when, value.sample()), alarm=False)
        for value in event.inputs
        for strand in value.strands[:1]
        if strand.armed and not _is_scaled_overflow(strand.birth)
    )


def _is_scaled_overflow(birth: Birth) -> bool:
    act = birth.act
    narrow = act.sample.format is not None and act.sample.format.name in NARROW
    return narrow and act.when.phase == "backward" and birth.cause in OVERFLOWS
