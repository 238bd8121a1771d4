"""Finds the index, label or probability that a kernel's assertion would refuse."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Limit(NamedTuple):
    what: str
    values: Tensor
    low: int
    high: int
    why: str
    exempt: int | None = None


def _rows(args: Sequence[Any]) -> Iterator[Limit]:
    rows = args[0].size(0)
    yield Limit("index", args[1], 0, rows - 1, f"the embedding has {rows:,} rows")


def _along(tensor: Tensor, dim: int, index: Tensor, *, wraps: bool) -> Limit:
    size = tensor.size(dim) if tensor.dim() else 1
    return Limit("index", index, -size * wraps, size - 1, f"dimension {dim} has size {size:,}")


def _one_dimension(args: Sequence[Any]) -> Iterator[Limit]:
    yield _along(*args[:3], wraps=False)


def _one_dimension_wrapping(args: Sequence[Any]) -> Iterator[Limit]:
    yield _along(*args[:3], wraps=True)


def _each_dimension(args: Sequence[Any]) -> Iterator[Limit]:
    dim = 0
    for index in args[1]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield _along(args[0], dim, index, wraps=True)
        dim += index.dim() if is_mask else 1


def _flat(args: Sequence[Any]) -> Iterator[Limit]:
    size = args[0].numel()
    yield Limit("index", args[1], -size, size - 1, f"the tensor has {size:,} values")


def _labels(args: Sequence[Any], ignored: int | None = None) -> Iterator[Limit]:
    classes = args[0].size(min(args[0].dim() - 1, 1))
    yield Limit("label", args[1], 0, classes - 1, f"there are {classes:,} classes", ignored)


def _probabilities(args: Sequence[Any]) -> Iterator[Limit]:
    yield Limit("input", args[0], 0, 1, "it must be a probability")
    yield Limit("target", args[1], 0, 1, "it must be a probability")


_LIMITS: dict[str, Callable[[Sequence[Any]], Iterator[Limit]]] = {
    f"aten.{name}": limits
    for names, limits in (
        ("embedding embedding_renorm _embedding_bag _embedding_bag_forward_only", _rows),
        ("gather index_select index_add index_copy index_reduce scatter scatter_add scatter_reduce", _one_dimension),
        ("index_fill", _one_dimension_wrapping),
        ("index _unsafe_index index_put _index_put_impl", _each_dimension),
        ("take put", _flat),
        ("nll_loss_forward nll_loss2d_forward", lambda args: _labels(args, args[4])),
        ("multi_margin_loss", _labels),
        ("binary_cross_entropy", _probabilities),
    )
    for name in names.split()
}


def out_of_range(op: str, args: Sequence[Any]) -> str | None:
    """Such as "The index 12 at [0, 3] is outside 0 to 9: the embedding has 10 rows."."""
    limits = _LIMITS.get(op.removesuffix("_"))
    for what, values, low, high, why, exempt in limits(args) if limits else ():
        # A bound need not fit a narrow integer.
        values = values if values.is_floating_point() else values.long()
        bad = ~((values >= low) & (values <= high))
        if exempt is not None:
            bad &= values != exempt
        if count := int(bad.sum()):
            first = bad.flatten().byte().argmax()
            place = f" at {[int(each) for each in torch.unravel_index(first.cpu(), bad.shape)]}" if bad.dim() else ""
            others = f" So {'is' if count == 2 else 'are'} {count - 1:,} more." if count > 1 else ""
            return f"The {what} {values.flatten()[first].item()}{place} is outside {low} to {high}: {why}.{others}"
    return None
