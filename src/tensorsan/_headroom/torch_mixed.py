"""A copy of a PyTorch model that runs in a narrower format, but for the modules to keep.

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
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from tensorsan._frontends.torch.private import COMPILER
from tensorsan._headroom.subject import Keep
from tensorsan._headroom.torch_random import same_draws
from tensorsan.formats import Format

INPUTS = "(inputs)"
"""Stands for a module while the inputs are being cast. With anything kept, they are not."""

_LOOKUPS = nn.Embedding, nn.EmbeddingBag


class Mixed:
    """The user's model is left as it is. The copy shares its float32 weights, and runs in eval mode."""

    def __init__(self, model: nn.Module, format: Format, conversion: str) -> None:
        self.dtype: torch.dtype = getattr(torch, format.name)
        self._way = "operands" if format.bits == 8 else conversion
        # The older weight_norm leaves computed tensors on a module, which cannot be copied and are computed anew.
        computed = (each for module in model.modules() for each in vars(module).values() if _is_computed(each))
        self._model = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *computed)}).eval()
        self.root = type(model).__name__
        self.modules = {name or self.root: module for name, module in self._model.named_modules()}
        self.running: list[str] = []
        """The modules that have been entered and not left. After an error, those that it came through."""
        self._keep: Keep | None = None
        self._wide = {name: _own_floats(module) for name, module in self.modules.items()}
        self._narrow: dict[Tensor, Tensor] = {}
        self._devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())} or {torch.device("cpu")}
        for name, module in self.modules.items():
            module.forward = functools.partial(self._forward, name, module.forward)

    @property
    def innermost(self) -> str:
        return self.running[-1] if self.running else INPUTS

    def is_kept(self, name: str, keep: Keep) -> bool:
        return self.root in keep or not keep.isdisjoint(itertools.accumulate(name.split("."), "{}.{}".format))

    def constants(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each weight and buffer as it is now, with its module and its own name."""
        for name, module in self.modules.items():
            for key, tensor in _own_floats(module).items():
                yield name, key if name == self.root else f"{name}.{key}", tensor

    def matrices(self, name: str) -> dict[str, Tensor]:
        """The weights of the module's own matrix products and convolutions."""
        weights = {} if isinstance(self.modules[name], _LOOKUPS) else self._wide[name]
        return {key: each for key, each in weights.items() if isinstance(each, nn.Parameter) and each.dim() > 1}

    def convert(self, keep: Keep | None) -> None:
        """With None it is the float32 model."""
        self._keep = keep
        for name, module in self.modules.items():
            narrow = keep is not None and not self.is_kept(name, keep)
            chosen = {"cast": self._wide[name], "operands": self.matrices(name)}.get(self._way, {}) if narrow else {}
            for key, tensor in self._wide[name].items():
                setattr(module, key, self._narrowed(tensor) if key in chosen else tensor)

    def __call__(self, batch: Any) -> Any:
        self.running.clear()
        # The model may write to what it is given.
        batch = _each_tensor(batch, torch.clone)
        if self._way == "cast" and self._keep == frozenset():
            batch = _each_tensor(batch, functools.partial(_cast, self.dtype))
        with torch.no_grad(), _op_by_op(), same_draws(self._devices), self._autocast(enabled=self._keep is not None):
            return self._model(**batch) if isinstance(batch, Mapping) else self._model(*batch)

    def _forward(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.running.append(name)
        if change := self._change_of_operands(name):
            args, kwargs = _each_tensor((args, kwargs), change)
        with self._autocast(enabled=False) if name in (self._keep or ()) else contextlib.nullcontext():
            result = forward(*args, **kwargs)
        self.running.pop()
        return result

    def _change_of_operands(self, name: str) -> Callable[[Tensor], Tensor] | None:
        if self._keep is None:
            return None
        if self.is_kept(name, self._keep):
            return functools.partial(_cast, torch.float32)
        if self._way == "operands":
            return self._through_float8 if self.matrices(name) else None
        has_weights = any(isinstance(tensor, nn.Parameter) for tensor in self._wide[name].values())
        return functools.partial(_cast, self.dtype) if self._way == "cast" and self._keep and has_weights else None

    @contextlib.contextmanager
    def _autocast(self, *, enabled: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device in self._devices if self._way == "autocast" else ():
                stack.enter_context(torch.autocast(device.type, self.dtype, enabled=enabled))
            yield

    def _narrowed(self, tensor: Tensor) -> Tensor:
        if tensor not in self._narrow:
            data = self._through_float8(tensor.detach()) if self._way == "operands" else tensor.detach().to(self.dtype)
            self._narrow[tensor] = nn.Parameter(data, requires_grad=False) if isinstance(tensor, nn.Parameter) else data
        return self._narrow[tensor]

    def _through_float8(self, tensor: Tensor) -> Tensor:
        return _cast(self.dtype, tensor).to(tensor.dtype)


@contextlib.contextmanager
def _op_by_op() -> Iterator[None]:
    """Compiled code and the fused path of nn.Transformer would hide their values, and the latter evades autocast."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if COMPILER in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _is_computed(item: object) -> bool:
    return isinstance(item, Tensor) and not item.is_leaf


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _own_floats(module: nn.Module) -> dict[str, Tensor]:
    own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {key: tensor for key, tensor in own if tensor.is_floating_point()}


def _each_tensor(item: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A container is copied only if a tensor in it changes, since a module may fill one that it is given."""
    if isinstance(item, Tensor):
        return change(item)
    if isinstance(item, MutableMapping | list | tuple):
        old = dict(item) if isinstance(item, MutableMapping) else dict(enumerate(item))
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        old = {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
    else:
        return item
    new = {key: each for key, value in old.items() if (each := _each_tensor(value, change)) is not value}
    if not new:
        return item
    if isinstance(item, tuple):
        return getattr(item, "_make", type(item))((old | new).values())
    put: Callable[..., None] = operator.setitem if isinstance(item, MutableMapping | list) else object.__setattr__
    item = copy.copy(item)
    for key, value in new.items():
        put(item, key, value)
    return item
