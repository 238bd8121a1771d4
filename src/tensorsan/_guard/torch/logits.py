"""Finds the outputs that a model's own loss takes whole, so that the loss and its gradient speak for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_MOST_NODES = 12
_COPIES = "ToCopyBackward", "ViewBackward", "UnsafeViewBackward"


def logits_among(outputs: Sequence[Tensor]) -> set[int]:
    """Their ids. A NaN or +Inf that goes into `log_softmax` makes a NaN gradient, even in a row that is ignored."""
    nodes: list[Any] = [each.grad_fn for each in outputs if each.grad_fn and not each.dim()]
    scored = []
    for node in nodes:
        if node.name().startswith("LogSoftmaxBackward"):
            scored.append(_source(*node.next_functions[0]))
        elif len(nodes) < _MOST_NODES:
            nodes += (each for each, _ in node.next_functions if each is not None)
    return {id(each) for each in outputs if scored and each.grad_fn and _source(each.grad_fn, each.output_nr) in scored}


def _source(node: Any, position: int) -> tuple[Any, int]:
    """Before any casts and reshapes."""
    while node.name().startswith(_COPIES):
        node, position = node.next_functions[0]
    return node, position
