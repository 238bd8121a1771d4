"""Converts a PyTorch model to a narrower format, but for the modules to keep. `headroom` judges just this conversion.

A kept module has float32 weights, is given float32 operands, and returns what it computes from them, outside autocast.
After a cast, any other module with weights of its own is given its operands in their format.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from tensorsan._headroom.subject import Keep
from tensorsan.formats import Format

Change = Callable[[Tensor], Tensor]
Context = Callable[[], contextlib.AbstractContextManager[Any]]

_LOOKUPS = nn.Embedding, nn.EmbeddingBag
_FUSED = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


class Conversion:
    """It changes the model in place, and holds the float32 weights, so that it can apply one set after another."""

    def __init__(self, model: nn.Module, format: Format, conversion: str) -> None:
        self.dtype: torch.dtype = getattr(torch, format.name)
        self.root = type(model).__name__
        self.modules = {name or self.root: module for name, module in model.named_modules()}
        self.devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())} or {torch.device("cpu")}
        self._model, self._way = model, "operands" if format.bits == 8 else conversion
        self._wide = {name: own_floats(module) for name, module in self.modules.items()}
        self._own_forwards = {name: vars(module).get("forward") for name, module in self.modules.items()}
        self._narrow: dict[Tensor, Tensor] = {}

    def is_kept(self, name: str, keep: Keep) -> bool:
        return self.root in keep or not keep.isdisjoint(itertools.accumulate(name.split("."), "{}.{}".format))

    def matrices(self, name: str) -> dict[str, Tensor]:
        """The weights of the module's own matrix products and convolutions."""
        weights = {} if isinstance(self.modules[name], _LOOKUPS) else self._wide[name]
        return {key: each for key, each in weights.items() if isinstance(each, nn.Parameter) and each.dim() > 1}

    def apply(self, keep: Keep | None) -> None:
        """With None it is the float32 model."""
        for name, module in self.modules.items():
            narrow = keep is not None and not self.is_kept(name, keep)
            chosen = {"cast": self._wide[name], "operands": self.matrices(name)}.get(self._way, {}) if narrow else {}
            for key, tensor in self._wide[name].items():
                setattr(module, key, self._narrowed(tensor) if key in chosen else tensor)
            vars(module).pop("forward", None)
            if own := self._own_forwards[name]:
                module.forward = own
            change, contexts = self._change_of_operands(name, keep), self._contexts(name, keep)
            if change or contexts:
                wrap_forward(module, _converted_forward, change, contexts)

    def change_of_inputs(self, keep: Keep | None) -> Change | None:
        """With anything kept the inputs stay float32, since a kept module may need them so."""
        return functools.partial(_cast, self.dtype) if self._way == "cast" and keep == frozenset() else None

    def _change_of_operands(self, name: str, keep: Keep | None) -> Change | None:
        if keep is None:
            return None
        if self.is_kept(name, keep):
            return functools.partial(_cast, torch.float32)
        if self._way == "operands":
            return functools.partial(_round_to, self.dtype) if self.matrices(name) else None
        if self._way == "cast" and keep and any(isinstance(each, nn.Parameter) for each in self._wide[name].values()):
            return functools.partial(_cast, self.dtype)
        return self.change_of_inputs(keep) if name == self.root else None

    def _contexts(self, name: str, keep: Keep | None) -> tuple[Context, ...]:
        contexts: list[Context] = [_unfused] if isinstance(self.modules[name], _FUSED) else []
        if self._way == "autocast" and keep is not None and (name in keep or name == self.root):
            # The model may be moved after its conversion.
            for device_type in (*{device.type for device in self.devices}, None):
                contexts.append(functools.partial(_autocast, self._model, device_type, self.dtype, name not in keep))
        return tuple(contexts)

    def _narrowed(self, tensor: Tensor) -> Tensor:
        """Tied weights stay tied, unless only one of their modules is kept."""
        if tensor not in self._narrow:
            data = (_round_to if self._way == "operands" else _cast)(self.dtype, tensor.detach())
            is_weight = isinstance(tensor, nn.Parameter)
            self._narrow[tensor] = nn.Parameter(data, tensor.requires_grad) if is_weight else data
        return self._narrow[tensor]


def require_float32(model: nn.Module, caller: str) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"{caller} cannot convert the modules inside TorchScript; give it the model before scripting")
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight.dtype is not torch.float32:
            raise ValueError(
                f"{caller} starts from a float32 model, but {name} is {weight.dtype}; ts.locate checks a model as it is"
            )


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *leading: Any) -> None:
    """Unlike a closure, a partial is copied and pickled with its module."""
    wrapped: Any = functools.partial(wrapper, *leading, module.forward)
    # Libraries choose what to pass by the signature of `forward`.
    wrapped.__wrapped__ = module.forward
    module.forward = wrapped


def own_floats(module: nn.Module) -> dict[str, Tensor]:
    own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {key: tensor for key, tensor in own if tensor.is_floating_point()}


def each_tensor(item: Any, change: Change) -> Any:
    """A container is copied only if a tensor in it changes, since a module may fill one that it is given."""
    if isinstance(item, Tensor):
        return change(item)
    if isinstance(item, MutableMapping | list | tuple):
        old = dict(item) if isinstance(item, MutableMapping) else dict(enumerate(item))
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        old = {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
    else:
        return item
    changed = {key: each_tensor(value, change) for key, value in old.items()}
    new = {key: value for key, value in changed.items() if value is not old[key]}
    if not new:
        return item
    if isinstance(item, tuple):
        return getattr(item, "_make", type(item))((old | new).values())
    if type(item) is dict:  # Dynamo cannot trace `copy.copy`, and this is every call's keywords.
        return old | new
    put: Callable[..., None] = operator.setitem if isinstance(item, MutableMapping | list) else object.__setattr__
    item = copy.copy(item)
    for key, value in new.items():
        put(item, key, value)
    return item


def _converted_forward(
    change: Change | None, contexts: tuple[Context, ...], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if change:
        args, kwargs = each_tensor((args, kwargs), change)
    if not contexts:
        return forward(*args, **kwargs)
    with contexts[0]():
        return _converted_forward(None, contexts[1:], forward, *args, **kwargs)


def _autocast(model: nn.Module, device_type: str | None, dtype: torch.dtype, enabled: bool) -> torch.autocast:
    """None stands for the device that the model is on now."""
    if device_type is None:
        weight = next(model.parameters(), None)
        device_type = "cpu" if weight is None else weight.device.type
    return torch.autocast(device_type, dtype, enabled=enabled)


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """The fused path of nn.Transformer calls no inner module, hides its values and evades autocast."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _round_to(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return _cast(dtype, tensor).to(tensor.dtype)
