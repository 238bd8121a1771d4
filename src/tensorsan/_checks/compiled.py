"""A check inside torch.compile: an op that defers it when the compiled code runs.

Dynamo traces `check` here, so it keeps to plain Python. The op is registered when Dynamo first imports this.
"""

from __future__ import annotations

import array
import ctypes
import functools
import mmap
import sys
from typing import Any

import numpy as np
import torch

from tensorsan._census import has_kernel
from tensorsan._checks.counting import run
from tensorsan._checks.mode import ENVIRONMENT, KEY, Setting, parse
from tensorsan._checks.verdict import Call
from tensorsan._views import View, pytrees
from tensorsan._views.adapters import PROTOCOLS
from tensorsan._views.containers import WALKS, is_inert, leaves_of, steps_into_module
from tensorsan._views.torch_effects import keep_in_any_order, keep_in_order
from tensorsan._views.torch_private import in_compiled_control_flow, traced_local_may_be

# Before Python 3.12 a class does not show that it has a buffer.
_BUFFERS = memoryview, bytearray, array.array, ctypes.Array, mmap.mmap


def _defer(x: object, path: str, bits: int, function: str, role: str) -> None:
    run(leaves_of(x, path, has_kernel, WALKS[role]), Call(bits, function, None, None, role), defer=True)


# What is not a tensor cannot enter a graph, so its check breaks it.
_check_outside = torch.compiler.disable(_defer, reason="only plain tensors fit in a graph")  # type: ignore[no-untyped-call]


def _define(name: str) -> Any:
    @torch.library.custom_op(f"tensorsan::{name}", mutates_args=())
    def op(tensor: torch.Tensor, path: str, bits: int, function: str, role: str) -> None:
        _defer(tensor, path, bits, function, role)

    def check_batch(info: object, axes: object, tensor: torch.Tensor, *rest: Any) -> tuple[None, None]:
        """Under vmap the whole batch is checked, as it is without compiling."""
        op(tensor, *rest)
        return None, None

    op.register_vmap(check_batch)
    op.register_fake(lambda *arguments: None)
    return op


# An op with no result and no effect would be optimised away.
_check_in_order = _define("check")
keep_in_order(_check_in_order)
_check_in_control_flow = _define("check_in_control_flow")
keep_in_any_order(_check_in_control_flow)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _in_control_flow() -> bool:
    return in_compiled_control_flow()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_hold_arrays(kind: type) -> bool:
    is_pytree = (tree_util := sys.modules.get("jax.tree_util")) and tree_util.is_tree_node(kind)
    return bool(is_pytree) or issubclass(kind, (View, *_BUFFERS))


def _may_be_jaxs_partial(x: object) -> Any:
    """That is a pytree, but Dynamo shows it to the traced code as a plain partial. It does guard on the real type."""
    # Looked up by name, which needs a function of its own: in the caller `x` is a cell.
    return _may_hold_jaxs_partial("x")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_hold_jaxs_partial(variable: str) -> bool:
    tree_util = sys.modules.get("jax.tree_util")
    return tree_util is not None and traced_local_may_be(variable, tree_util.Partial)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_own_ops(kind: type[torch.Tensor]) -> bool:
    """Such a subclass does not know ours. A collective's result passes every op on, once it has waited."""
    # bitsandbytes may type its packed codes as bfloat16, and only the check outside the graph knows that.
    if kind.__module__.startswith("bitsandbytes."):
        return True
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not hasattr(kind, "trigger_wait")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _bits(setting: Setting | bytes) -> int:
    return parse(setting)


def check(x: object, path: str, mode: Setting, function: str = "compiled code", role: str = "") -> None:
    # Dynamo sees the variable read here, and compiles again when it changes.
    if bits := _bits(ENVIRONMENT.get(KEY) if mode is None else mode):
        check_inside = _check_in_control_flow if _in_control_flow() else _check_in_order
        for step, found in _arrays(x, path, role, nested=bool(role)):
            if isinstance(found, torch.Tensor) and found.layout == torch.strided and not _has_own_ops(type(found)):
                check_inside(found.detach(), step, bits, function, role)
            else:
                _check_outside(found, step, bits, function, role)


def _arrays(x: Any, path: str, role: str, nested: bool) -> list[tuple[str, Any]]:
    """Follows the rules of `Walk`, and with a role those of `Arguments` or `Results`, which Dynamo cannot trace."""
    if isinstance(x, torch.Tensor):
        # Dynamo finds a DTensor's methods only on its class.
        if hasattr(type(x), "to_local"):
            return _arrays(x.to_local(), path, role, nested)  # type: ignore[attr-defined]
        # With lengths, its values have gaps that may hold anything.
        if x.layout == torch.jagged and x.lengths() is None:  # type: ignore[attr-defined]
            return [(f"{path}.values()", x.values())]
        return [(path, x)]
    if isinstance(x, np.ndarray) and not isinstance(x, np.ma.MaskedArray):
        return [(path, torch.as_tensor(x))]
    if isinstance(x, (float, complex)) and role != "input":
        return [(path, torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else torch.complex128))]
    if isinstance(x, (int, float, complex)):
        return []
    if isinstance(x, torch.nn.Module) and role:
        return []
    if isinstance(x, functools.partial):
        return [(path, x)] if not role or _may_be_jaxs_partial(x) else []
    children = steps_into_module(x) if isinstance(x, torch.nn.Module) else pytrees.children(x, in_dynamo=True)
    if children is not None:
        return [found for step, child in children for found in _arrays(child, path + step, role, nested=True)]
    if nested and is_inert(x):
        return []
    return [(path, x)] if not role or _may_hold_arrays(type(x)) or any(hasattr(x, name) for name in PROTOCOLS) else []
