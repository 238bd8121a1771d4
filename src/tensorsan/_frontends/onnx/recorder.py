"""Emits the records of one run of a model."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np
from onnx import NodeProto

from tensorsan._census import count
from tensorsan._frontends.onnx import ops
from tensorsan._frontends.onnx.inspector import NodeInspector
from tensorsan._frontends.onnx.plan import PlanStep
from tensorsan._frontends.onnx.tensors import GraphTensor, Rerunner
from tensorsan._trace.bounds import may_overflow_variance
from tensorsan._trace.model_records import ModelOutput, ModelTensor
from tensorsan._trace.onnx_records import Branch, EarlyEnd, NodeOp, SkippedSubgraph
from tensorsan._trace.ops import OPAQUE, RECOUNT, Role, Rule, rule_for
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import ExternalWrite, Op, Use, UseKind
from tensorsan._trace.session import Session
from tensorsan._trace.values import DATA, MASKS, NAN, NEGINF, NUMBERS, POSINF, Value
from tensorsan._views import StridedView
from tensorsan._views.numpy_arrays import adapt_array

_FORWARD, _INPUT = When("forward", 0), When("input", 0)
_OUTSIDE = Place()
_NUMBERS = {NAN: math.nan, POSINF: math.inf, NEGINF: -math.inf}


class GraphRecorder(Protocol):
    """Is told what a running graph does. `NodeRecorder` describes the methods."""

    def fed(self, name: str, tensor: GraphTensor) -> None: ...
    def loaded(self, name: str, tensor: GraphTensor, user: PlanStep | None, *, literal: NodeProto | None) -> None: ...
    def ran(
        self, step: PlanStep, op: str, inputs: Sequence[GraphTensor], outputs: Sequence[GraphTensor], rerun: Rerunner
    ) -> None: ...
    def decides(self, step: PlanStep, condition: GraphTensor) -> None: ...


class NodeRecorder:
    """Gives each tensor its Value."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._alive: weakref.WeakSet[Value] = weakref.WeakSet()
        self._numbers: weakref.WeakKeyDictionary[Value, float] = weakref.WeakKeyDictionary()
        """Lone constants as they were written, before any cast."""
        self._branches: set[PlanStep] = set()
        """The Ifs and Loops that have read a condition."""

    def fed(self, name: str, tensor: GraphTensor) -> None:
        """An input of the model."""
        if not self._count(tensor, DATA).finite:
            self._came_in(f"the input {name}", tensor.value, _OUTSIDE)
        self._named(name, "input", tensor, _OUTSIDE)

    def loaded(self, name: str, tensor: GraphTensor, user: PlanStep | None, *, literal: NodeProto | None) -> None:
        """A constant, just before its first use. `literal` is its node, unless it is an initializer."""
        is_constant = literal is not None or tensor.array.size == 1
        value, place = self._count(tensor, NUMBERS if is_constant else DATA), user.place if user else _OUTSIDE
        tensor.learned = _is_weight(tensor, user, literal=literal is not None)
        if value.size == 1 and tensor.array.dtype.kind not in "Oc":
            self._numbers[value] = float(tensor.array.item())
        if not value.finite:
            self._loaded_non_finite(value, user, place)
        self._named(name, "constant" if is_constant else "weight", tensor, place)

    def ran(
        self, step: PlanStep, op: str, inputs: Sequence[GraphTensor], outputs: Sequence[GraphTensor], rerun: Rerunner
    ) -> None:
        """`op` is the step's own, but for the slicing and stacking that a loop does."""
        if not outputs:
            return
        rule, read = self._rule(step, op, outputs[0]), ops.operands_read(op, inputs)
        unread = inputs[len(read) :] if read else ()
        basis, learned = self._count_outputs(step, op, read, outputs)
        scalars = self._scalars(step, rule, read)
        if rule.casts and read[0].value in self._numbers:
            self._numbers[outputs[0].value] = self._numbers[read[0].value]
        if rule.takes_variance and any(may_overflow_variance(tensor.value) for tensor in read):
            # A norm's first input stands for what it normalises, but some norms add up several.
            read = sorted(read, key=lambda tensor: -tensor.value.max_abs)
        operands = [tensor.value for tensor in (*read, *unread)]
        split = 1 if rule.power and scalars else len(read)
        # A dict, such as ZipMap's, has no census, so its values leave the tape here.
        if not isinstance(outputs[0].array, np.ndarray):
            self._session.emit(Use(UseKind.READ, operands[:split], f"in the result of {step.op}", step.place, _FORWARD))
        record = NodeOp(
            step.op,
            rule,
            step.place,
            _FORWARD,
            operands[:split],
            [tensor.value for tensor in outputs],
            scalars,
            basis,
            learned,
            inspector=NodeInspector(rule, read, outputs, rerun, unread),
            other_inputs=operands[split:],
            largest_attribute=step.largest_attribute,
            takes_missing=op in ops.TAKE_MISSING_VALUES,
            for_loop=op != step.op,
        )
        self._session.emit(record)

    def decides(self, step: PlanStep, condition: GraphTensor) -> None:
        """An If or a Loop is about to follow this condition, or a Loop this number of turns."""
        self._branches.add(step)
        repeats = step.op == "Loop" and bool(condition.array.item())
        self._session.emit(Branch(step.op, condition.value, step.place, _FORWARD, repeats))
        if self._session.has_news:
            self._session.deliver()

    def returned(self, name: str, tensor: GraphTensor) -> None:
        value, how = tensor.value, f"in the output {name}"
        answer = bool(tensor.array.item()) if value.basis == MASKS and value.size == 1 else None
        self._session.emit(ModelOutput(UseKind.READ, [value], how, _OUTSIDE, _FORWARD, answer=answer, name=name))

    def never_entered(self, step: PlanStep, subgraph: str) -> None:
        if step in self._branches:
            self._session.emit(SkippedSubgraph(subgraph, step.place))

    def stopped(self) -> None:
        """The run has failed. Call this while its error is being handled, which keeps its tensors alive."""
        self._session.emit(EarlyEnd(failed=True, alive=list(self._alive)))

    def _count(self, tensor: GraphTensor, basis: int, place: Place | None = None) -> Value:
        array, format = tensor.array, tensor.format
        if format:
            view = adapt_array(array)
            assert isinstance(view, StridedView)
            tensor.value = Value(format, array.shape, array.size, basis, count(view), place)
        else:
            shape = getattr(array, "shape", ())
            tensor.value = Value(None, shape, math.prod(shape), MASKS if _is_boolean(tensor) else NUMBERS, place=place)
        self._alive.add(tensor.value)
        return tensor.value

    def _count_outputs(
        self, step: PlanStep, op: str, inputs: Sequence[GraphTensor], outputs: Sequence[GraphTensor]
    ) -> tuple[int, bool]:
        """Returns the op's basis, and whether it computes with weights."""
        basis, learned = NUMBERS if not inputs else MASKS, op in ops.HOLD_WEIGHTS
        for tensor in inputs:
            basis, learned = min(basis, tensor.value.basis), learned or tensor.learned
        basis = DATA if op in ops.FROM_INTEGERS or op in ops.RANDOM else basis
        for tensor in outputs:
            tensor.learned = self._count(tensor, basis, step.place).basis != MASKS and learned
        return basis, learned

    def _rule(self, step: PlanStep, op: str, output: GraphTensor) -> Rule:
        if step.bodies and op == step.op:
            self._session.leave_unchecked(f"the subgraphs of {step.name}", f"{op} runs them in one kernel")
            return OPAQUE
        if op == "TopK" and not step.attributes.get("largest", 1):
            return rule_for("min")
        if op == "BatchNormalization" and ops.normalised_inputs(op, step.attributes):
            return rule_for("native_batch_norm")
        if output.format:
            return ops.rule_of(op)
        return ops.rule_of(op, gives="booleans" if _is_boolean(output) else "integers")

    def _scalars(self, step: PlanStep, rule: Rule, operands: Sequence[GraphTensor]) -> Sequence[float]:
        """The constants that the op table reads: an exponent, an epsilon, an Inf to compare with, a fill value."""
        if step.fill is not None:
            return [step.fill]
        if not (rule.power or rule.floors or rule.role is Role.TEST):
            return ()
        numbers = [self._numbers[each.value] for each in operands[rule.power :] if each.value in self._numbers]
        if rule.role is Role.TEST:
            return numbers
        return [number for number in numbers if math.isfinite(number) and (rule.power or number > 0)]

    def _loaded_non_finite(self, value: Value, user: PlanStep | None, place: Place) -> None:
        # A mask is -Inf wherever it is used. A NaN or +Inf to compute with is rather a conversion gone wrong.
        computed_with = user is not None and (ops.rule_of(user.op).role is Role.COMPUTE or user.op in ops.QUANTIZERS)
        if value.basis == DATA or (computed_with and value.kinds != NEGINF):
            self._came_in("a weight", value, place)
        else:
            value.place = place
            written = [number for kind, number in _NUMBERS.items() if value.kinds & kind]
            self._session.emit(Op("Constant", rule_for("full"), place, _FORWARD, (), [value], written))

    def _came_in(self, what: str, value: Value, place: Place) -> None:
        value.place = place
        writer = ExternalWrite[Value](what, place, _INPUT, "bad_input")
        self._session.emit(Op(what, RECOUNT, place, _INPUT, (), [value], writer=writer))

    def _named(
        self, name: str, kind: Literal["input", "weight", "constant"], tensor: GraphTensor, place: Place
    ) -> None:
        self._session.emit(
            ModelTensor(name, kind, tensor.value, place, NodeInspector(RECOUNT, (), [tensor], Rerunner()))
        )


def _is_weight(constant: GraphTensor, user: PlanStep | None, *, literal: bool) -> bool:
    """Quantized weights are bytes. Some exporters write weights as Constant nodes."""
    array = constant.array
    numbers = constant.format is not None or (array.itemsize == 1 and not _is_boolean(constant))
    return numbers and ((user is not None and user.op in ops.PRODUCTS) or (array.size > 1 and not literal))


def _is_boolean(tensor: GraphTensor) -> bool:
    return isinstance(tensor.array, np.ndarray) and tensor.array.dtype.kind == "b"
