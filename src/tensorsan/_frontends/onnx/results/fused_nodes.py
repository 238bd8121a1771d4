"""The values inside fused nodes, so that a program which spells a node out finds its counterparts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorsan._frontends.host_results.arrays import at_least, epsilon_of
from tensorsan._frontends.host_results.recorder import HostRecorder
from tensorsan._frontends.host_results.values import HostOp
from tensorsan._frontends.onnx.plan import PlanStep
from tensorsan._trace.results import Array, Kind

_MOST_ELEMENTS = 1 << 24
_RESULT = "result"
_FLOAT32 = np.dtype(np.float32)


class Inner(NamedTuple):
    name: str
    parents: tuple[str, ...]
    """Names of the node's inputs, or of earlier inner values. Those that were not given are passed over."""
    value: Array | None = None
    """None for the node's own result."""
    arguments: tuple[object, ...] = ()


Given = Mapping[str, Any]
"""A node's inputs and attributes."""


def open_node(host: HostRecorder, step: PlanStep, op: HostOp) -> tuple[int, ...] | None:
    """Record the values inside a node. Returns the parents of its result, or None if it is not opened."""
    inputs, formula = _FORMULAS.get(step.op, ("", None))
    names = [name for name, given in zip(inputs.split(), step.inputs, strict=False) if given]
    if formula is None or host.shadows is None or len(names) != len(op.operands):
        return None
    operands, dtype = dict(zip(names, op.operands, strict=True)), op.results[0].dtype
    known = {name: each.known.result for name, each in operands.items()}
    real = {name: each.real.astype(at_least(each.real.dtype, _FLOAT32), copy=False) for name, each in operands.items()}
    wide = {name: host.shadows.of(each)[0] for name, each in operands.items()}
    for narrow, inner in zip(formula(step.attributes | real), formula(step.attributes | wide), strict=True):
        sources = tuple(known[name] for name in inner.parents if name in known)
        if inner.value is None:
            return sources
        known[inner.name] = host.writer.add(
            f"{op.name} ({inner.name})",
            Kind.COMPUTE,
            op.at,
            sources,
            narrow.value,
            inner.value,
            dtype=dtype.name,
            epsilon=epsilon_of(dtype),
            arguments=inner.arguments,
        )
    return None


def _layer_norm(given: Given) -> Iterator[Inner]:
    yield Inner("mean", ("input",), mean := given["input"].mean(_normalized_axes(given), keepdims=True))
    yield Inner("centred", ("input", "mean"), centred := given["input"] - mean)
    yield from _scaled_by_root("centred", centred, given)


def _rms_norm(given: Given) -> Iterator[Inner]:
    return _scaled_by_root("input", given["input"], given)


def _normalized_axes(given: Given) -> tuple[int, ...]:
    rank = given["input"].ndim
    return tuple(range(given.get("axis", -1) % rank, rank))


def _scaled_by_root(name: str, values: Array, given: Given) -> Iterator[Inner]:
    epsilon = float(str(np.float32(given.get("epsilon", 1e-5))))
    yield Inner("variance", (name,), variance := np.square(values).mean(_normalized_axes(given), keepdims=True))
    yield Inner("deviation", ("variance",), deviation := np.sqrt(variance + epsilon), (epsilon,))
    yield Inner("reciprocal", ("deviation",), 1 / deviation)
    yield Inner("normalized", (name, "reciprocal"), values / deviation)
    yield Inner(_RESULT, ("normalized", "weight", "bias"))


def _gemm(given: Given) -> Iterator[Inner]:
    if "bias" in given:
        left, right = (given[name].T if given.get(f"trans{name}") else given[name] for name in "AB")
        yield Inner("product", ("A", "B"), left @ right)
        yield Inner(_RESULT, ("product", "bias"))


def _attention(given: Given) -> Iterator[Inner]:
    query, key = _heads(given["query"], given.get("q_num_heads")), _heads(given["key"], given.get("kv_num_heads"))
    mask, lengths = given.get("mask"), (query.shape[-2], key.shape[-2])
    is_plain = not given.get("softcap") and (mask is None or mask.shape[-1] == lengths[1])
    if not is_plain or math.prod(query.shape[:-1]) * lengths[1] > _MOST_ELEMENTS:
        return
    scale, causal = given.get("scale", 1 / math.sqrt(query.shape[-1])), bool(given.get("is_causal"))
    key = np.repeat(key, query.shape[1] // key.shape[1], axis=1)
    yield Inner("scaled queries", ("query",), query * scale, (scale,))
    yield Inner("products", ("query", "key"), products := query @ key.swapaxes(-1, -2))
    yield Inner("scores", ("products",), scores := products * scale, (scale,))
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == np.bool_ else scores + mask
    if causal:
        scores = np.where(np.tri(*lengths, dtype=bool), scores, -np.inf)
    yield Inner("masked", ("scores", "mask"), scores, (causal,))
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    yield Inner("weights", ("masked",), np.nan_to_num(powers / powers.sum(-1, keepdims=True)))
    yield Inner(_RESULT, ("weights", "value"))


def _heads(array: Array, count: Any) -> Array:
    return array if array.ndim == 4 else array.reshape(*array.shape[:2], count, -1).swapaxes(1, 2)


_FORMULAS: dict[str, tuple[str, Callable[[Given], Iterator[Inner]] | None]] = {
    "LayerNormalization": ("input weight bias", _layer_norm),
    "RMSNormalization": ("input weight", _rms_norm),
    "SimplifiedLayerNormalization": ("input weight", _rms_norm),
    "Gemm": ("A B bias", _gemm),
    "Attention": ("query key value mask", _attention),
}
