"""What a quantized node computes, in floats: it dequantizes its operands, runs a float op and quantizes the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import helper

from tensorsan._frontends.host_results.recorder import HostRecorder
from tensorsan._frontends.host_results.values import HostOp, WideResults, WideRun
from tensorsan._frontends.onnx.plan import PlanStep
from tensorsan._frontends.onnx.tensors import GraphTensor, Rerunner
from tensorsan._trace.results import Array, Kind
from tensorsan._trace.unrounding import Grid

_FLOAT64 = np.dtype(np.float64)
_PRODUCTS = "MatMul", "Gemm", "Conv"


class _Layout(NamedTuple):
    """All are positions among the node's inputs."""

    op: str
    """The float op."""
    operands: tuple[int, ...]
    """Each is followed by its scale and its zero point."""
    result: int | None = None
    """That of the result's scale, which its zero point follows."""
    bias: int | None = None


_UNARY = "Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool", "AveragePool"
_LAYOUTS = {
    "QuantizeLinear": _Layout("Identity", (), 1),
    "DequantizeLinear": _Layout("Identity", (0,)),
    "QLinearConv": _Layout("Conv", (0, 3), 6, 8),
    "QGemm": _Layout("Gemm", (0, 3), 7, 6),
    "QLinearConcat": _Layout("Concat", tuple(range(2, 3000, 3)), 0),
    **{f"QLinear{op}": _Layout(op, (0, 3), 6) for op in ("MatMul", "Add", "Mul")},
    **{f"QLinear{op}": _Layout(op, (0,), 3) for op in _UNARY},
    "MatMulInteger": _Layout("MatMul", (0, 1)),
    "ConvInteger": _Layout("Conv", (0, 1)),
}
_OWN_ATTRIBUTES = frozenset({"opset", "channels_last"})


def unrounded_run(
    host: HostRecorder, step: PlanStep, outputs: Sequence[GraphTensor], rerun: Rerunner
) -> WideRun | None:
    if (unrounding := host.writer.unrounding) is None:
        return None

    def run(shadows: Sequence[Array]) -> WideResults | None:
        node, dtype = _Node(step, shadows), outputs[0].array.dtype
        found = node.unquantized(rerun)
        if found and (grid := node.grid(found.arrays[0], dtype)):
            return found._replace(arrays=[unrounding.codes_of(found.arrays[0], grid, are_integers="int" in dtype.name)])
        return found

    def run_dynamic(shadows: Sequence[Array]) -> WideResults:
        scale, zero = (each.array.astype(np.float64) for each in outputs[1:])
        return WideResults([shadows[0] / scale + zero, scale, outputs[2].array])

    return run_dynamic if step.op == "DynamicQuantizeLinear" else run if _is_known(step) else None


def open_quantized(host: HostRecorder, step: PlanStep, op: HostOp, rerun: Rerunner) -> tuple[int, ...] | None:
    """Record the floats inside a node that takes codes and gives codes. Returns the parents of its result."""
    if not (host.shadows and _is_known(step) and step.node.op_type.startswith(("QLinear", "QGemm"))):
        return None
    nodes = _Node(step, [each.real for each in op.operands]), _Node(step, [host.shadows.of(x)[0] for x in op.operands])
    real, wide = (node.unquantized(rerun) for node in nodes)
    if real is None or wide is None:
        return None
    given = [at for at, name in enumerate(step.inputs) if name]
    known = {at: each.known.result for at, each in zip(given, op.operands, strict=True)}

    def add(name: str, parents: Sequence[int], narrow: Array, shadow: Array, coarse: float) -> int:
        found = host.add(f"{op.name} ({name})", Kind.COMPUTE, op.at, parents, narrow.astype(np.float32), [shadow])
        if coarse:
            host.writer.tape.coarse[found] = coarse
        return found

    coarse = 0.0 if host.writer.unrounding else op.step
    operands = [
        add("dequantized", [known[at] for at in sources if at in known], narrow, shadow, coarse)
        for (narrow, sources), (shadow, _) in zip(nodes[0].operands, nodes[1].operands, strict=True)
    ]
    return (add("unquantized", operands, real.arrays[0], wide.arrays[0], wide.epsilon),)


