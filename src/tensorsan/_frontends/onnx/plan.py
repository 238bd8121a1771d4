"""The order in which a graph's nodes run, and when each value is no longer needed."""

from __future__ import annotations

import functools
import heapq
import math
from typing import Any, cast

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from tensorsan._frontends.onnx.call_sites import NodePlace
from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.protos import bodies_of, op_of
from tensorsan._frontends.onnx.weights import Weights

_LITERAL_TYPES = {"float": np.float32, "int": np.int64, "string": object}


class PlanStep:
    """One node."""

    def __init__(self, node: NodeProto, weights: Weights) -> None:
        self.node, self.name, self.op = node, node.name, op_of(node)
        self.inputs: tuple[str, ...] = tuple(node.input)
        self.outputs: tuple[str, ...] = tuple(node.output)
        self.bodies = {name: GraphPlan(body, weights) for name, body in bodies_of(node).items()}
        self.captures = tuple(dict.fromkeys(name for body in self.bodies.values() for name in body.captures))
        """What its subgraphs read from around them."""
        self.needs = tuple(name for name in (*self.inputs, *self.captures) if name)
        self.frees: list[str] = []
        self.place = NodePlace(node)

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        return {each.name: helper.get_attribute_value(each) for each in self.node.attribute}

    @functools.cached_property
    def fill(self) -> float | None:
        """The number that a ConstantOfShape was told to write."""
        given = self.attributes.get("value") if self.op == "ConstantOfShape" else None
        return None if given is None else float(numpy_helper.to_array(given).item())

    @functools.cached_property
    def largest_attribute(self) -> float:
        """The largest finite magnitude among its attributes, with which it may compare an operand."""
        magnitudes = [abs(number) for each in self.node.attribute for number in (each.f, *each.floats)]
        return float(max(filter(math.isfinite, magnitudes), default=0.0))

    @functools.cached_property
    def signature(self) -> tuple[object, ...]:
        """Equal for nodes that compute the same function."""
        return self.op, tuple(map(bool, self.outputs)), *(each.SerializeToString() for each in self.node.attribute)


class GraphPlan:
    """A graph, without the nodes that no output depends on."""

    def __init__(self, graph: GraphProto, weights: Weights) -> None:
        self.graph = graph
        self.inputs = [each.name for each in graph.input]
        self.outputs = [each.name for each in graph.output]
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.constants |= {sparse.values.name: weights.dense(sparse) for sparse in graph.sparse_initializer}
        self.literals: dict[str, NodeProto] = {}
        """The constants that are nodes: the program wrote them, and did not learn them."""
        steps = []
        for node in graph.node:
            if op_of(node) == "Constant" and len(node.attribute) == len(node.output) == 1:
                self.constants[node.output[0]] = _literal(node, weights)
                self.literals[node.output[0]] = node
            else:
                steps.append(PlanStep(node, weights))
        self.steps = self._needed(_in_order(steps))
        own = {*self.inputs, *self.constants, *(name for step in self.steps for name in step.outputs)}
        wanted = (*(name for step in self.steps for name in step.needs), *self.outputs)
        self.captures: tuple[str, ...] = tuple(dict.fromkeys(name for name in wanted if name not in own))

    def all_steps(self) -> list[PlanStep]:
        inner = ([step, *(each for body in step.bodies.values() for each in body.all_steps())] for step in self.steps)
        return [step for steps in inner for step in steps]

    def _needed(self, steps: list[PlanStep]) -> list[PlanStep]:
        live, needed = set(self.outputs), []
        for step in reversed(steps):
            if not live.isdisjoint(step.outputs):
                step.frees = [name for name in {*step.needs, *step.outputs} if name not in live]
                live.update(step.needs)
                needed.append(step)
        return needed[::-1]


def _in_order(steps: list[PlanStep]) -> list[PlanStep]:
    """The file's own order, as far as it allows: ONNX Runtime's converter, for one, leaves its casts out of order."""
    makers = {name: index for index, step in enumerate(steps) for name in step.outputs if name}
    waits = [{makers[name] for name in step.needs if name in makers} for step in steps]
    users: list[list[int]] = [[] for _ in steps]
    for index, earlier in enumerate(waits):
        for maker in earlier:
            users[maker].append(index)
    ready, ordered = [index for index, earlier in enumerate(waits) if not earlier], []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(steps[index])
        for user in users[index]:
            waits[user].remove(index)
            if not waits[user]:
                heapq.heappush(ready, user)
    if len(ordered) < len(steps):
        stuck = next(step for step, earlier in zip(steps, waits, strict=True) if earlier)
        raise ModelError(f"the model's graph has a cycle, which the node {stuck.name} waits for")
    return ordered


def _literal(node: NodeProto, weights: Weights) -> TensorProto:
    (attribute,) = node.attribute
    if attribute.name == "value":
        return cast("TensorProto", attribute.t)
    if attribute.name == "sparse_value":
        return weights.dense(attribute.sparse_tensor)
    dtype = _LITERAL_TYPES[attribute.name.removeprefix("value_").removesuffix("s")]
    return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))
