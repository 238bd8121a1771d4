"""Measures how much of a gradient float16 will flush, at the casts of the backward pass that are nearest the loss."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorsan import formats
from tensorsan._frontends.torch import health_private, private
from tensorsan._frontends.torch.health_optimizers import plain_part

_MOST_NODES, _MOST_CASTS = 64, 4
_MOST_ELEMENTS = 1 << 18
_PASS_ON = "ToCopyBackward0", "AddBackward0", "SubBackward0"
"""The nodes that hand a gradient on as they got it, but for its format."""
_ROUNDS_TO_ZERO = formats.get("float16").smallest_subnormal / 2


class Casts:
    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def take(self) -> list[Tensor]:
        """For each cast of the last watched pass: the sum of the magnitudes, and of those that are flushed."""
        sums, self._sums = self._sums, []
        return sums

    @contextlib.contextmanager
    def watching(self, roots: Sequence[object]) -> Iterator[None]:
        self._sums = []
        handles = []
        # A graph that cannot be walked, such as one that was freed, is for the pass itself to complain of.
        with contextlib.suppress(RuntimeError):
            if not health_private.is_compiling_backward():
                handles = [node.register_prehook(self._measure) for node in _casts_before(roots)]
        del roots
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    @private.uncompiled
    def _measure(self, gradients: Sequence[Tensor | None]) -> None:
        # An error here would end the program's backward pass.
        with contextlib.suppress(RuntimeError), private.unobserved(), torch.no_grad():
            gradient = plain_part(gradients[0])
            if (
                gradient is None
                or not gradient.numel()
                or (gradient.is_cuda and torch.cuda.is_current_stream_capturing())
            ):
                return
            magnitudes = _some_rows(gradient).abs().float()
            sums = torch.stack([magnitudes.sum(), (magnitudes * (magnitudes <= _ROUNDS_TO_ZERO)).sum()])
            self._sums.append(sums * (gradient.numel() / magnitudes.numel()))


def _casts_before(roots: Sequence[object]) -> list[Any]:
    with private.no_torch_function():
        wide = [root.grad_fn for root in roots if isinstance(root, Tensor) and root.dtype is not torch.float16]
    queue = collections.deque(filter(None, wide))
    seen = set(queue)
    casts: list[Any] = []
    while queue and len(seen) < _MOST_NODES and len(casts) < _MOST_CASTS:
        node, narrows = queue.popleft(), False
        for following, slot in node.next_functions:
            if following is not None and health_private.gradient_dtype(following, slot) is torch.float16:
                narrows = True
            elif following is not None and following not in seen:
                seen.add(following)
                queue.append(following)
        if narrows and node.name() in _PASS_ON:
            casts.append(node)
    return casts


def _some_rows(gradient: Tensor) -> Tensor:
    """Whole rows, since a few elements may hold most of a row's sum, as the target does in a softmax."""
    for axis, length in enumerate(gradient.shape):
        if (excess := -(-gradient.numel() // _MOST_ELEMENTS)) > 1:
            step = min(excess, length)
            gradient = gradient[(*[slice(None)] * axis, slice(step // 2, None, step))]
    return gradient
