"""Runs a model one node at a time, shows each to a watcher, and drops each value after its last use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsan._frontends.onnx.control import CONTROL
from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.model import Model
from tensorsan._frontends.onnx.plan import Plan, Step
from tensorsan._frontends.onnx.reruns import NodeRerun
from tensorsan._frontends.onnx.tensors import Item, Tensor, Watcher, tensors_in, unwrap, wrap


class Interpreter:
    """One run."""

    def __init__(self, model: Model, watcher: Watcher) -> None:
        self.model, self.watcher = model, watcher
        self.entered: set[Plan] = set()
        self._inner_constants: dict[tuple[Plan, str], Tensor] = {}
        """Those of subgraphs, which a loop would else load again for each turn."""

    def run(self, feed: Mapping[str, Any]) -> dict[str, Item]:
        plan = self.model.plan
        if plan.captures:
            raise ModelError(f"{self.model.path} is damaged: nothing in its graph makes {plan.captures[0]!r}")
        self.model.kernels.restart()
        scope = Scope(self, plan, None, {name: wrap(value) for name, value in feed.items()})
        for name in feed:
            for tensor in tensors_in([scope.values[name]]):
                self.watcher.fed(name, tensor)
        for step in plan.steps:
            scope.take(step)
            self._inner_constants.clear()
        return {name: scope.get(name, None) for name in plan.outputs}

    def constant(self, plan: Plan, name: str, user: Step | None) -> Tensor:
        tensor = self._inner_constants.get((plan, name))
        if tensor is None:
            tensor = Tensor(self.model.weights.array(plan.constants[name]))
            self.watcher.loaded(name, tensor, user, literal=name in plan.literals)
            if plan is not self.model.plan:
                self._inner_constants[plan, name] = tensor
        return tensor


class Scope:
    """The live values of one graph."""

    def __init__(self, run: Interpreter, plan: Plan, outer: Scope | None, values: dict[str, Item]) -> None:
        self._run, self._plan, self._outer, self.values = run, plan, outer, values
        self.watcher = run.watcher
        self.opset = run.model.kernels.opsets.get("", 0)

    def get(self, name: str, user: Step | None) -> Item:
        if name not in self.values:
            if name not in self._plan.constants:
                assert self._outer is not None
                return self._outer.get(name, user)
            self.values[name] = self._run.constant(self._plan, name, user)
        return self.values[name]

    def take(self, step: Step) -> None:
        inputs = [self.get(name, step) if name else None for name in step.inputs]
        if control := CONTROL.get(step.op):
            try:
                outputs = control(self, step, inputs)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ModelError(f"the node {step.name} ({step.op}) failed: {error}") from error
        else:
            inputs += [self.get(name, step) for name in step.captures]
            outputs = list(map(wrap, self._run.model.kernels.run(step, list(map(unwrap, inputs)))))
            rerun = NodeRerun(self._run.model, step, inputs)
            self.watcher.ran(step, step.op, tensors_in(inputs), tensors_in(outputs), rerun)
        for name, item in zip(step.outputs, outputs, strict=False):
            self.values[name] = item
            if isinstance(item, Tensor):
                self.watcher.named(name, item)
        for name in step.frees:
            self.values.pop(name, None)

    def call(self, body: Plan, arguments: Sequence[Item]) -> list[Item]:
        self._run.entered.add(body)
        scope = Scope(self._run, body, self, dict(zip(body.inputs, arguments, strict=False)))
        if missing := [name for name in body.inputs[len(arguments) :] if name not in body.constants]:
            raise ValueError(f"nothing is passed for its subgraph's input {missing[0]!r}")
        for step in body.steps:
            scope.take(step)
        return [scope.get(name, None) for name in body.outputs]
