"""Where a DeepSpeed engine keeps its weights and gradients. All use of DeepSpeed's private API is here.

The guard knows an engine by the plain optimizer inside it, whose own weights are flat copies that have no names.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tensorsan._errors import TensorsanError
from tensorsan._patching import replace

MODULE = "deepspeed.runtime.engine"
_TESTED = "0.20"

_Pairs = Iterator[tuple[Tensor, Tensor | None]]
"""The model's weights, each with this rank's part of its gradient."""
_Pieces = Iterator[tuple[int, Tensor, Tensor, int, int]]
"""A group's number, a weight, the tensor that the optimizer updates for it, and its part's start and length there."""


class Engine:
    """Stage 0 in float32, where the gradients are where PyTorch puts them. It holds the engine weakly."""

    _GROUPS: str | None = None
    """The attribute of DeepSpeed's optimizer that lists the model's weights."""
    _NEEDS: tuple[str, ...] = ()
    """The others that this class uses."""
    is_sharded = False

    def __init__(self, engine: Any) -> None:
        self._engine: Any = weakref.proxy(engine)
        self.is_alive = weakref.ref(engine)
        self.scaler = _LossScaler(self._engine) if engine.fp16_enabled() else None

    def groups(self) -> list[list[Tensor]]:
        if self._GROUPS is None:
            return [group["params"] for group in self._engine.optimizer.param_groups]
        return list(getattr(self._engine.optimizer, self._GROUPS))

    def trains(self, module: Module) -> bool:
        return not {id(weight) for group in self.groups() for weight in group}.isdisjoint(map(id, module.parameters()))

    def gradients(self) -> dict[int, Tensor]:
        """By the id of the weight. One that is missing has its gradient in `grad`, if anywhere on this rank."""
        return {id(weight): part for weight, part in self._partitions() if part is not None and part.numel()}

    def discard_gradients(self) -> None:
        self._engine.zero_grad()

    def optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        for place, (flat, state) in enumerate(self._engine.basic_optimizer.state.items()):
            for key, item in {"weights": flat, **state}.items():
                if isinstance(item, Tensor) and not (item is flat and self._GROUPS is None):
                    yield f"partition {place}.{key}", item

    def pieces(self) -> _Pieces:
        groups = zip(self.groups(), self._engine.basic_optimizer.param_groups, strict=True)
        for number, (weights, group) in enumerate(groups):
            updated, start = group["params"], 0
            for place, weight in enumerate(weights):
                is_flat = len(updated) < len(weights)
                yield number, weight, updated[0 if is_flat else place], start * is_flat, weight.numel()
                start += weight.numel()

    def backward(self, roots: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """The engine takes only a loss, and refuses a pass that it has not begun itself."""
        loss = _WithGradients.apply(gradients, *roots)  # type: ignore[no-untyped-call]
        self._engine.backward(loss, scale_wrt_gas=False)

    def steps_taken(self) -> int:
        """Skipped ones too. A checkpoint keeps the count."""
        return int(self._engine.global_steps)

    def gradient_norm(self) -> Tensor | None:
        """That of the last update. If it overflows, the engine skips that update or clips it to zero."""
        norm = self._engine.get_global_grad_norm()
        return None if norm is None else torch.as_tensor(norm)

    def is_update_due(self) -> bool:
        return bool(self._engine.is_gradient_accumulation_boundary())

    def pass_over_update(self, step: Callable[[], object]) -> None:
        """Run the engine's `step` as for an overflow, except that the loss scale and the gradients stay."""
        engine = self._engine

        def count(*_: object) -> None:
            if hasattr(engine.optimizer, "overflow"):
                engine.optimizer.overflow = True  # Accelerate asks for it, to pass over the scheduler
            engine.losses = None
            engine.skipped_steps += 1
            engine.global_steps += 1
            engine.global_samples += engine.train_batch_size()

        with _replaced(engine, _take_model_step=count):
            step()

    def counters(self) -> list[Any]:
        """What a step advances, and a replay must not."""
        return [getattr(self._engine, name) for name in _COUNTERS]

    def set_counters(self, counters: list[Any]) -> None:
        for name, count in zip(_COUNTERS, counters, strict=True):
            setattr(self._engine, name, count)

    def _partitions(self) -> _Pairs:
        return iter(())


class _HalfPrecision(Engine):
    """Stage 0 in float16 or bfloat16."""

    _GROUPS = "fp16_groups"


