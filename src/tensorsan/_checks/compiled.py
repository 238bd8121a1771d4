"""A check inside torch.compile: an op that defers it when the compiled code runs.

Dynamo traces `check` here, so it keeps to plain Python. The op is registered when Dynamo first imports this.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorsan._census import has_kernel
from tensorsan._checks.check import run
from tensorsan._checks.mode import ENVIRONMENT, KEY, Setting, parse
from tensorsan._checks.verdict import Call
from tensorsan._views import View
from tensorsan._views.containers import is_inert, leaves_of, steps_into, steps_into_module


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
    if isinstance(x, torch.nn.Module) and role:
        return []
    children = steps_into_module(x) if isinstance(x, torch.nn.Module) else steps_into(x)
    if children is not None:
        return [found for step, child in children for found in _arrays(child, path + step, role, nested=True)]
    if nested and is_inert(x):
        return []
    is_array = isinstance(x, View) or hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__")
    return [(path, x)] if is_array or not role else []
