"""A check inside torch.compile: an op that defers it when the compiled code runs.

Dynamo traces `check` here, so it keeps to plain Python. The op is registered when Dynamo first imports this.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tensorsan._census import has_kernel
from tensorsan._checks.check import run
from tensorsan._checks.mode import ENVIRONMENT, KEY, Setting, parse
from tensorsan._checks.verdict import Call
from tensorsan._views.containers import leaves_of


@torch.library.custom_op("tensorsan::check", mutates_args=())
def _check_tensor(tensor: torch.Tensor, path: str, bits: int, function: str, role: str) -> None:
    run(leaves_of(tensor, path, has_kernel), Call(bits, function, None, None, role), defer=True)


_check_tensor.register_fake(lambda *arguments: None)
# An op with no result and no effect would be optimised away.
_check_tensor.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _bits(setting: Setting | bytes) -> int:
    return parse(setting)


def check(x: object, path: str, mode: Setting, function: str = "compiled code", role: str = "") -> None:
    # Dynamo sees the variable read here, and compiles again when it changes.
    if bits := _bits(ENVIRONMENT.get(KEY) if mode is None else mode):
        for step, tensor in _tensors(x, path, lenient=bool(role)):
            _check_tensor(tensor, step, bits, function, role)


def _tensors(x: Any, path: str, lenient: bool) -> list[tuple[str, torch.Tensor]]:
    """`lenient` passes over what is not an array, as `checked` does."""
    if isinstance(x, torch.Tensor):
        return [(path, (x.to_local() if hasattr(x, "to_local") else x).detach())]
    if isinstance(x, np.ndarray):
        return [(path, torch.as_tensor(x))]
    if isinstance(x, float) and not lenient:
        return [(path, torch.tensor(x, dtype=torch.float64))]
    if isinstance(x, Mapping):
        children = [(f"[{key!r}]", value) for key, value in x.items()]
    elif isinstance(x, (list, tuple)):
        children = [(f"[{index}]", value) for index, value in enumerate(x)]
    elif isinstance(x, torch.nn.Module) and not lenient:
        children = [(f".{name}", value) for name, value in [*x.named_parameters(), *x.named_buffers()]]
    elif (lenient and not dataclasses.is_dataclass(x)) or x is None or isinstance(x, (int, str)):
        children = []
    elif dataclasses.is_dataclass(x):
        children = [(f".{field.name}", getattr(x, field.name)) for field in dataclasses.fields(x)]
    else:
        raise TypeError(f"cannot check {path} in compiled code: a {type(x).__name__} is not a tensor or a container")
    return [found for step, child in children for found in _tensors(child, path + step, lenient)]
