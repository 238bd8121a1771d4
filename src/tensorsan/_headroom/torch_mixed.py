"""A copy of a PyTorch model that runs a batch under one conversion after another, and knows which module is running."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tensorsan._frontends.torch.private import COMPILER
from tensorsan._headroom.subject import Keep
from tensorsan._headroom.torch_conversion import Conversion, each_tensor, own_floats, wrap_forward
from tensorsan._headroom.torch_random import same_draws
from tensorsan.formats import Format

INPUTS = "(inputs)"
"""Stands for a module while the inputs are being cast. With anything kept, they are not."""


class Mixed(Conversion):
    """The user's model is left as it is. The copy shares its float32 weights, and runs in eval mode."""

    def __init__(self, model: nn.Module, format: Format, conversion: str) -> None:
        # The older weight_norm leaves computed tensors on a module, which cannot be copied and are computed anew.
        computed = (each for module in model.modules() for each in vars(module).values() if _is_computed(each))
        shared = {id(each): each for each in (*model.parameters(), *computed)}
        super().__init__(copy.deepcopy(model, shared).eval(), format, conversion)
        self.running: list[str] = []
        """The modules that have been entered and not left. After an error, those that it came through."""
        self._keep: Keep | None = None
        self.apply(None)

    @property
    def innermost(self) -> str:
        return self.running[-1] if self.running else INPUTS

    def constants(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each weight and buffer as it is now, with its module and its own name."""
        for name, module in self.modules.items():
            for key, tensor in own_floats(module).items():
                yield name, key if name == self.root else f"{name}.{key}", tensor

    def apply(self, keep: Keep | None) -> None:
        super().apply(keep)
        self._keep = keep
        for name, module in self.modules.items():
            wrap_forward(module, self._tracked_forward, name)

    def __call__(self, batch: Any) -> Any:
        self.running.clear()
        # The model may write to what it is given.
        batch = each_tensor(batch, torch.clone)
        # The model would cast them too, and would then be blamed as a whole for an input that does not fit.
        if change := self.change_of_inputs(self._keep):
            batch = each_tensor(batch, change)
        # Compiled code would hide its values.
        eager = torch.compiler.set_stance("force_eager") if COMPILER in sys.modules else contextlib.nullcontext()
        with eager, torch.no_grad(), same_draws(self.devices):
            return self._model(**batch) if isinstance(batch, Mapping) else self._model(*batch)

    def _tracked_forward(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.running.append(name)
        result = forward(*args, **kwargs)
        self.running.pop()
        return result


def _is_computed(item: object) -> bool:
    return isinstance(item, Tensor) and not item.is_leaf
