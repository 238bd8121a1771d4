"""Maps ONNX's ops onto the op table, and groups those that need special care."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tensorsan._trace.ops import CAST_TO_INTEGER, Role, Rule, rule_for

_T = TypeVar("_T")

RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)
PRODUCTS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"})
SHAPE_ONLY = frozenset({"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"})
"""These ops do not read their operand's values."""
CASTS = frozenset({"Cast", "CastLike"})
QUANTIZERS = frozenset({"QuantizeLinear", "com.microsoft.QuantizeLinear"})
FROM_INTEGERS = frozenset({"DequantizeLinear", "com.microsoft.DequantizeLinear", "com.microsoft.GatherBlockQuantized"})
"""Their integer operands are data, and no counts."""
TAKE_MISSING_VALUES = frozenset(
    f"ai.onnx.ml.{op}"
    for op in ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor", "LabelEncoder", "OneHotEncoder")
)
"""To them a NaN in the data is a missing value, or a category."""
HOLD_WEIGHTS = frozenset(
    f"ai.onnx.ml.{op}" for op in ("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor")
)
"""Their weights are attributes."""

_PLAIN_NORMS = """LayerNormalization RMSNormalization GroupNormalization InstanceNormalization LpNormalization
    MeanVarianceNormalization SimplifiedLayerNormalization ai.onnx.ml.Normalizer com.microsoft.GatedRMSNorm
    com.microsoft.BranchwiseRMSNorm"""
_NORMS: dict[str, tuple[int, ...]] = dict.fromkeys(_PLAIN_NORMS.split(), (0,)) | {
    "com.microsoft.SkipLayerNormalization": (0, 1, 4),
    "com.microsoft.SkipSimplifiedLayerNormalization": (0, 1, 3),
    "com.microsoft.EmbedLayerNormalization": (2, 3, 4),
}

# An op that is not listed computes, and may produce anything.
_RULES = {
    "clone": "Reshape Flatten Squeeze Unsqueeze Transpose DepthToSpace SpaceToDepth ReverseSequence",
    "cat": "Concat ConcatFromSequence",
    "_to_copy": "Cast CastLike",
    "index": """Gather GatherElements GatherND Slice Split SplitToSequence Compress Expand Tile Trilu Pad OneHot Unique
        CenterCropPad MaxUnpool TensorScatter ai.onnx.ml.ArrayFeatureExtractor ai.onnx.ml.Imputer""",
    "scatter": "Scatter ScatterElements ScatterND",
    "where": "Where",
    "full": "ConstantOfShape",
    "amax": "ReduceMax ReduceMin MaxPool GlobalMaxPool MaxRoiPool",
    "clamp": "Clip",
    "maximum": "Max",
    "minimum": "Min",
    "relu": "Relu ThresholdedRelu",
    "topk": "TopK",
    "argmax": "ArgMax",
    "argmin": "ArgMin",
    "multinomial": "Multinomial",
    "quantize_per_tensor": "QuantizeLinear DynamicQuantizeLinear com.microsoft.QuantizeLinear",
    "isnan": "IsNaN",
    "isinf": "IsInf",
    "eq": "Equal",
    "gt": "Greater GreaterOrEqual Less LessOrEqual",
    "logical_not": "Not",
    "add": "Add Sum",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "pow": "Pow",
    "fmod": "Mod",
    "native_dropout": "Dropout",
    "leaky_relu": "LeakyRelu PRelu Shrink",
    "elu": "Elu Selu Celu",
    "sigmoid": "Sigmoid HardSigmoid Softsign",
    "silu": "Swish HardSwish",
    "gelu": "Gelu com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.BiasGelu com.microsoft.QuickGelu",
    "sign": "Sign Hardmax",
    "sum": "ReduceSum ReduceL1 ReduceSumSquare",
    "cumsum": "CumSum",
    "prod": "ReduceProd CumProd",
    "mean": "ReduceMean AveragePool GlobalAveragePool",
    "linalg_vector_norm": "ReduceL2 LpPool GlobalLpPool",
    "logsumexp": "ReduceLogSumExp",
    "log": "Log ReduceLogSum",
    "_linalg_det": "Det",
    "_softmax": """Softmax LogSoftmax Attention com.microsoft.Attention com.microsoft.MultiHeadAttention
        com.microsoft.GroupQueryAttention""",
    "nll_loss_forward": "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
    "native_layer_norm": " ".join(_NORMS),
    "grid_sampler_2d": "GridSample",
}
_SAME_NAME = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Mish Neg Reciprocal Round Sin Sinh
    Softplus Sqrt Tan Tanh"""
RULE_NAMES = {op: name for name, ops in _RULES.items() for op in ops.split()}
RULE_NAMES |= {op: op.lower() for op in _SAME_NAME.split()}

# Where an op differs from the one whose rule it follows.
_TRAITS: dict[str, dict[str, Any]] = {"ReduceLogSum": {"elementwise": False}, "ai.onnx.ml.Imputer": {"scrubs": True}}

_TO_FLOATS = dataclasses.replace(rule_for("_to_copy"), role=Role.MOVE)


def is_random(op: str, inputs: int) -> bool:
    """Dropout's third input turns training on."""
    return op in RANDOM or (op == "Dropout" and inputs > 2)


def normalised_inputs(op: str, attributes: Mapping[str, Any]) -> tuple[int, ...]:
    """For a fused norm: the positions of the inputs whose sum it normalises."""
    return (0,) if op == "BatchNormalization" and attributes.get("training_mode") else _NORMS.get(op, ())


def operands_read(op: str, inputs: Sequence[_T]) -> Sequence[_T]:
    """The inputs whose values go into the result."""
    return () if op in SHAPE_ONLY else inputs[:1] if op in CASTS or op == "QuantizeLinear" else inputs


@functools.cache
def rule_of(op: str, *, gives: str = "floats") -> Rule:
    """`gives` is "floats", "integers" or "booleans": a cast or a quantizer means something else for each."""
    name = RULE_NAMES.get(op, op)
    if op in CASTS:
        return {"floats": _TO_FLOATS, "integers": CAST_TO_INTEGER}.get(gives) or rule_for("gt")
    if op == "QuantizeLinear" and gives == "floats":
        return _TO_FLOATS
    # Whether a node drops a NaN is found by experiment, in the blame's onnx_dropped.py.
    return dataclasses.replace(rule_for(name), drops_nan=None, **_TRAITS.get(op, {}))
