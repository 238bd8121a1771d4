"""What DDP and FSDP keep beside a model's weights. All of the guard's use of their private API is here."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from tensorsan._frontends.torch.private import COMPILED_CHILD, Mode

SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"


def is_fsdp1(module: Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ()))


class Unreduced:
    """The gradients that FSDP2 adds up on each rank while its sync is off. The weights show none of them."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        states = {id(state): state for each in modules if (state := _fsdp2_state(each)) is not None}
        self._weights = [each for state in states.values() for group in _groups(state) for each in group.fsdp_params]

    def gradients(self) -> dict[int, Tensor]:
        """By the id of the sharded weight."""
        return {id(each.sharded_param): found for each in self._weights if (found := _unreduced(each)) is not None}

    def discard_gradients(self) -> None:
        for each in self._weights:
            each.unsharded_accumulated_grad = None
            if hasattr(each, "_unsharded_param"):
                each._unsharded_param.grad = None


class NeedsOtherRanksError(RuntimeError):
    pass


class _WithoutCollectives(Mode):  # type: ignore[no-untyped-call]
    """Ends a forward pass that one rank runs alone at its first collective, which no other rank would join."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise NeedsOtherRanksError
        return op(*args, **(kwargs or {}))


def without_collectives() -> contextlib.AbstractContextManager[object]:
    return _WithoutCollectives()  # type: ignore[no-untyped-call]


def replica_in(module: Module) -> Module | None:
    """This rank's own copy of the model, if `module` is a DDP of all ranks. Any other layout may split the model."""
    module = getattr(module, COMPILED_CHILD, module)
    if isinstance(module, DistributedDataParallel) and module.process_group.size() == dist.get_world_size():
        return cast(Module, module.module)
    return None


@contextlib.contextmanager
def without_backward(model: Module) -> Iterator[None]:
    """For a forward pass that no backward pass follows."""
    with contextlib.ExitStack() as stack:
        for each in model.modules():
            if isinstance(each, DistributedDataParallel):
                # It would reduce in the next backward pass, even one under `no_sync`.
                stack.callback(setattr, each, "require_forward_param_sync", each.require_forward_param_sync)
                stack.enter_context(each.no_sync())
            elif _fsdp2_state(each) is not None:
                # The root would keep its gathered weights, and miss the update that follows.
                stack.callback(each.reshard)  # type: ignore[arg-type]
        yield


def _fsdp2_state(module: Module) -> Any:
    return module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None  # type: ignore[operator]


def _groups(state: Any) -> list[Any]:
    """Older releases have at most one."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _unreduced(weight: Any) -> Tensor | None:
    found: Tensor | None = weight.unsharded_accumulated_grad
    return weight._unsharded_param.grad if found is None and hasattr(weight, "_unsharded_param") else found
