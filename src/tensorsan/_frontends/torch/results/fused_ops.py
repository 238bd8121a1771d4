"""The values inside fused ops, so that a program which spells an op out finds its counterparts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorsan._frontends.torch.plans import Plan
from tensorsan._frontends.torch.results import wide_ops

_MOST_ELEMENTS = 1 << 24
RESULT = "result"


class Inner(NamedTuple):
    name: str
    parents: tuple[str, ...]
    """Names of the op's arguments, or of earlier inner values. Those that were not given are passed over."""
    value: Tensor | None = None
    """None for the op's own result."""
    arguments: tuple[object, ...] = ()


Formula = Callable[[dict[str, Any]], Iterator[Inner]]


def formula_of(plan: Plan) -> Formula | None:
    if wide_ops.is_attention(plan) and not plan.name.endswith("backward"):
        return _attention
    return _FORMULAS.get(plan.name)


def _attention(given: dict[str, Any]) -> Iterator[Inner]:
    query, scale, mask = given["query"], wide_ops.scale_of(given), wide_ops.mask_of(given)
    if given.get("dropout_p") or math.prod(query.shape[:-1]) * given["key"].shape[-2] > _MOST_ELEMENTS:
        return
    keys, values = "key", "value"
    if given["key"].shape[-3] != query.shape[-3]:
        keys, values = "shared keys", "shared values"
        yield Inner(keys, ("key",), wide_ops.for_each_head(given["key"], query))
        yield Inner(values, ("value",), wide_ops.for_each_head(given["value"], query))
    yield Inner("scaled queries", ("query",), query * scale, (scale,))
    yield Inner("products", ("query", keys), products := query @ wide_ops.for_each_head(given["key"], query).mT)
    yield Inner("scores", ("products",), scores := products * scale, (scale,))
    causal = (bool(given.get("is_causal")),)
    yield Inner("masked", ("scores", "attn_mask", "attn_bias"), scores := wide_ops.masked(scores, given, mask), causal)
    yield Inner("weights", ("masked",), wide_ops.softmax(scores))
    yield Inner(RESULT, ("weights", values))


def _layer_norm(given: dict[str, Any]) -> Iterator[Inner]:
    axes = tuple(range(-len(given["normalized_shape"]), 0))
    yield Inner("mean", ("input",), mean := given["input"].mean(axes, keepdim=True))
    yield Inner("centred", ("input", "mean"), centred := given["input"] - mean)
    yield from _scaled_by_root("centred", centred, axes, given["eps"])


def _group_norm(given: dict[str, Any]) -> Iterator[Inner]:
    groups = given["input"].reshape(given["N"], given["group"], -1)
    yield Inner("mean", ("input",), mean := groups.mean(-1, keepdim=True))
    yield Inner("centred", ("input", "mean"), centred := groups - mean)
    yield from _scaled_by_root("centred", centred, (-1,), given["eps"])


def _batch_norm(given: dict[str, Any]) -> Iterator[Inner]:
    values, epsilon = given["input"], given["eps"]
    axes, shape = (0, *range(2, values.dim())), (-1, *[1] * (values.dim() - 2))
    if given.get("training"):
        yield Inner("mean", ("input",), mean := values.mean(axes, keepdim=True))
        yield Inner("centred", ("input", "mean"), centred := values - mean)
        yield from _scaled_by_root("centred", centred, axes, epsilon)
        return
    yield Inner("centred", ("input", "running_mean"), centred := values - given["running_mean"].view(shape))
    yield Inner("deviation", ("running_var",), deviation := (given["running_var"] + epsilon).sqrt(), (epsilon,))
    yield Inner("reciprocal", ("deviation",), 1 / deviation)
    if given.get("weight") is not None:
        yield Inner("gain", ("weight", "reciprocal"), given["weight"] / deviation)
    yield Inner("normalized", ("centred", "reciprocal"), centred / deviation.view(shape))
    yield Inner(RESULT, ("normalized", "weight", "bias"))


def _silu(given: dict[str, Any]) -> Iterator[Inner]:
    yield Inner("sigmoid", ("self",), given["self"].sigmoid())
    yield Inner(RESULT, ("self", "sigmoid"))


def _rms_norm(given: dict[str, Any]) -> Iterator[Inner]:
    epsilon = torch.finfo(torch.float32).eps if given.get("eps") is None else given["eps"]
    yield from _scaled_by_root("input", given["input"], tuple(range(-len(given["normalized_shape"]), 0)), epsilon)


def _scaled_by_root(name: str, values: Tensor, axes: tuple[int, ...], epsilon: float) -> Iterator[Inner]:
    yield Inner("variance", (name,), variance := values.square().mean(axes, keepdim=True))
    yield Inner("variance and epsilon", ("variance",), variance + epsilon, (epsilon,))
    yield Inner("deviation", ("variance and epsilon",), deviation := (variance + epsilon).sqrt())
    yield Inner("reciprocal", ("deviation",), 1 / deviation)
    yield Inner("normalized", (name, "reciprocal"), values / deviation)
    yield Inner(RESULT, ("normalized", "weight", "bias"))


def _linear(given: dict[str, Any]) -> Iterator[Inner]:
    yield Inner("product", ("mat1", "mat2"), given["mat1"] @ given["mat2"])
    yield Inner(RESULT, ("product", "self"))


_FORMULAS: dict[str, Formula] = {
    "aten.native_layer_norm": _layer_norm,
    "aten._fused_rms_norm": _rms_norm,
    "aten.native_group_norm": _group_norm,
    "aten.native_batch_norm": _batch_norm,
    "aten.cudnn_batch_norm": lambda given: _batch_norm(given | {"eps": given["epsilon"]}),
    "aten.silu": _silu,
    "aten.addmm": _linear,
}
