"""What each of ONNX's ops is to a comparison."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsan import formats
from tensorsan._frontends.host_results.choices import Ranking
from tensorsan._frontends.onnx import ops
from tensorsan._frontends.onnx.plan import PlanStep
from tensorsan._frontends.onnx.tensors import GraphTensor
from tensorsan._trace.ops import Role
from tensorsan._trace.results import Kind

_VIEWS = frozenset("Reshape Flatten Squeeze Unsqueeze Transpose Slice Split SplitToSequence Expand".split())  # noqa: SIM905
_CHOICES = frozenset({"ArgMax", "ArgMin", "TopK", "NonMaxSuppression"})
_SELECT_BY_VALUE = frozenset({"amax", "clamp", "maximum", "minimum", "relu"})
"""The op table has them as moves, but a program computes with them."""
DISCRETE = frozenset({"Round", "Floor", "Ceil", "Sign", "Hardmax"})
QUANTIZERS = ops.QUANTIZERS | {"DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul"}
"""They round floats to integers."""
_IN_BLOCKS = frozenset({"com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized", "com.microsoft.MatMulBnb4"})
_OF_BYTES = ("QLinear", "QGemm", "QAttention", "MatMulInteger", "ConvInteger", "DynamicQuantize")
_BYTE_STEP = 1 / 127


def kind_of(op: str, inputs: Sequence[GraphTensor]) -> Kind:
    if op in ops.RANDOM or (op == "Dropout" and len(inputs) > 2 and inputs[2].array.all()):
        return Kind.RANDOM
    if op in _VIEWS:
        return Kind.VIEW
    if op in _CHOICES:
        return Kind.CHOICE
    moves = ops.rule_of(op).role in (Role.COPY, Role.MOVE) and ops.RULE_NAMES.get(op) not in _SELECT_BY_VALUE
    return Kind.MOVE if moves else Kind.COMPUTE


def takes_settings(op: str) -> bool:
    """Whether its inputs after the first are shapes, bounds or axes."""
    return op in _VIEWS or op.startswith("Reduce")


def ranking_of(step: PlanStep, outputs: Sequence[GraphTensor]) -> Ranking | None:
    if step.op in ("ArgMax", "ArgMin"):
        return Ranking(step.attributes.get("axis", 0), descending=step.op == "ArgMax")
    if step.op == "TopK":
        axis = step.attributes.get("axis", -1)
        return Ranking(axis, outputs[0].array.shape[axis], bool(step.attributes.get("largest", 1)))
    return None


def quantization_step(step: PlanStep, inputs: Sequence[GraphTensor], outputs: Sequence[GraphTensor]) -> float:
    """Relative to the largest value; 0 if the node has nothing to do with quantization."""
    if step.op in _IN_BLOCKS:
        return _step_of_bits(step.attributes.get("bits", 4))
    if step.op in ops.QUANTIZERS:
        return _step_of(outputs[0].array)
    if step.op in ops.FROM_INTEGERS:
        return _step_of(inputs[0].array)
    return _BYTE_STEP if step.node.op_type.startswith(_OF_BYTES) else 0.0


def _step_of(stored: np.ndarray) -> float:
    format = formats.get(stored.dtype.name, "numpy")
    # A bias in 32 bits uses few of them.
    return format.eps if format.is_float else _step_of_bits(format.bits if format.bits < 32 else 8)


def _step_of_bits(bits: int) -> float:
    return 1 / max((1 << bits - 1) - 1, 1)
