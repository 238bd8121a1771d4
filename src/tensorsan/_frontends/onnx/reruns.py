"""Runs a node again on other operands, or in a wider format. The model's own run sees nothing of it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, defs, helper

from tensorsan._frontends.host_results.arrays import at_least, distance, epsilon_of
from tensorsan._frontends.host_results.values import WideResults
from tensorsan._frontends.onnx import ops
from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.model import OnnxModel
from tensorsan._frontends.onnx.plan import PlanStep
from tensorsan._frontends.onnx.schemas import constraints_of, constraints_that_allow
from tensorsan._frontends.onnx.tensors import GraphTensor, Item, Rerunner, tensors_in, unwrap, wrap
from tensorsan._trace.values import NARROW

# ONNX's reference loops over elements in Python for pooling and the like.
_MOST_FOR_REFERENCE = 1 << 14
# Further from ONNX Runtime's result than this, the reference may have understood the op otherwise.
_MOST_FROM_REFERENCE = 1e-4
_FLOAT32 = np.dtype(np.float32)
# The squares of numbers below the first cannot overflow float32. Beside those above the second, no epsilon counts.
_LARGEST_IN_NORM, _LEAST_IN_NORM = 2.0**40, 2.0**22

Substitutes = Mapping[GraphTensor, Any]


class NumpyRerunner(Rerunner):
    """Reruns the slicing and stacking that a loop does."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[GraphTensor]) -> None:
        self._function, self._inputs = function, inputs

    def run(self, substitutes: Substitutes) -> list[Any]:
        return [self._function(*_operands(self._inputs, substitutes, lambda tensor: tensor.array.dtype))]

    def wider(self, substitutes: Substitutes) -> list[Any]:
        return [self._function(*_operands(self._inputs, substitutes, lambda tensor: np.float64))]

    def in_format(self, substitutes: Substitutes, wide: np.dtype[Any]) -> WideResults:
        return WideResults([np.asarray(self._function(*(substitutes[tensor] for tensor in self._inputs)))])


