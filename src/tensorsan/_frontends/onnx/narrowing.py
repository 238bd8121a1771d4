"""Which operands and results of each node can take a narrower format."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from typing import NamedTuple

from onnx import TensorProto, defs

from tensorsan._frontends.onnx import ops
from tensorsan._frontends.onnx.model import OnnxModel, with_shapes
from tensorsan._frontends.onnx.plan import GraphPlan, PlanStep
from tensorsan._frontends.onnx.protos import all_graphs, is_standard
from tensorsan._frontends.onnx.schemas import constraints_of, constraints_that_allow
from tensorsan.formats import Format

# Their floats are positions or scales, or their result's type is not their operand's.
_ALWAYS_WIDE = frozenset({"Range", "OneHot", "BitCast", "DequantizeLinear", "QuantizeLinear", "If", "Loop", "Scan"})
_TAKE_ANY_FORMAT = frozenset({"Shape", "Size", "Cast"})
_SCALES = ("Resize", "Upsample")


class Narrowing(NamedTuple):
    """By position: which of a node's inputs and outputs are narrow, unless the node is kept."""

    inputs: frozenset[int]
    outputs: frozenset[int]


class Narrowings:
    def __init__(self, model: OnnxModel, format: Format, seen: Mapping[str, int]) -> None:
        """`seen` has the types that values had in a run, since ONNX cannot infer any behind a vendor's op."""
        self._format, self._opset = format, model.kernels.opsets.get("", 0)
        self._types = ChainMap(dict(seen), _inferred_types(model))
        self.by_node: dict[str, Narrowing] = {}
        self.refused: list[PlanStep] = []
        """The nodes with float32 results for which ONNX allows no narrow form at this opset."""
        indexing = self._index_arithmetic(model.plan)
        for step in model.plan.all_steps():
            if step.name not in indexing and (narrowing := self._of(step)):
                self.by_node[step.name] = narrowing

    def is_float32(self, name: str) -> bool:
        return self._types.get(name) == TensorProto.FLOAT

    def takes_any_format(self, step: PlanStep) -> bool:
        return step.op in _TAKE_ANY_FORMAT and self._format.bits == 16 and self._opset >= 13

    def _of(self, step: PlanStep) -> Narrowing | None:
        inputs, outputs = (
            frozenset(index for index, name in enumerate(names) if self.is_float32(name))
            for names in (step.inputs, step.outputs)
        )
        if self._format.bits == 8:
            return Narrowing(inputs & {0, 1}, frozenset()) if step.op in ops.PRODUCTS and inputs else None
        tensors_only = all(name in self._types for name in (*step.inputs, *step.outputs) if name)
        if step.op in _ALWAYS_WIDE or not tensors_only or not (inputs or outputs):
            return None
        if step.op in _TAKE_ANY_FORMAT and not outputs:
            return None
        if is_standard(step.node) and defs.has(step.op, self._opset):
            schema = defs.get_schema(step.op, self._opset)
            of_inputs, of_outputs = constraints_of(step.node, schema)
            allowed = constraints_that_allow(schema, self._format.name)
            inputs = frozenset(i for i in inputs if of_inputs[i] in allowed and not (i and step.op in _SCALES))
            settable = allowed if step.op in ("Cast", "ConstantOfShape") else {of_inputs[index] for index in inputs}
            if (inputs or outputs) and all(of_outputs[index] in settable for index in outputs):
                return Narrowing(inputs, outputs)
        if inputs and outputs:
            self.refused.append(step)
        return None

    def _index_arithmetic(self, plan: GraphPlan) -> set[str]:
        """The nodes that work out an index or a scale from shapes and integers. Rounding would pick another index."""
        steps = plan.all_steps()
        plans = [plan, *(body for step in steps for body in step.bodies.values())]
        data = {name for each in plans for name in each.inputs if self.is_float32(name)}
        for each in plans:
            learned = (name for name, tensor in each.constants.items() if name not in each.literals and tensor.dims)
            data.update(filter(self.is_float32, learned))
        for step in steps:
            if step.op not in ops.SHAPE_ONLY and (step.bodies or step.op in ops.RANDOM or data & set(step.inputs)):
                data.update(step.outputs)
        wanted: set[str] = set()
        nodes = set()
        for step in reversed(steps):
            if step.op in _SCALES:
                wanted.update(step.inputs[1:])
            elif step.op == "Cast" and step.attributes["to"] in (TensorProto.INT64, TensorProto.INT32):
                wanted.update(step.inputs)
            elif any(name in wanted and name not in data and self.is_float32(name) for name in step.outputs):
                nodes.add(step.name)
                wanted.update(step.inputs)
        return nodes


def _inferred_types(model: OnnxModel) -> dict[str, int]:
    types: dict[str, int] = {}
    for graph in all_graphs(with_shapes(model.proto).graph):
        types |= {
            each.name: each.type.tensor_type.elem_type for each in (*graph.input, *graph.value_info, *graph.output)
        }
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name: type for name, type in types.items() if type}
