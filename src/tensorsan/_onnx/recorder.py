"""Puts a model's nodes on the tape, and makes the report."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorsan._census import count
from tensorsan._onnx import feeds, ops
from tensorsan._onnx.errors import ModelError
from tensorsan._onnx.interpreter import Interpreter
from tensorsan._onnx.model import Model, load
from tensorsan._onnx.plan import Step
from tensorsan._onnx.seeds import Shapes
from tensorsan._onnx.tensors import Item, Tensor, Watcher, tensors_in, unwrap
from tensorsan._origin.damage import damage_of
from tensorsan._origin.evidence import operands_at
from tensorsan._origin.findings import Program, finding_of
from tensorsan._origin.judge import Harm, Judge
from tensorsan._origin.ops import OPAQUE, RECOUNT, Role, Rule, rule_for
from tensorsan._origin.strands import Birth, Intent
from tensorsan._origin.tape import (
    DATA,
    MASKS,
    NEGINF,
    NUMBERS,
    UNCOUNTED,
    Event,
    Place,
    Value,
    When,
    Writer,
    kind_names,
)
from tensorsan._report import Finding, Note, Report
from tensorsan._views import View
from tensorsan._views.numpy_arrays import adapt_array

_FORWARD, _INPUT = When("forward", 0), When("input", 0)
_OUTSIDE = Place()
_WEIGHT = "a weight"
_PROGRAM = Program(
    fixes=ops.fixes(then="`tensorsan headroom` on the float32 model finds the nodes to keep, and writes that model.")
)


def locate(
    path: str | os.PathLike[str],
    feed: Mapping[str, Any] | Sequence[Any] | None,
    *,
    ignore: Iterable[str] = (),
    shapes: Shapes | None = None,
) -> Report:
    """Run a model once. Without a feed it gets seeded inputs, whose dynamic axes `shapes` may set."""
    model = load(path)
    checked, notes = feeds.prepare(model, feed, shapes)
    report, _ = trace(model, checked, (ignore,) if isinstance(ignore, str) else ignore)
    return dataclasses.replace(report, warnings=(*notes, *report.warnings))


def trace(
    model: Model, feed: Mapping[str, Any], ignore: Iterable[str] = (), program: Program = _PROGRAM
) -> tuple[Report, dict[str, Any] | None]:
    """The report of one run, and its outputs if it got that far."""
    recorder = Recorder(ignore)
    interpreter = Interpreter(model, recorder)
    try:
        outputs = interpreter.run(feed)
    except ModelError as error:
        recorder.judge.release_absorbed(all=True)
        if not recorder.judge.harms:
            raise feeds.with_expectations(error, model) from None
        recorder.judge.ledger.leave_unchecked("the rest of the model", str(error))
        return recorder.report(program), None
    for name, item in outputs.items():
        recorder.returned(name, item)
    for step in model.plan.all_steps():
        idle = [name for name, body in step.bodies.items() if body not in interpreter.entered]
        for name in idle if step in recorder.deciders else ():
            recorder.judge.ledger.warn(f"these inputs did not reach the {name}", step.place)
    return recorder.report(program), {name: unwrap(item) for name, item in outputs.items()}


class Recorder(Watcher):
    """A tensor's note is its Value."""

    def __init__(self, ignore: Iterable[str]) -> None:
        self.judge = Judge(ignore)
        self.deciders: set[Step] = set()
        self._numbers: dict[Value, float] = {}
        """Lone constants as they were written, before any cast."""

    def fed(self, name: str, tensor: Tensor) -> None:
        _noted(tensor, DATA)
        self._came_in(f"the input {name}", name, tensor, _OUTSIDE)

    def loaded(self, name: str, tensor: Tensor, user: Step | None, *, literal: bool) -> None:
        value = _noted(tensor, NUMBERS if literal or tensor.array.size == 1 else DATA)
        if value.size == 1 and tensor.array.dtype.kind not in "Oc":
            self._numbers[value] = float(tensor.array.item())
        if value.finite:
            return
        place = user.place if user else _OUTSIDE
        # A mask is -Inf wherever it is used. A NaN or +Inf to compute with is rather a conversion gone wrong.
        computed_with = user is not None and ops.rule_of(user.op).role is Role.COMPUTE
        if value.basis == DATA or (computed_with and value.counts[2] < value.bad):
            self._came_in(_WEIGHT, name, tensor, place)
        else:
            kinds = [number for number, n in zip((math.nan, math.inf, -math.inf), value.counts, strict=False) if n]
            self.judge.event(Event("Constant", rule_for("full"), place, _FORWARD, (), [value], kinds))

    def ran(self, step: Step, op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if not outputs:
            return
        inputs = ops.operands_read(op, inputs)
        rule = self._rule(step, op, outputs[0])
        operands: list[Value] = [tensor.note for tensor in inputs]
        basis = min((value.basis for value in operands), default=NUMBERS)
        basis = DATA if op in ops.FROM_INTEGERS or op in ops.RANDOM else basis
        results = [_noted(tensor, basis) for tensor in outputs]
        event = Event(
            step.op, rule, step.place, _FORWARD, operands, results, self._scalars(step, rule, operands), basis
        )
        if rule.power and event.scalars:
            event.inputs = operands[:1]
        if rule.casts and operands[0] in self._numbers:
            self._numbers[results[0]] = self._numbers[operands[0]]
        if not all(value.finite for value in results):
            if rule.casts and inputs[0].array.dtype.kind in "iu":
                operands[0].settle((*UNCOUNTED[:6], float(np.abs(inputs[0].array, dtype=float).max()), UNCOUNTED[7]))
            event.operands_at = functools.partial(operands_at, rule, [tensor.array for tensor in inputs])
            event.damage_of = lambda value: damage_of(outputs[results.index(value)].array)
        self.judge.event(event)
        if op == "TopK":
            self._break_ties(step, operands[0], results[-1])
        if not isinstance(outputs[0].array, np.ndarray):
            for value in operands:
                self.judge.read(value, f"in the result of {step.op}", step.place, _FORWARD)

    def decides(self, step: Step, condition: Tensor) -> None:
        self.deciders.add(step)
        # A graph that asks whether a value is finite does so in order to deal with it.
        if any(flag.alarm is None for flag in condition.note.flags):
            self.judge.read(condition.note, f"decides {step.op}", step.place, _FORWARD)
            if step.op == "Loop":
                raise ModelError(f"a NaN decides whether the loop {step.name} goes on, so it might never end")

    def returned(self, name: str, item: Item) -> None:
        for tensor in tensors_in([item]):
            value: Value = tensor.note
            answer = bool(tensor.array.item()) if value.basis == MASKS and value.size == 1 else None
            self.judge.read(value, f"in the output {name}", _OUTSIDE, _FORWARD, answer)
            if value.strands and _is_bad_weight(value.strands[0].birth):
                self.judge.insist(value, "read", f"in the output {name}", _OUTSIDE, _FORWARD)
            elif value.strands and not any(strand.armed for strand in value.strands):
                what = f"an output holds {kind_names(value.kinds)}, taken as deliberate or as passed on from the input"
                self.judge.ledger.warnings[Note(what, tensor=name)] = None
            elif value.counts[3] == value.size > 1:
                self.judge.ledger.warnings[Note("an output is all zeros", tensor=name)] = None

    def report(self, program: Program) -> Report:
        self.judge.release_absorbed(all=True)
        ledger = self.judge.ledger
        return Report(
            findings=tuple(_finding(harm, program) for harm in self.judge.harms),
            warnings=tuple(ledger.warnings),
            ignored=ledger.ignored(),
            unchecked=tuple(ledger.unchecked),
        )

    def _break_ties(self, step: Step, scores: Value, indices: Value) -> None:
        """Scores that overflowed are all equal, so their order is lost, even if only the indices are read."""
        largest = step.attributes.get("largest", 1)
        if scores.counts[1 if largest else 2] > 1:
            rule = rule_for("argmax" if largest else "argmin")
            self.judge.event(Event(step.op, rule, step.place, _FORWARD, [scores], [indices]))

    def _rule(self, step: Step, op: str, output: Tensor) -> Rule:
        if step.bodies and op == step.op:
            self.judge.ledger.leave_unchecked(f"the subgraphs of {step.name}", f"{op} runs them in one kernel")
            return OPAQUE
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
            event.writer = Writer(op, place, _INPUT, "bad_input")
            self.judge.event(event)
            birth = value.strands[0].birth
            birth.tensor, birth.damage = name, damage_of(tensor.array)
            birth.cause = "bad_weight" if op == _WEIGHT else birth.cause


def _noted(tensor: Tensor, basis: int) -> Value:
    array, format = tensor.array, tensor.format
    if format:
        view = adapt_array(array)
        assert isinstance(view, View)
        value = Value(None, format, array.shape, array.size, basis).settle(count(view))
    else:
        shape = getattr(array, "shape", ())
        value = Value(None, None, shape, math.prod(shape), MASKS if _is_boolean(tensor) else NUMBERS).settle(UNCOUNTED)
    tensor.note = value
    return value


def _is_bad_weight(birth: Birth) -> bool:
    """Unlike an input's, a weight's NaN marks nothing as missing. Its -Inf may be a mask."""
    return birth.cause == "bad_weight" and birth.kinds != NEGINF and birth.intent is not Intent.IGNORED


def _is_boolean(tensor: Tensor) -> bool:
    return isinstance(tensor.array, np.ndarray) and tensor.array.dtype.kind == "b"


def _finding(harm: Harm, program: Program) -> Finding:
    finding = finding_of(harm, program)
    return dataclasses.replace(finding, origin=dataclasses.replace(finding.origin, tensor=harm.strand.birth.tensor))
