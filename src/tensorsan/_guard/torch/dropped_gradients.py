"""Leaves zeros in place of the gradients of a skipped update, since a loop may read them or keep them."""

from __future__ import annotations

import torch
from torch import Tensor

from tensorsan._guard.torch import private
from tensorsan._guard.torch.watched import Watched


class DroppedGradients:
    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._noted: list[tuple[Tensor, Tensor | None]] = []
        """The weights that had a gradient, each with that gradient if the same tensor must be used again."""

    def note(self, *, keep_all: bool = False) -> None:
        """A replay needs the memory, so only sparse ones and views are kept, unless a CUDA graph writes to them."""
        if not (self._noted or self._watched.is_partitioned):
            self._noted = [
                (weight, gradient if keep_all or _is_special(gradient) else None)
                for weight in self._watched.weights
                if (gradient := weight.grad) is not None
            ]

    def forget(self) -> None:
        self._noted = []

    def leave_zeros(self) -> None:
        noted, self._noted = self._noted, []
        for weight, kept in noted:
            if weight.grad is None and kept is None:
                weight.grad = torch.zeros_like(weight, dtype=getattr(weight, "grad_dtype", None))
            elif weight.grad is None and kept is not None:
                weight.grad = kept.detach().zero_()


def _is_special(gradient: Tensor) -> bool:
    return gradient.layout is not torch.strided or private.is_view(gradient)
