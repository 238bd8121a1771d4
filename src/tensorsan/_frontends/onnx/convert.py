"""Converts a float32 model to a narrower format, but for the nodes to keep.

Inputs and outputs, also those of subgraphs, stay float32. A 16-bit format is used by every node that allows it. Nothing
computes in float8, so it holds the operands of matrix products and convolutions, with a scale of 1.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Collection, Iterator
from typing import cast

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper, version_converter

from tensorsan._frontends.onnx import ops
from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.model import OnnxModel, name_nodes
from tensorsan._frontends.onnx.narrowing import Narrowing, Narrowings
from tensorsan._frontends.onnx.plan import GraphPlan, PlanStep
from tensorsan._frontends.onnx.weights import Array
from tensorsan.formats import Format

_FIRST_OPSET = {"float16": 7, "bfloat16": 13}
_FIRST_OPSET_OF_FLOAT8, _FIRST_IR_OF_FLOAT8 = 19, 9
_KEPT = Narrowing(frozenset(), frozenset())


def with_opset_for(model: OnnxModel, format: Format) -> OnnxModel:
    """The model, at an opset that has this format."""
    has, needs = model.kernels.opsets.get("", 0), _FIRST_OPSET.get(format.name, _FIRST_OPSET_OF_FLOAT8)
    if not 0 < has < needs:
        return model
    try:
        proto = version_converter.convert_version(model.proto, needs)
    except (RuntimeError, version_converter.ConvertError) as error:
        why = f"has opset {has}, {format.name} needs {needs}, and ONNX cannot upgrade it ({error})"
        raise ModelError(f"{model.path} {why}; export it again with that opset") from None
    proto.ir_version = max(proto.ir_version, _FIRST_IR_OF_FLOAT8 if format.bits == 8 else 4)
    name_nodes(proto)
    return OnnxModel(model.path, proto, model.weights)


class Converter:
    def __init__(
        self, model: OnnxModel, format: Format, narrowings: Narrowings, masks: Collection[str], unfit: Collection[str]
    ) -> None:
        """The constants in `masks` saturate. Those in `unfit` get a Cast node, which blame can name."""
        self.model, self.format, self.narrowings, self.masks, self.unfit = model, format, narrowings, masks, unfit
        self.code = cast("int", format.code_in("onnx"))
        self._constants: dict[tuple[GraphPlan, str], TensorProto] = {}

    def convert(self, keep: Collection[str]) -> OnnxModel:
        proto = ModelProto()
        proto.CopyFrom(self.model.proto)
        proto.ir_version = max(proto.ir_version, 4)
        proto.graph.CopyFrom(_Rewrite(self, keep, self.model.plan, None).graph())
        return OnnxModel(self.model.path, proto, self.model.weights, self.model.kernels)

    def share_of_weights(self, keep: Collection[str]) -> float | None:
        """The converted share of the constants that products and convolutions read, directly or through a Transpose."""
        steps = self.model.plan.all_steps()
        plans = [self.model.plan, *(body for step in steps for body in step.bodies.values())]
        sizes = {name: math.prod(tensor.dims) for plan in plans for name, tensor in plan.constants.items()}
        narrow = whole = 0
        for step in steps:
            if step.op in ("Transpose", "Identity") and step.inputs[0] in sizes:
                sizes[step.outputs[0]] = sizes[step.inputs[0]]
            elif step.op in ops.PRODUCTS:
                size = sum(sizes.get(name, 0) for name in step.inputs[:2])
                whole += size
                narrow += size if step.name in self.narrowings.by_node and step.name not in keep else 0
        return narrow / whole if whole else None

    def narrow_constant(self, plan: GraphPlan, name: str) -> TensorProto:
        if (plan, name) not in self._constants:
            wide = plan.constants[name]
            loader = functools.cache(lambda: self.rounded(self.model.weights.array(wide), mask=name in self.masks))
            self._constants[plan, name] = self.model.weights.tensor(name, self.code, tuple(wide.dims), loader)
        return self._constants[plan, name]

    def rounded(self, array: Array, *, mask: bool) -> Array:
        if mask:
            array = np.where(np.isfinite(array), array.clip(-self.format.max, self.format.max), array)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(array).astype(helper.tensor_dtype_to_np_dtype(self.code))


class _Rewrite:
    """One graph's conversion."""

    def __init__(self, converter: Converter, keep: Collection[str], plan: GraphPlan, outer: _Rewrite | None) -> None:
        self._converter, self._keep, self._plan, self._outer = converter, keep, plan, outer
        self._numbers: itertools.count[int] = outer._numbers if outer else itertools.count()
        self._forms: ChainMap[tuple[str, bool], str] = outer._forms.new_child() if outer else ChainMap()
        """By a value's old name and whether it is wanted narrow: its name now."""
        self._nodes: list[NodeProto] = []
        self._initializers: list[TensorProto] = []

    def graph(self) -> GraphProto:
        plan, old = self._plan, self._plan.graph
        for step in plan.steps:
            self._take(step)
        inputs = [each for each in old.input if each.name not in plan.constants]
        graph = GraphProto(name=old.name or "graph", input=inputs, output=old.output, doc_string=old.doc_string)
        for output in graph.output:
            output.name = self._form(output.name, False, None)
        graph.node.extend(self._nodes)
        graph.initializer.extend(self._initializers)
        graph.value_info.extend(self._shapes())
        return graph

    def _shapes(self) -> Iterator[ValueInfoProto]:
        """The exporter's shapes, under the new names. It knew more than inference can tell."""
        made = {name for node in self._nodes for name in node.output}.difference(self._plan.outputs)
        for old in self._plan.graph.value_info:
            for narrow in False, True:
                if (name := self._forms.get((old.name, narrow))) in made:
                    new = ValueInfoProto(name=name, type=old.type)
                    if narrow and self._converter.format.bits == 16:
                        new.type.tensor_type.elem_type = self._converter.code
                    yield new

    def _take(self, step: PlanStep) -> None:
        converter, narrowings = self._converter, self._converter.narrowings
        narrowing = _KEPT if step.name in self._keep else narrowings.by_node.get(step.name, _KEPT)
        node = NodeProto()
        node.CopyFrom(step.node)
        for index, name in enumerate(step.inputs):
            as_it_is = (
                narrowings.takes_any_format(step) and (name, False) not in self._forms and (name, True) in self._forms
            )
            node.input[index] = name and self._form(name, index in narrowing.inputs or as_it_is, step)
        for attribute in node.attribute:
            if attribute.name in step.bodies:
                attribute.g.CopyFrom(_Rewrite(converter, self._keep, step.bodies[attribute.name], self).graph())
        if narrowing.outputs and step.op == "Cast":
            _set(node, "to", converter.code)
        elif narrowing.outputs and step.op == "ConstantOfShape":
            value = numpy_helper.to_array(step.attributes["value"]) if node.attribute else np.zeros(1, np.float32)
            _set(node, "value", numpy_helper.from_array(converter.rounded(value, mask=step.name in converter.masks)))
        self._nodes.append(node)
        for index, name in enumerate(step.outputs):
            narrow = index in narrowing.outputs
            node.output[index] = self._forms[name, narrow] = self._fresh(name) if narrow else name

    def _form(self, name: str, narrow: bool, user: PlanStep | None) -> str:
        """The name of a value in the format that is wanted. It is made now if need be."""
        if (name, narrow) in self._forms:
            return self._forms[name, narrow]
        converter, home = self._converter, self._home_of(name)
        if home and not (narrow and name in converter.unfit):
            home._store(name, narrow)
            return self._forms[name, narrow]
        if not narrow and (name, True) not in self._forms:
            return name
        source = self._form(name, not narrow, user)
        if not narrow:
            # An output of the graph must have its old name back.
            made = self._add("Cast", [source], user, name if name in self._plan.outputs else "", to=TensorProto.FLOAT)
        elif converter.format.bits == 8:
            made = self._widened(self._add("QuantizeLinear", [source, *self._unit_scale()], user, saturate=0), user)
        else:
            made = self._add("Cast", [source], user, to=converter.code)
        self._forms[name, narrow] = made
        return made

    def _home_of(self, constant: str) -> _Rewrite | None:
        return self if constant in self._plan.constants else self._outer and self._outer._home_of(constant)

    def _store(self, name: str, narrow: bool) -> None:
        tensor = TensorProto()
        tensor.CopyFrom(self._converter.narrow_constant(self._plan, name) if narrow else self._plan.constants[name])
        tensor.name = self._fresh(name) if narrow else name
        if name in self._plan.literals:
            self._nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            self._initializers.append(tensor)
        packed = narrow and self._converter.format.bits == 8
        self._forms[name, narrow] = self._widened(tensor.name, None) if packed else tensor.name

    def _widened(self, float8: str, user: PlanStep | None) -> str:
        return self._add("DequantizeLinear", [float8, *self._unit_scale()], user)

    def _unit_scale(self) -> list[str]:
        one = numpy_helper.from_array(np.ones((), np.float32), self._fresh("scale"))
        zero = numpy_helper.from_array(self._converter.rounded(np.zeros(()), mask=False), self._fresh("zero_point"))
        self._initializers += one, zero
        return [one.name, zero.name]

    def _add(self, op: str, inputs: list[str], user: PlanStep | None, output: str = "", **attributes: int) -> str:
        """A node that converts a value. It takes its place in the source from the node that needs it."""
        name = f"{user.name if user else inputs[0]}_{op}_{next(self._numbers)}"
        node = helper.make_node(op, inputs, [output or f"{name}_output"], name, **attributes)  # type: ignore[arg-type]
        if user:
            node.metadata_props.extend(user.node.metadata_props)
        self._nodes.append(node)
        return str(node.output[0])

    def _fresh(self, name: str) -> str:
        return f"{name}_{self._converter.format.name}_{next(self._numbers)}"


def _set(node: NodeProto, name: str, value: object) -> None:
    others = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])
