"""The private API of PyTorch that only the guard uses. tests/guard/test_private.py fails when PyTorch moves one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tensorsan._frontends.torch.private import MODULE_ENTRY, uncompiled
from tensorsan._patching import replace

if TYPE_CHECKING:
    from tensorsan._patching import Undo

_F = TypeVar("_F", bound=Callable[..., Any])
_TAKE_FOUND_INF = torch.optim.Adam, torch.optim.AdamW
_COMPILED_CALL = "_compiled_call_impl"
_OLD_VMAP: Any = torch._C._parse_dispatch_key("VmapMode")
"""`torch.autograd.functional` vectorizes with it."""
_TRACING_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
CLIP_WITH_NORM = "_clip_grads_with_norm_"
"""What `clip_grad_norm_` hands the norm to."""
CLIP_GROUPING = "_group_tensors_by_device_and_dtype"
"""What `clip_grad_value_` first hands the gradients to, however the program has imported it."""
SAFETENSORS_FLATTEN = "_flatten", "_flatten_as_ptr"
"""What `safetensors.torch` first hands the tensors of a save to, in its older and its newer versions."""
GRAPH_COMPILER = "torch._dynamo.output_graph", "OutputGraph", "call_user_compiler"
"""What hands each graph that Dynamo has traced to the backend."""

copy_all: Callable[[Sequence[Tensor], Sequence[Tensor]], object] = torch._foreach_copy_  # type: ignore[assignment]


def never_traced(function: _F) -> _F:
    """`torch.compiler.disable`, but it imports the compiler only when the function is first called."""
    return cast(_F, torch._compile._disable_dynamo(function))


def intercept_module_calls(interceptor: Callable[[Module, Any], Any]) -> Undo:
    """Have `interceptor(module, compiled)` give what a call of a module runs, or `compiled`, which may be None.

    A hook would be pickled and copied with the model, and a patch of `__call__` would change what Dynamo traces.
    `__call__` asks for this attribute first, and it is neither pickled nor read by Dynamo for a plain module.
    """

    def get(module: Module) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return None
        compiled = module.__dict__.get(_COMPILED_CALL)
        # Any other reader wants to know whether the module is compiled.
        return interceptor(module, compiled) if sys._getframe(1).f_code is MODULE_ENTRY else compiled

    def put(module: Module, compiled: Any) -> None:
        module.__dict__[_COMPILED_CALL] = compiled

    # TorchScript compiles every property of a module that is not marked as unused.
    return replace(Module, _COMPILED_CALL, property(torch.jit.unused(uncompiled(get)), put))


def call_of(module: Module) -> Callable[..., Any]:
    return module._call_impl


def is_transformed() -> bool:
    """Whether tensors are now stand-ins, under a compiler, a tracer, a fake mode or either kind of `vmap`."""
    return (
        torch._C._functorch.peek_interpreter_stack() is not None
        or torch.compiler.is_compiling()
        or torch._C._get_tracing_state() is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)
        or (torch._C._len_torch_dispatch_stack() > 0 and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)))
    )


def is_graph_saved(output: Any) -> bool:
    """Whether Dynamo's graph is for an export or a package, or is to be compiled again for special sizes."""
    return bool(output.export or output.package is not None or output.shape_env.specializations)


def outermost_module(node: torch.fx.Node) -> str | None:
    """A key for the call of a module that an op of Dynamo's graph is in."""
    return next(iter(node.meta.get("nn_module_stack") or ()), None)


def argument_of(placeholder: torch.fx.Node) -> Any:
    return placeholder.meta["grapharg"].example


def stands_for_plain(example: Any) -> bool:
    """Whether a value in Dynamo's graph is a dense tensor, of no subclass and under no transform."""
    is_plain = type(example) is torch._subclasses.FakeTensor and example.layout is torch.strided
    return is_plain and not torch._C._functorch.is_functorch_wrapped_tensor(example)


class _ScriptBuffers:
    """TorchScript's table of buffers is no dict, and has no `get`."""

    def __init__(self, table: Any) -> None:
        self._table, self.items = table, table.items

    def get(self, key: str) -> Any:
        return self._table[key]

    def __setitem__(self, key: str, buffer: Any) -> None:
        self._table[key] = buffer


def buffer_table(module: Module) -> dict[str, Any]:
    table: Any = module._buffers
    return table if isinstance(table, dict) else cast("dict[str, Any]", _ScriptBuffers(table))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """A wrapper such as Lookahead may never have run `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks") and hasattr(
        optimizer, "_optimizer_load_state_dict_post_hooks"
    )


def has_compiled() -> bool:
    """Whether Dynamo has compiled any function in this process."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.output_codes.seen)


def is_built(module: Module) -> bool:
    """Its constructor may have failed."""
    return "_modules" in vars(module)


def is_batch_norm(module: Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def unsaved_buffers(module: Module) -> set[str]:
    return module._non_persistent_buffers_set


def version(tensor: Tensor) -> int:
    """How often it was written. Tensors from inference mode do not count."""
    return 0 if tensor.is_inference() else int(tensor._version)


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's shard, without the op that `to_local` dispatches."""
    return getattr(tensor, "_local_tensor", tensor)


def as_plain(tensor: Tensor) -> Tensor:
    """The values of a subclass that only adds behaviour in Python, such as a torchvision `Image`."""
    if type(tensor) is Tensor or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor
    if torch.nn.parameter.is_lazy(tensor):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def scale_of(scaler: Any) -> Tensor | None:
    return cast("Tensor | None", scaler._scale)


def has_unscaled(scaler: Any) -> bool:
    return any(state["stage"].name != "READY" for state in scaler._per_optimizer_states.values())


def overflow_flags(scaler: Any, optimizer: object) -> list[Tensor]:
    """What `unscale_` has found in this optimizer's gradients: each is 1 after an overflow."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return [] if state is None else list(state["found_inf_per_device"].values())


def leave_to_scaler(scaler: Any, optimizer: object) -> bool:
    """Whether it will skip this optimizer's update, whose gradients are not finite.

    It looks at them only when it unscales them. Clipping then spreads one optimizer's overflow to the gradients of the
    others, so those are marked as overflowed too.
    """
    states = scaler._per_optimizer_states
    if (own := states.get(id(optimizer))) is None or own["stage"].name == "READY":
        return True
    if not any(flag.item() for state in states.values() for flag in state["found_inf_per_device"].values()):
        return False
    for flag in own["found_inf_per_device"].values():
        flag.fill_(1)
    return True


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
