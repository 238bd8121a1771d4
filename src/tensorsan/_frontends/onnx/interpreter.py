"""Runs a model one node at a time, records each, and drops each value after its last use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorsan._frontends.onnx.control import CONTROL
from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.model import OnnxModel
from tensorsan._frontends.onnx.plan import GraphPlan, PlanStep
from tensorsan._frontends.onnx.recorder import GraphRecorder, NodeRecorder
from tensorsan._frontends.onnx.reruns import NodeRerunner
from tensorsan._frontends.onnx.tensors import GraphTensor, Item, tensors_in, unwrap, wrap
from tensorsan._trace.session import Session


class GraphRunner:
    """Runs a model, and tells a recorder of each node."""

    def __init__(self, model: OnnxModel, recorder: GraphRecorder) -> None:
        self.model, self.recorder = model, recorder
        self.dtypes: dict[str, np.dtype[Any]] = {}
        """The dtype of each node's output, by name."""
        self.entered: set[GraphPlan] = set()
        self._inner_constants: dict[tuple[GraphPlan, str], GraphTensor] = {}
        """The constants of subgraphs, which a loop would otherwise load again in each turn."""

    def run_nodes(self, feed: Mapping[str, Item]) -> dict[str, Item]:
        plan = self.model.plan
        if plan.captures:
            raise ModelError(f"{self.model.path} is damaged: nothing in its graph makes {plan.captures[0]!r}")
        self.model.kernels.restart()
        scope = GraphScope(self, plan, None, dict(feed))
        for name in feed:
            for tensor in tensors_in([scope.values[name]]):
                self.recorder.fed(name, tensor)
        for step in plan.steps:
            scope.take(step)
            self._inner_constants.clear()
        return {name: scope.get(name, None) for name in plan.outputs}

    def constant(self, plan: GraphPlan, name: str, user: PlanStep | None) -> GraphTensor:
        tensor = self._inner_constants.get((plan, name))
        if tensor is None:
            tensor = GraphTensor(self.model.weights.array(plan.constants[name]))
            self.recorder.loaded(name, tensor, user, literal=plan.literals.get(name))
            if plan is not self.model.plan:
                self._inner_constants[plan, name] = tensor
        return tensor


class GraphInterpreter(GraphRunner):
    """Runs a model once, for a session's analyses."""

    recorder: NodeRecorder

    def __init__(self, model: OnnxModel, session: Session) -> None:
        super().__init__(model, NodeRecorder(session))

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The model's outputs."""
        try:
            outputs = self.run_nodes({name: wrap(value) for name, value in feed.items()})
        except ModelError:
            self.recorder.stopped()
            raise
        for name, item in outputs.items():
            for tensor in tensors_in([item]):
                self.recorder.returned(name, tensor)
        for step in self.model.plan.all_steps():
            for name, body in step.bodies.items():
                if body not in self.entered:
                    self.recorder.never_entered(step, name)
        return {name: unwrap(item) for name, item in outputs.items()}


class GraphScope:
    """The live values of one graph."""

    def __init__(self, run: GraphRunner, plan: GraphPlan, outer: GraphScope | None, values: dict[str, Item]) -> None:
        self._run, self._plan, self._outer, self.values = run, plan, outer, values
        self.recorder = run.recorder
        self.opset = run.model.kernels.opsets.get("", 0)

    def get(self, name: str, user: PlanStep | None) -> Item:
        if name not in self.values:
            if name not in self._plan.constants:
                assert self._outer is not None
                return self._outer.get(name, user)
            self.values[name] = self._run.constant(self._plan, name, user)
        return self.values[name]

    def take(self, step: PlanStep) -> None:
        inputs = [self.get(name, step) if name else None for name in step.inputs]
        if control := CONTROL.get(step.op):
            try:
                outputs = control(self, step, inputs)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ModelError(f"the node {step.name} ({step.op}) failed: {error}") from error
        else:
            inputs += [self.get(name, step) for name in step.captures]
            outputs = list(map(wrap, self._run.model.kernels.run(step, list(map(unwrap, inputs)))))
            rerun = NodeRerunner(self._run.model, step, inputs)
            self.recorder.ran(step, step.op, tensors_in(inputs), tensors_in(outputs), rerun)
        for name, item in zip(step.outputs, outputs, strict=False):
            self.values[name] = item
            if isinstance(item, GraphTensor) and isinstance(item.array, np.ndarray):
                self._run.dtypes[name] = item.array.dtype
        for name in step.frees:
            self.values.pop(name, None)

    def call(self, body: GraphPlan, arguments: Sequence[Item]) -> list[Item]:
        self._run.entered.add(body)
        scope = GraphScope(self._run, body, self, dict(zip(body.inputs, arguments, strict=False)))
        if missing := [name for name in body.inputs[len(arguments) :] if name not in body.constants]:
            raise ValueError(f"nothing is passed for its subgraph's input {missing[0]!r}")
        for step in body.steps:
            scope.take(step)
        return [scope.get(name, None) for name in body.outputs]
