"""Runs an op on shadows. Ops whose kernels take only some formats or devices are computed from their formulas."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.plans import Plan

_MOST_SCORES = 1 << 26
"""Attention is computed in pieces with at most this many scores."""
_argument_names: dict[int, list[str]] = {}


def call(plan: Plan, args: Any, kwargs: Any) -> Any:
    return plan.caller(plan.call, args, kwargs) if plan.caller else plan.call(*args, **kwargs)


def named(plan: Plan, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments that were given, by name."""
    if (names := _argument_names.get(id(plan))) is None:
        names = _argument_names[id(plan)] = [argument.name for argument in private.schema_of(plan.func).arguments]
    given: dict[str, Any] = dict(zip(names, args, strict=False)) | kwargs
    return given


def is_attention(plan: Plan) -> bool:
    return plan.name.startswith("aten._scaled_dot_product_")


def call_on_shadows(plan: Plan, args: Any, kwargs: Any) -> Any:
    if is_attention(plan) and "for_cpu" not in plan.name:
        given = named(plan, args, kwargs)
        return _attention_backward(given) if plan.name.endswith("backward") else (_attention(given),)
    if plan.name == "aten._grouped_mm":
        return _grouped_mm(*map(named(plan, args, kwargs).get, ("self", "mat2", "offs", "bias")))
    if plan.name.startswith("bitsandbytes."):
        raise NotImplementedError("its kernels would read the bytes of a wider format as float32")
    if plan.name in ("aten._softmax", "aten._log_softmax"):
        # The last argument asks for a float32 result of a float16 operand.
        args = *args[:2], False
    try:
        return call(plan, args, kwargs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        if plan.writes or (decomposition := private.decomposition_of(plan.func)) is None:
            raise
    return decomposition(*args, **kwargs)


def attention_without_dropout(plan: Plan, given: dict[str, Any]) -> Any:
    """Run the real kernel. Its backward pass needs the results of a forward pass that dropped nothing either."""
    if plan.name.endswith("_backward"):
        forward = getattr(torch.ops.aten, plan.name.removeprefix("aten.").removesuffix("_backward")).default
        known = given | {"compute_log_sumexp": True}
        names = (argument.name for argument in private.schema_of(forward).arguments)
        out, logsumexp, *_ = forward(**{name: known[name] for name in names if name in known})
        given = given | {"out": out, "logsumexp": logsumexp}
    return plan.func(**given)


def scale_of(given: dict[str, Any]) -> float:
    return float(given["query"].shape[-1] ** -0.5 if given.get("scale") is None else given["scale"])


def for_each_head(keys: Tensor, query: Tensor) -> Tensor:
    """Grouped heads share their keys and values."""
    return keys if keys.shape[-3] == query.shape[-3] else keys.repeat_interleave(query.shape[-3] // keys.shape[-3], -3)


def masked(scores: Tensor, given: dict[str, Any], mask: Tensor | None) -> Tensor:
    if given.get("is_causal"):
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    return scores if mask is None else scores + mask


def mask_of(given: dict[str, Any]) -> Tensor | None:
    return given.get("attn_mask", given.get("attn_bias"))


def softmax(scores: Tensor) -> Tensor:
    """The fused kernels give zeros for a row that is masked whole."""
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def _pieces(given: dict[str, Any]) -> Iterator[tuple[tuple[int, slice], Tensor, Tensor, Tensor, Tensor]]:
    """Some heads of one sample: their index, queries, keys, values and attention weights."""
    query, mask = given["query"], mask_of(given)
    exact = torch.promote_types(query.dtype, torch.float32)
    shape = (*query.shape[:-1], given["key"].shape[-2])
    heads = max(1, _MOST_SCORES // max(1, shape[-1] * shape[-2]))
    for sample in range(shape[0]):
        keys, values = (for_each_head(given[name][sample], query[sample]) for name in ("key", "value"))
        for start in range(0, shape[1], heads):
            some = slice(start, start + heads)
            q, k, v = (each[some].to(exact) for each in (query[sample], keys, values))
            bias = None if mask is None else mask.expand(shape)[sample, some]
            yield (sample, some), q, k, v, softmax(masked(q @ k.mT * scale_of(given), given, bias))


def _attention(given: dict[str, Any]) -> Tensor:
    result: Tensor = given["query"].new_empty((*given["query"].shape[:-1], given["value"].shape[-1]))
    for index, _, _, v, weights in _pieces(given):
        result[index] = weights @ v
    return result


def _attention_backward(given: dict[str, Any]) -> tuple[Tensor, ...]:
    query, key, value = given["query"], given["key"], given["value"]
    gradient = given.get("grad_out", given.get("grad_out_"))
    assert gradient is not None
    found = [query.new_empty((*query.shape[:2], *each.shape[2:])) for each in (query, key, value)]
    for index, q, k, v, weights in _pieces(given):
        outer = gradient[index].to(q.dtype)
        by_weight = outer @ v.mT
        by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True)) * scale_of(given)
        found[0][index], found[1][index], found[2][index] = by_score @ k, by_score.mT @ q, weights.mT @ outer
    return found[0], *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in found[1:])


def _grouped_mm(first: Any, second: Any, ends: Any, bias: Any) -> Any:
    """The products of a mixture of experts. An operand with two axes is cut into groups at `ends`."""
    if bias is not None:
        raise NotImplementedError("no kernel takes a bias")
    if ends is None:
        return first @ second
    groups = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    if first.dim() == second.dim():
        return torch.stack([first[:, group] @ second[group] for group in groups])
    result = first.new_zeros(first.shape[-2], second.shape[-1])
    for at, group in enumerate(groups):
        if first.dim() == 2:
            result[group] = first[group] @ second[at]
        else:
            result[:, group] = first[at] @ second[:, group]
    return result
