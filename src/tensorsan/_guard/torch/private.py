"""The private API of PyTorch that only the guard uses. tests/guard/test_private.py fails when PyTorch moves one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from tensorsan._frontends.torch.private import uncompiled

_F = TypeVar("_F", bound=Callable[..., Any])
_TAKE_FOUND_INF = torch.optim.Adam, torch.optim.AdamW
SAFETENSORS_FLATTEN = "_flatten", "_flatten_as_ptr"
"""What `safetensors.torch` first hands the tensors of a save to, in its older and its newer versions."""

copy_all: Callable[[Sequence[Tensor], Sequence[Tensor]], object] = torch._foreach_copy_  # type: ignore[assignment]


def never_traced(function: _F) -> _F:
    """`torch.compiler.disable`, but it imports the compiler only when the function is first called."""
    return cast(_F, torch._compile._disable_dynamo(function))


@uncompiled
def prepend_forward_hook(module: Module, hook: Callable[..., None]) -> RemovableHandle:
    """`register_forward_pre_hook(hook, prepend=True, with_kwargs=True)`, but under the same key at every step.

    Before PyTorch 2.11, Dynamo guards on that key, and would compile the step anew each time.
    """
    hooks, with_kwargs = module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
    handle = RemovableHandle(hooks, extra_dict=with_kwargs)
    handle.id = next(key for key in itertools.count(-1, -1) if key not in hooks)
    with_kwargs[handle.id], hooks[handle.id] = True, hook
    hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle


def buffer_table(module: Module) -> dict[str, Any]:
    return module._buffers


def unsaved_buffers(module: Module) -> set[str]:
    return module._non_persistent_buffers_set


def version(tensor: Tensor) -> int:
    """How often it was written. Tensors from inference mode do not count."""
    return 0 if tensor.is_inference() else int(tensor._version)


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's shard, without the op that `to_local` dispatches."""
    return getattr(tensor, "_local_tensor", tensor)


def scale_of(scaler: Any) -> Tensor | None:
    return cast("Tensor | None", scaler._scale)


def has_unscaled(scaler: Any) -> bool:
    return any(state["stage"].name != "READY" for state in scaler._per_optimizer_states.values())


def forget_step(scaler: Any) -> None:
    """Undo the bookkeeping of `unscale_` and `step`, and leave the scale as it is."""
    scaler._per_optimizer_states.clear()


def takes_found_inf(optimizer: Optimizer) -> bool:
    """Whether a flag on the GPU can call its update off, and no hook but the guard's would act on that update."""
    return (
        type(optimizer) in _TAKE_FOUND_INF
        and all(group["fused"] for group in optimizer.param_groups)
        and len(optimizer._optimizer_step_post_hooks) == 1
        and not hasattr(optimizer, "found_inf")
    )


def step_without_hooks(optimizer: Optimizer) -> None:
    type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]
