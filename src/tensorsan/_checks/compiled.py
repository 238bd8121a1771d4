"""A check inside torch.compile: an op that defers it when the compiled code runs.

Dynamo traces `check` here, so it keeps to plain Python. The op is registered when Dynamo first imports this.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping, ValuesView
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tensorsan._census import has_kernel
from tensorsan._checks.check import run
from tensorsan._checks.mode import ENVIRONMENT, KEY, Setting, parse
from tensorsan._checks.verdict import Call
from tensorsan._views import Piece, Whole
from tensorsan._views.containers import is_inert, leaves_of


def _defer(x: object, path: str, bits: int, function: str, role: str) -> None:
    run(leaves_of(x, path, has_kernel), Call(bits, function, None, None, role), defer=True)


# What is not a tensor cannot enter a graph, so its check breaks it.
_check_outside = torch.compiler.disable(_defer, reason="only tensors fit in a graph")  # type: ignore[no-untyped-call]


@torch.library.custom_op("tensorsan::check", mutates_args=())
def _check_tensor(tensor: torch.Tensor, path: str, bits: int, function: str, role: str) -> None:
    _defer(tensor, path, bits, function, role)


def _check_batch(info: object, axes: object, tensor: torch.Tensor, *rest: Any) -> tuple[None, None]:
    """Under vmap the whole batch is checked, as it is without compiling."""
    _check_tensor(tensor, *rest)
    return None, None


_check_tensor.register_vmap(_check_batch)
_check_tensor.register_fake(lambda *arguments: None)
# An op with no result and no effect would be optimised away.
_check_tensor.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _bits(setting: Setting | bytes) -> int:
    return parse(setting)


def check(x: object, path: str, mode: Setting, function: str = "compiled code", role: str = "") -> None:
    # Dynamo sees the variable read here, and compiles again when it changes.
    if bits := _bits(ENVIRONMENT.get(KEY) if mode is None else mode):
        for step, array in _arrays(x, path, role, nested=bool(role)):
            if isinstance(array, torch.Tensor):
                _check_tensor(array, step, bits, function, role)
            else:
                _check_outside(array, step, bits, function, role)


def _arrays(x: Any, path: str, role: str, nested: bool) -> list[tuple[str, Any]]:
    """Follows the rules of `Walk`, and with a role those of `Arguments` or `Results`, which Dynamo cannot trace."""
    if isinstance(x, torch.Tensor):
        return [(path, (x.to_local() if hasattr(x, "to_local") else x).detach())]
    if isinstance(x, np.ndarray) and not isinstance(x, np.ma.MaskedArray):
        return [(path, torch.as_tensor(x))]
    if isinstance(x, (float, complex)) and role != "input":
        return [(path, torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else torch.complex128))]
    if isinstance(x, (int, float, complex)):
        return []
    children = _children(x, with_modules=not role)
    if children is not None:
        return [found for step, child in children for found in _arrays(child, path + step, role, nested=True)]
    if nested and is_inert(x):
        return []
    is_array = isinstance(x, (Piece, Whole)) or hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__")
    return [(path, x)] if is_array or not role else []


def _children(x: Any, with_modules: bool) -> list[tuple[str, Any]] | None:
    if isinstance(x, Mapping):
        return [(f"[{key!r}]", value) for key, value in x.items()]
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return [(f".{name}", value) for name, value in zip(x._fields, x, strict=True)]
    if isinstance(x, (list, tuple, deque, set, frozenset, ValuesView)):
        return [(f"[{index}]", value) for index, value in enumerate(x)]
    if isinstance(x, torch.nn.Module):
        tensors = [*x.named_parameters(), *x.named_buffers()] if with_modules else []
        return [(f".{name}", value) for name, value in tensors]
    # `is_dataclass` asks the class, which Dynamo 2.11 cannot do for None or a dtype.
    if hasattr(x, "__dataclass_fields__") and not isinstance(x, (type, Whole)):
        return [(f".{field.name}", getattr(x, field.name, None)) for field in dataclasses.fields(x)]
    if isinstance(x, SimpleNamespace):
        return [(f".{name}", value) for name, value in x.__dict__.items()]
    return None