def kernel_error(step: PlanStep, op: HostOp, rerun: Rerunner) -> float:
    """How far an integer product is from what its real operands give, beyond a step in each element."""
    if not (_is_known(step) and _LAYOUTS[step.node.op_type].op in _PRODUCTS and op.results[0].dtype.kind in "iu"):
        return 0.0
    node, real = _Node(step, [each.real for each in op.operands]), op.results[0]
    if (found := node.unquantized(rerun)) is None:
        return 0.0
    exact = found.arrays[0]
    if grid := node.grid(exact, real.dtype):
        exact = (exact / grid.scale + grid.zero).clip(grid.lowest, grid.highest)
    # The formula may have run in float32.
    off = np.maximum(abs(exact - real) - 1 - 100 * found.epsilon * abs(exact).max(initial=0), 0)
    return float(np.linalg.norm(off) / max(float(np.linalg.norm(exact - exact.mean())), 1.0)) if off.any() else 0.0


def _is_known(step: PlanStep) -> bool:
    return step.node.op_type in _LAYOUTS and not step.attributes.get("channels_last")


class _Node:
    """`given` has an array for each input that is not left out. Codes may have fractions."""

    def __init__(self, step: PlanStep, given: Sequence[Array]) -> None:
        self._step, self._layout, arrays = step, _LAYOUTS[step.node.op_type], iter(given)
        self._inputs = {at: next(arrays).astype(np.float64) for at, name in enumerate(step.inputs) if name}
        self.operands = [self._dequantized(at) for at in self._layout.operands if at in self._inputs]
        """With the positions of the inputs that each is made of."""
        if (at := self._layout.bias) is not None and at in self._inputs:
            scale = self._inputs[1] * self._inputs[4] * step.attributes.get("alpha", 1.0)
            self.operands.append((self._inputs[at] * scale, (at, 1, 4)))

    def unquantized(self, rerun: Rerunner) -> WideResults | None:
        arrays = [array for array, _ in self.operands] or [self._inputs[0]]
        if self._layout.op == "Identity":
            return WideResults(arrays)
        node = helper.make_node(self._layout.op, [f"operand {at}" for at in range(len(arrays))], ["result"])
        node.attribute.extend(each for each in self._step.node.attribute if each.name not in _OWN_ATTRIBUTES)
        return rerun.of_node(node, arrays, _FLOAT64)

    def grid(self, values: Array, dtype: np.dtype[Any]) -> Grid | None:
        """That to which it quantizes these values, if it does."""
        if (at := self._layout.result) is None or at not in self._inputs:
            return None
        scale, zero = (self._spread(each, values, self._axis(at)) for each in (at, at + 1))
        return Grid(scale, zero, *_range_of(dtype))

    def _dequantized(self, at: int) -> tuple[Array, tuple[int, ...]]:
        codes, axis = self._inputs[at], self._axis(at)
        if self._step.node.op_type.endswith("Integer"):
            return codes - self._spread(at + 2, codes, axis), (at, at + 2)
        return (codes - self._spread(at + 2, codes, axis)) * self._spread(at + 1, codes, axis), (at, at + 1, at + 2)

    def _axis(self, at: int) -> int:
        """Along which an operand's scales run, if it has several."""
        attributes, op = self._step.attributes, self._layout.op
        if op == "Identity":
            return int(attributes.get("axis", 1))
        return 0 if op == "Conv" or attributes.get("transB") else -1 if at else -2

    def _spread(self, at: int, like: Array, axis: int) -> Array:
        """A scale or a zero point, in a shape that broadcasts."""
        found = self._inputs.get(at, np.zeros(()))
        if found.size == 1:
            return found.reshape(())
        if size := self._step.attributes.get("block_size"):
            return np.asarray(found.take(np.arange(like.shape[axis]) // size, axis))
        return found.reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim)) if found.ndim == 1 else found


def _range_of(dtype: np.dtype[Any]) -> tuple[float, float]:
    limits = ml_dtypes.iinfo(dtype) if "int" in dtype.name else ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(limits.min), float(limits.max)