class NodeRerunner(Rerunner):
    def __init__(self, model: OnnxModel, step: PlanStep, inputs: Sequence[Item]) -> None:
        self._model, self._step, self._inputs = model, step, inputs

    def run(self, substitutes: Substitutes) -> list[Any] | None:
        return self._on_runtime(self._step, _operands(self._inputs, substitutes, lambda tensor: tensor.array.dtype))

    def wider(self, substitutes: Substitutes) -> list[Any] | None:
        step = self._step
        if step.op in ops.QUANTIZERS:
            return None
        if ops.normalised_inputs(step.op, step.attributes) and (rescaled := self._rescaled(substitutes)):
            return rescaled
        if step.op == "Cast":
            step = PlanStep(
                helper.make_node("Cast", step.inputs, step.outputs, to=TensorProto.DOUBLE), self._model.weights
            )
        doubles = self._in_float64(substitutes)
        # The reference comes last, since its results may differ from ONNX Runtime's by more than rounding.
        return self._on_runtime(step, doubles) or self._from_narrow(substitutes) or self._on_reference(doubles)

    def in_format(self, substitutes: Substitutes, wide: np.dtype[Any]) -> WideResults | None:
        if self._step.op == "Cast":
            (tensor,) = tensors_in(self._inputs)
            to = helper.tensor_dtype_to_np_dtype(self._step.attributes["to"])
            if epsilon_of(to) and tensor.array.dtype.kind != "O":
                return WideResults([substitutes[tensor].astype(at_least(to, wide))])
        if results := self._on_runtime(self._step, operands := self._shadows_in(substitutes, wide)):
            return WideResults(results, _coarsest(results, wide))
        # A narrower format still carries the shadow's operands on, which taking the real result would not.
        results = self._on_runtime(self._step, self._shadows_in(substitutes, _FLOAT32)) if wide != _FLOAT32 else None
        results = results or self._on_runtime(self._step, self._shadows_in(substitutes, None))
        if not results:
            return None
        exact = self._on_reference(operands) if wide != _FLOAT32 else None
        if exact and len(exact) == len(results) and all(map(_is_finer, exact, results)):
            return WideResults(exact)
        return WideResults(results, _coarsest(results, wide))

    def of_node(self, node: NodeProto, arrays: Sequence[Any], wide: np.dtype[Any]) -> WideResults | None:
        operands = [GraphTensor(np.asarray(each, np.float32)) for each in arrays]
        other = NodeRerunner(self._model, PlanStep(node, self._model.weights), operands)
        return other.in_format(dict(zip(operands, map(np.asarray, arrays), strict=True)), wide)

    def _shadows_in(self, substitutes: Substitutes, dtype: np.dtype[Any] | None) -> list[Any]:
        """With their floats in this format where the op allows it, and otherwise in that of the real operand."""

        def operand(tensor: GraphTensor, fixed: bool) -> Any:
            if not tensor.format:
                return substitutes[tensor]
            own = tensor.array.dtype
            return substitutes[tensor].astype(own if fixed or dtype is None else at_least(own, dtype), copy=False)

        fixed = self._never_in("float" if dtype == _FLOAT32 else "double")
        return [
            [operand(each, False) for each in item] if isinstance(item, list) else item and operand(item, at in fixed)
            for at, item in enumerate(self._inputs)
        ]

    def _never_in(self, type_name: str) -> set[int]:
        """The operands that cannot have this type when the others do, as the scales of Resize cannot."""
        node = self._step.node
        if self._step.op != node.op_type or not defs.has(node.op_type, version := self._model.kernels.opsets[""]):
            return set()
        schema = defs.get_schema(node.op_type, version)
        allowed = constraints_that_allow(schema, type_name)
        return {at for at, each in enumerate(constraints_of(node, schema)[0]) if allowed and each not in allowed}

    def _on_runtime(self, step: PlanStep, operands: Sequence[Any]) -> list[Any] | None:
        if ops.is_random(step.op, len(step.inputs)):
            return None
        try:
            return _flat(self._model.kernels.run(step, operands))
        except ModelError:  # it has no kernel for this format, or refuses these values
            return None

    def _in_float64(self, substitutes: Substitutes) -> list[Any]:
        operands = _operands(self._inputs, substitutes, lambda tensor: np.float64)
        for index in self._never_in("double"):
            if isinstance(item := self._inputs[index], GraphTensor):
                operands[index] = item.array
        return operands

    def _from_narrow(self, substitutes: Substitutes) -> list[Any] | None:
        """In float32, where that has more range than the node's own format and holds the operands."""
        if not any(tensor.format and tensor.format.name in NARROW for tensor in tensors_in(self._inputs)):
            return None
        if any(_largest(array) > np.finfo(np.float32).max for array in substitutes.values()):
            return None
        return self._on_runtime(self._step, _operands(self._inputs, substitutes, _at_least_float32))

    def _on_reference(self, operands: Sequence[Any]) -> list[Any] | None:
        step = self._step
        large = any(np.size(tensor.array) > _MOST_FOR_REFERENCE for tensor in tensors_in(self._inputs))
        if ops.is_random(step.op, len(step.inputs)) or (large and not ops.rule_of(step.op).elementwise):
            return None
        from onnx.reference import ReferenceEvaluator  # it takes half a second to load

        node = NodeProto(op_type=step.node.op_type, input=step.inputs, attribute=step.node.attribute)
        node.domain = "" if step.op == node.op_type else step.node.domain
        node.output.extend(step.outputs)
        feed = {name: operand for name, operand in zip(step.inputs, operands, strict=False) if name}
        inputs, outputs = (
            [helper.make_empty_tensor_value_info(name) for name in names if name] for names in (feed, step.outputs)
        )
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                graph = helper.make_graph([node], "node", inputs, outputs)
                results = _flat(ReferenceEvaluator(graph, opsets=self._model.kernels.opsets).run(None, feed))
        except Exception:  # it lacks the op, or refuses these operands
            return None
        # Some of its ops compute in float32 whatever they are given.
        return [result if result.dtype == np.float64 else None for result in results]

    def _rescaled(self, substitutes: Substitutes) -> list[Any] | None:
        """A fused norm of huge numbers, run on them divided by a power of two.

        Many norms sum in float32 whatever they are given. Dividing changes a result only if that sum overflowed.
        """
        operands = _operands(self._inputs, substitutes, lambda tensor: np.float64)
        positions = ops.normalised_inputs(self._step.op, self._step.attributes)
        given = [at for at, item in enumerate(self._inputs) if isinstance(item, GraphTensor) and item.format]
        huge = {at: operands[at] for at in positions if at in given}
        largest = max(map(_largest, huge.values()), default=0.0)
        if largest <= _LARGEST_IN_NORM:
            return None
        scale = 2.0 ** np.floor(np.log2(_LARGEST_IN_NORM / largest))
        own = _operands(self._inputs, substitutes, _at_least_float32)

        def result(change: Callable[[Any], Any]) -> Any:
            with np.errstate(over="ignore"):
                changed = {at: change(array).astype(own[at].dtype) for at, array in huge.items()}
            results = self._on_runtime(self._step, [changed.get(at, operand) for at, operand in enumerate(own)])
            return results and results[0]

        plain, scaled = result(lambda array: array), result(lambda array: array * scale)
        # A NaN in place of each huge number shows their rows. In other rows, dividing would let the epsilon count.
        rows = result(lambda array: np.where(np.abs(array) * scale > _LEAST_IN_NORM, np.nan, array * scale))
        if plain is None or scaled is None or rows is None:
            return None
        others = sum(map(bool, self._step.outputs)) - 1
        return [np.where(np.isnan(rows), scaled, plain).astype(np.float64), *[None] * others]


def _operands(items: Sequence[Item], substitutes: Substitutes, dtype_of: Callable[[GraphTensor], Any]) -> list[Any]:
    # A closure that called itself would be a reference cycle, and keep spent tensors alive.
    def operand(item: GraphTensor | None) -> Any:
        if item is None or item.format is None:
            return unwrap(item)
        return np.asarray(substitutes.get(item, item.array)).astype(dtype_of(item), copy=False)

    with np.errstate(over="ignore", invalid="ignore"):
        return [list(map(operand, item)) if isinstance(item, list) else operand(item) for item in items]


def _coarsest(results: Sequence[Any], wide: np.dtype[Any]) -> float:
    """The epsilon of the first result, if it is narrower than the shadow. Later ones may be statistics in float32."""
    first = results[0]
    return (
        epsilon_of(first.dtype) if isinstance(first, np.ndarray) and at_least(first.dtype, wide) != first.dtype else 0.0
    )


def _is_finer(exact: Any, result: Any) -> bool:
    """Whether the reference computed what ONNX Runtime did, and truly in float64."""
    if exact is None or exact.shape != result.shape or (exact == exact.astype(np.float32)).all():
        return False
    return distance(result, exact) < _MOST_FROM_REFERENCE


def _at_least_float32(tensor: GraphTensor) -> Any:
    return np.float32 if tensor.array.itemsize < 4 else tensor.array.dtype


def _largest(array: Any) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def _flat(results: Any) -> list[Any]:
    return [tensor.array for tensor in tensors_in(map(wrap, results))]
