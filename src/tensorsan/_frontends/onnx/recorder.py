"""Puts a model's nodes on the tape, and makes the report."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np

from tensorsan._analyses.blame.findings import Program, finding_of
from tensorsan._analyses.blame.judge import Judge
from tensorsan._trace.bounds import may_overflow_variance
from tensorsan._analyses.blame.taints import Birth, Harm, Intent, Taint
from tensorsan._census import count
from tensorsan._frontends.onnx import ops
from tensorsan._frontends.onnx.branches import Branches
from tensorsan._frontends.onnx.dropped import DroppedNan, DroppedNans
from tensorsan._frontends.onnx.inspector import inspector_for
from tensorsan._frontends.onnx.plan import Step
from tensorsan._frontends.onnx.tensors import Item, Rerun, Tensor, Watcher, tensors_in
from tensorsan._report import Finding, Note, Report
from tensorsan._trace.damage import damage_of
from tensorsan._trace.ops import OPAQUE, RECOUNT, Role, Rule, rule_for
from tensorsan._trace.values import DATA
from tensorsan._trace.values import MASKS
from tensorsan._trace.values import NAN
from tensorsan._trace.values import NEGINF
from tensorsan._trace.values import NUMBERS
from tensorsan._trace.values import POSINF
from tensorsan._trace.values import UNCOUNTED
from tensorsan._trace.values import UNKNOWN
from tensorsan._trace.values import Event
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.places import Place
from tensorsan._trace.values import Value
from tensorsan._trace.places import When
from tensorsan._trace.values import kind_names
from tensorsan._views import StridedView
from tensorsan._views.numpy_arrays import adapt_array

_FORWARD, _INPUT = When("forward", 0), When("input", 0)
_OUTSIDE = Place()
_WEIGHT = "a weight"
_NUMBERS = {NAN: math.nan, POSINF: math.inf, NEGINF: -math.inf}


class Recorder(Watcher):
    """A tensor's note is its Value."""

    def __init__(self, ignore: Iterable[str]) -> None:
        self.judge = Judge(ignore)
        self.dropped = DroppedNans(self._report_dropped)
        self.branches = Branches(self.judge, _FORWARD, self._report_choice)
        self._numbers: dict[Value, float] = {}
        """Lone constants as they were written, before any cast."""

    def fed(self, name: str, tensor: Tensor) -> None:
        _noted(tensor, DATA)
        self._came_in(f"the input {name}", name, tensor, _OUTSIDE)

    def loaded(self, name: str, tensor: Tensor, user: Step | None, *, literal: bool) -> None:
        value = _noted(tensor, NUMBERS if literal or tensor.array.size == 1 else DATA)
        tensor.learned = _is_weight(tensor, user, literal=literal)
        if value.size == 1 and tensor.array.dtype.kind not in "Oc":
            self._numbers[value] = float(tensor.array.item())
        if value.finite:
            return
        place = user.place if user else _OUTSIDE
        # A mask is -Inf wherever it is used. A NaN or +Inf to compute with is rather a conversion gone wrong.
        computed_with = user is not None and (ops.rule_of(user.op).role is Role.COMPUTE or user.op in ops.QUANTIZERS)
        if value.basis == DATA or (computed_with and value.kinds != NEGINF):
            self._came_in(_WEIGHT, name, tensor, place)
        else:
            written = [number for kind, number in _NUMBERS.items() if value.kinds & kind]
            self.judge.event(Event("Constant", rule_for("full"), place, _FORWARD, (), [value], written))

    def ran(self, step: Step, op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rerun: Rerun) -> None:
        if not outputs:
            return
        read = ops.operands_read(op, inputs)
        event = self._event(step, op, read, outputs)
        suspect = not all(value.finite for value in (*event.inputs, *event.outputs))
        if event.rule.takes_variance and any(map(may_overflow_variance, event.inputs)):
            # The judge takes the first operand for the one that is normalised, but some norms add up several.
            read = sorted(read, key=lambda tensor: -tensor.note.max_abs)
            event.inputs, suspect = [tensor.note for tensor in read], True
        if suspect:
            if event.rule.casts and read[0].array.dtype.kind in "iu":
                # Integers have no census, and the blame wants to know how large they were.
                max_abs = float(np.abs(read[0].array, dtype=float).max())
                event.inputs[0].settle((*UNCOUNTED[:6], max_abs, UNKNOWN))
            event.inspector = inspector_for(event, read, outputs, rerun)
        self.judge.event(event)
        # A dict, such as ZipMap's, has no census, so its values leave the tape here.
        if not isinstance(outputs[0].array, np.ndarray):
            for value in event.inputs:
                self.judge.read(value, f"in the result of {step.op}", step.place, _FORWARD)
        if suspect or self.branches.following:
            self.branches.computed(read, outputs)
        if op == step.op:
            self.dropped.computed(step, inputs, outputs, rerun)
        else:  # following a loop's own slicing would copy the whole operand in each turn
            self.dropped.used(inputs)

    def decides(self, step: Step, condition: Tensor) -> None:
        self.branches.decides(step, condition)

    def returned(self, name: str, item: Item) -> None:
        self.dropped.used(tensors_in([item]))
        for tensor in tensors_in([item]):
            value: Value = tensor.note
            zeros = value.counts[3]
            # No program goes on to branch on a comparison in an output, so only a test of finiteness has an answer.
            is_test = value.basis == MASKS and value.size == 1 and all(flag.alarm is not None for flag in value.flags)
            answer = bool(tensor.array.item()) if is_test else None
            self.judge.read(value, f"in the output {name}", _OUTSIDE, _FORWARD, answer)
            if value.taints and _is_bad_weight(value.taints[0].birth):
                self.judge.require_finite(value, "read", f"in the output {name}", _OUTSIDE, _FORWARD)
            elif value.taints and not any(taint.reportable for taint in value.taints):
                what = f"an output holds {kind_names(value.kinds)}, taken as deliberate or as passed on from the input"
                self.judge.ledger.warnings[Note(what, tensor=name)] = None
            elif zeros == value.size > 1:
                self.judge.ledger.warnings[Note("an output is all zeros", tensor=name)] = None

    def report(self, program: Program) -> Report:
        self.judge.release_absorbed(all=True)
        return self.judge.ledger.report(_finding(harm, program) for harm in self.judge.harms)

    def _event(self, step: Step, op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Event:
        rule = self._rule(step, op, outputs[0])
        operands: list[Value] = [tensor.note for tensor in inputs]
        basis, learned = NUMBERS if not inputs else MASKS, op in ops.HOLD_WEIGHTS
        for tensor in inputs:
            basis, learned = min(basis, tensor.note.basis), learned or tensor.learned
        basis = DATA if op in ops.FROM_INTEGERS or op in ops.RANDOM else basis
        results = [_noted(tensor, basis) for tensor in outputs]
        for tensor in outputs if learned else ():
            tensor.learned = tensor.note.basis != MASKS
        scalars = self._scalars(step, rule, operands)
        if rule.casts and operands[0] in self._numbers:
            self._numbers[results[0]] = self._numbers[operands[0]]
        operands = operands[:1] if rule.power and scalars else operands
        return Event(step.op, rule, step.place, _FORWARD, operands, results, scalars, basis, learned)

    def _report_dropped(self, drop: DroppedNan) -> None:
        self._report_choice(drop.taint, f"turned into a finite number by {drop.step.op}", drop.step)

    def _report_choice(self, taint: Taint, how: str, step: Step) -> None:
        nan = Value(None, taint.birth.act.sample.format, (), 1, DATA).settle((1, *UNCOUNTED[1:]))
        nan.taints = (taint,)
        self.judge.require_finite(nan, "choice", how, step.place, _FORWARD)

    def _rule(self, step: Step, op: str, output: Tensor) -> Rule:
        if step.bodies and op == step.op:
            self.judge.ledger.leave_unchecked(f"the subgraphs of {step.name}", f"{op} runs them in one kernel")
            return OPAQUE
        if op == "TopK" and not step.attributes.get("largest", 1):
            return rule_for("min")
        if op == "BatchNormalization" and ops.normalised_inputs(op, step.attributes):
            return rule_for("native_batch_norm")
        if output.format:
            return ops.rule_of(op)
        return ops.rule_of(op, gives="booleans" if _is_boolean(output) else "integers")

    def _scalars(self, step: Step, rule: Rule, operands: Sequence[Value]) -> Sequence[float]:
        """The constants that blame reads: an exponent, an epsilon, an Inf to compare with, a value to fill with."""
        if step.fill is not None:
            return [step.fill]
        numbers = [self._numbers[value] for value in operands[rule.power :] if value in self._numbers]
        if rule.role is Role.TEST:
            return numbers
        return [n for n in numbers if math.isfinite(n) and (rule.power or (rule.floors and n > 0))]

    def _came_in(self, op: str, name: str, tensor: Tensor, place: Place) -> None:
        value: Value = tensor.note
        if not value.finite:
            event = Event(op, RECOUNT, place, _INPUT, (), [value])
            event.writer = ExternalWrite(op, place, _INPUT, "bad_input")
            self.judge.event(event)
            birth = value.taints[0].birth
            birth.tensor, birth.damage = name, damage_of(tensor.array)
            birth.cause = "bad_weight" if op == _WEIGHT else birth.cause


def _noted(tensor: Tensor, basis: int) -> Value:
    array, format = tensor.array, tensor.format
    if format:
        view = adapt_array(array)
        assert isinstance(view, StridedView)
        value = Value(None, format, array.shape, array.size, basis).settle(count(view))
    else:
        shape = getattr(array, "shape", ())
        value = Value(None, None, shape, math.prod(shape), MASKS if _is_boolean(tensor) else NUMBERS).settle(UNCOUNTED)
    tensor.note = value
    return value


def _is_weight(constant: Tensor, user: Step | None, *, literal: bool) -> bool:
    """Quantized weights are bytes. Some exporters write weights as Constant nodes."""
    array = constant.array
    numbers = constant.format is not None or (array.itemsize == 1 and not _is_boolean(constant))
    return numbers and ((user is not None and user.op in ops.PRODUCTS) or (array.size > 1 and not literal))


def _is_bad_weight(birth: Birth) -> bool:
    """Unlike an input's, a weight's NaN marks nothing as missing. Its -Inf may be a mask."""
    return birth.cause == "bad_weight" and birth.kinds != NEGINF and birth.intent is not Intent.IGNORED


def _is_boolean(tensor: Tensor) -> bool:
    return isinstance(tensor.array, np.ndarray) and tensor.array.dtype.kind == "b"


def _finding(harm: Harm, program: Program) -> Finding:
    finding = finding_of(harm, program)
    origin = dataclasses.replace(finding.origin, tensor=harm.taint.birth.tensor)
    # No option makes the run of a model more exact.
    return dataclasses.replace(finding, origin=origin, rerun=None)