class _Fragmented(Engine):
    """Each group is one flat tensor, of which a rank updates a stretch."""

    def pieces(self) -> _Pieces:
        groups = zip(self.groups(), self._engine.basic_optimizer.param_groups, strict=True)
        for number, (weights, group) in enumerate(groups):
            for weight in weights:
                if (mapping := getattr(weight, "_hp_mapping", None)) is not None:
                    address = mapping.hp_fragment_address
                    yield number, weight, group["params"][0], address.start, address.numel


class _WideGradients(_Fragmented):
    """Stage 1 in bfloat16, with gradients that add up in float32."""

    _GROUPS = "bf16_groups"
    _NEEDS = "fp32_groups_gradients", "fp32_groups_has_gradients"

    def discard_gradients(self) -> None:
        self._engine.optimizer.zero_grad()

    def _partitions(self) -> _Pairs:
        zero = self._engine.optimizer
        for group in zip(zero.bf16_groups, zero.fp32_groups_gradients, zero.fp32_groups_has_gradients, strict=True):
            yield from ((weight, gradient) for weight, gradient, is_there in zip(*group, strict=True) if is_there)


class _Stage1Or2(_Fragmented):
    _GROUPS = "bit16_groups"
    _NEEDS = (
        *("params_in_partition", "averaged_gradients", "all_grad_tensors", "cpu_offload", "check_grad_overflow"),
        *("check_overflow", "_update_scale", "_wait_for_offload_copies"),
    )

    def discard_gradients(self) -> None:
        """Its own way with an overflow knows every buffer, and needs no other rank."""
        zero = self._engine.optimizer

        def overflow(**_: object) -> None:
            zero.overflow = True

        with _replaced(zero, check_grad_overflow=True, check_overflow=overflow, _update_scale=lambda overflow: None):
            zero.step()
        zero.all_grad_tensors.clear()

    def _partitions(self) -> _Pairs:
        zero = self._engine.optimizer
        for number, weights in enumerate(zero.params_in_partition):
            yield from ((weight, getattr(weight, "grad_accum", None)) for weight in zero.bit16_groups[number])
            parts = zero.averaged_gradients.get(number) or zero.all_grad_tensors.get(number)
            if parts:
                yield from zip(weights, (part for part in parts if not hasattr(part, "_zero_padding")), strict=False)
            elif zero.cpu_offload:
                yield from self._offloaded(weights)

    def _offloaded(self, weights: list[Tensor]) -> _Pairs:
        """They are zero until the window's last backward pass."""
        zero = self._engine.optimizer
        zero._wait_for_offload_copies()
        for weight in weights:
            if (key := zero.get_param_id(weight)) in zero._offload_accumulated_param_ids:
                number, _, start, length = zero.grad_position[key]
                yield weight, zero.single_partition_of_fp32_groups[number].grad.view(-1).narrow(0, start, length)


class _Stage3(Engine):
    _GROUPS = "fp16_groups"
    _PARTS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"
    _NEEDS = _PARTS, "_offload_boundary_param_ids", "_pre_step", "_partition_all_parameters", "_overflow_clean_up"
    is_sharded = True

    def discard_gradients(self) -> None:
        zero = self._engine.optimizer
        zero._pre_step()
        zero._partition_all_parameters()
        zero._overflow_clean_up(zero.loss_scale)

    def pieces(self) -> _Pieces:
        zero = self._engine.optimizer
        for weight in chain.from_iterable(zero.fp16_groups):
            at, start, length = zero.grad_position[zero.get_param_id(weight)]
            yield zero.sub_group_to_group_id[at], weight, zero.fp32_partitioned_groups_flat[at], start, length

    def _partitions(self) -> _Pairs:
        """The buffers are never cleared, so only those count that this window has written."""
        zero = self._engine.optimizer
        parts, written = getattr(zero, self._PARTS), zero._offload_boundary_param_ids
        return ((each, parts[each.ds_id]) for group in zero.fp16_groups for each in group if each.ds_id in written)


class _LossScaler:
    """DeepSpeed's loss scale, with the fields that the guard reads of a `GradScaler`."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._per_optimizer_states: dict[int, Any] = {}

    @property
    def is_at_minimum(self) -> bool:
        """DeepSpeed gives up at the next overflow, long before the scale has fallen as far as PyTorch's would."""
        optimizer = self._engine.optimizer
        settings = getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", None)
        least = getattr(settings, "min_scale", None) or getattr(settings, "min_loss_scale", None)
        return bool(self._engine.dynamic_loss_scale() and least and self._engine._get_optimizer_loss_scale() <= least)

    @property
    def _scale(self) -> Tensor:
        engine = self._engine
        return torch.full((), engine._get_optimizer_loss_scale() or 1.0, dtype=torch.float32, device=engine.device)


class _WithGradients(torch.autograd.Function):
    """A loss whose derivatives are given. A sum of products would turn the outputs' masks into NaN."""

    @staticmethod
    def forward(context: Any, gradients: Sequence[Tensor], *roots: Tensor) -> Tensor:
        context.gradients = gradients
        return torch.zeros((), dtype=torch.float32, device=roots[0].device)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        return None, *context.gradients


_KINDS: dict[str, type[Engine]] = {
    "FP16_Optimizer": _HalfPrecision,
    "FP16_UnfusedOptimizer": _HalfPrecision,
    "BF16_Optimizer": _WideGradients,
    "DeepSpeedZeroOptimizer": _Stage1Or2,
    "DeepSpeedZeroOptimizer_Stage3": _Stage3,
}
_COUNTERS = "micro_steps", "global_steps", "global_samples", "skipped_steps", "_is_gradient_accumulation_boundary"
_ENGINE_NEEDS = (*_COUNTERS, "_take_model_step", "_get_optimizer_loss_scale", "managed_gradient_accumulation")
_engines: weakref.WeakKeyDictionary[Optimizer, Engine] = weakref.WeakKeyDictionary()


def is_engine(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get(MODULE), "DeepSpeedEngine", ()))


def is_wrapper(optimizer: object) -> bool:
    """Whether it is one of the optimizers that `deepspeed.initialize` returns."""
    return isinstance(optimizer, getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "DeepSpeedOptimizer", ()))


def optimizer_of(engine: Any) -> Optimizer | None:
    """None for an engine that only runs inference."""
    found = vars(engine).get("basic_optimizer")
    return found if isinstance(found, Optimizer) else None


def engine_of(optimizer: Optimizer) -> Engine | None:
    found = _engines.get(optimizer) if _engines else None
    return found if found is not None and found.is_alive() is not None else None


def adapt(engine: Any, optimizer: Optimizer) -> Engine:
    """Raises for an engine whose update cannot be held back."""
    if (known := _engines.get(optimizer)) is not None and known.is_alive() is engine:
        return known
    kind = Engine if engine.optimizer is optimizer else _KINDS.get(type(engine.optimizer).__name__)
    if kind is None or (why := _obstacle(engine, kind)):
        why = why if kind else f"its optimizer is a {type(engine.optimizer).__name__}"
        raise TensorsanError(
            f"the guard cannot hold back this DeepSpeed engine's update, since {why}. "
            "`tensorsan run` without --guard can watch it"
        )
    _engines[optimizer] = adapter = kind(engine)
    return adapter


def groups_of(optimizer: Optimizer) -> list[list[Tensor]]:
    """The model's weights that an optimizer updates."""
    engine = engine_of(optimizer)
    return [group["params"] for group in optimizer.param_groups] if engine is None else engine.groups()


def stored(weight: Tensor) -> Tensor:
    """Under ZeRO 3 a weight is empty between uses, and this rank's part of it lies elsewhere."""
    part = getattr(weight, "ds_tensor", None)
    return weight if part is None else part


def _obstacle(engine: Any, kind: type[Engine]) -> str | None:
    needs = [(engine, name) for name in _ENGINE_NEEDS] + [(engine.optimizer, name) for name in kind._NEEDS]
    if missing := [name for owner, name in needs if not hasattr(owner, name)]:
        version = sys.modules["deepspeed"].__version__
        return f"DeepSpeed {version} has no {missing[0]}, and the guard was written for {_TESTED}"
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    obstacles = {
        "it runs a pipeline, whose stages call the model out of the guard's sight": engine.pipeline_parallelism,
        "it offloads to NVMe": any(each is not None and each.device == "nvme" for each in offloads),
        "it reduces the gradients inside the update (managed_gradient_accumulation is false)": (
            not engine.managed_gradient_accumulation()
        ),
        "DeepCompile keeps the gradients": engine.is_deepcompile_enabled(),
    }
    return next((why for why, applies in obstacles.items() if applies), None)


@contextlib.contextmanager
def _replaced(owner: Any, **attributes: object) -> Iterator[None]:
    with contextlib.ExitStack() as undos:
        for name, replacement in attributes.items():
            undos.callback(replace(owner, name, replacement))
        yield
