"""The weights, gradients and buffers that a guard checks, and the non-finite values that they may hold."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tensorsan._census.codes import NOTHING, Counts
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.leaves import leaves
from tensorsan._frontends.torch.names import dotted, outermost, weight_names
from tensorsan._guard.torch import deepspeed, parallel, private
from tensorsan._guard.torch.probe import Probe, is_plain
from tensorsan._guard.torch.step_check import Bad, Group, StepCheck
from tensorsan._views.torch_memory import is_freed

# Walking a model costs as much as several checks, so modules that are added later are met with this delay.
_CALLS_BETWEEN_WALKS = 200
_MOST_MODULES = 100_000
_GRADIENT, _IS_TRAINED = attrgetter("grad"), attrgetter("requires_grad")


class Watched:
    """It holds its models and optimizers weakly."""

    def __init__(self, models: Sequence[Module], optimizers: Sequence[Optimizer], *, adopts: bool = False) -> None:
        """With `adopts`, a module that is called and holds an optimizer's weight becomes one of the models."""
        self._models, self._optimizers = list(map(weakref.ref, models)), list(map(weakref.ref, optimizers))
        self._adopts = adopts
        self._adopted: weakref.WeakSet[Module] = weakref.WeakSet()
        self._is_model: dict[int, tuple[weakref.ref[Module], bool]] = {}
        self._name_by_id: dict[int, str] = {}
        self.nan_from_the_start: list[Bad] = []
        """Weights that held a NaN when they were first met, until a replay has shown that it does no harm."""
        self.weights: list[Tensor] = []
        """Those of the optimizers; without any, those of the models."""
        self.slots: list[tuple[dict[str, Any], str]] = []
        """Where each buffer is registered, since a module may put a new tensor there."""
        self.replica_group: Any = None
        """The process group of a DistributedDataParallel."""
        self.sharded = self._is_fsdp1 = False
        self._unreduced = parallel.Unreduced()
        self._names: list[str] = []
        self._buffer_names: list[str] = []
        self._unsaved: set[str] = set()
        self._allowed: dict[tuple[str, str], Counts] = {}
        self._groups: list[list[Tensor]] = []
        self._is_there: list[bool] | None = None
        self._gradient_names: list[str] = []
        self._trainable: set[str] = set()
        self._trained: Group = (), ()
        self._calls_to_walk = 0

    @property
    def models(self) -> list[Module]:
        return [model for each in self._models if (model := each()) is not None]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    @property
    def engines(self) -> list[deepspeed.Engine]:
        return list(filter(None, map(deepspeed.engine_of, self.optimizers)))

    @property
    def is_partitioned(self) -> bool:
        """Whether each rank has only a part of the gradients."""
        return self.sharded or bool(self.engines)

    @property
    def can_keep_gradients(self) -> bool:
        """Whether `set_gradients` can put back what a replay has overwritten."""
        return not (self._is_fsdp1 or self.engines or self._unreduced.gradients())

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers = list(map(weakref.ref, [*self.optimizers, optimizer]))

    def remove_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers = [weakref.ref(each) for each in self.optimizers if each is not optimizer]

    def is_model(self, module: Module) -> bool:
        """Whether it is a model, a part of one that has weights, or a wrapper such as DDP."""
        known = self._is_model.get(id(module))
        if known is None or known[0]() is not module:
            if len(self._is_model) > _MOST_MODULES:
                self._is_model.clear()
            # An evaluation may come before the first walk.
            own = self._name_by_id or {id(weight) for each in self.optimizers for weight in weights_of(each)}
            is_model = any(module is each for each in self.models) or any(id(w) in own for w in module.parameters())
            is_model = is_model or (self._adopts and _is_teacher(module))
            known = self._is_model[id(module)] = weakref.ref(module), is_model
        return known[1]

    def adopt(self, module: Module, probe: Probe) -> None:
        if self._adopts and module not in self._adopted:
            self._adopted.add(module)
            # A module that is made for one call, as a slice of a Sequential is, has only weights that are known.
            known = {id(weight) for model in self.models for weight in model.parameters()}
            if isinstance(module, DistributedDataParallel) or not known.issuperset(map(id, module.parameters())):
                self._models = list(map(weakref.ref, outermost([*self.models, module]).values()))
                self._calls_to_walk = 0
                self.refresh(probe)

    def has_weight(self, weight: Tensor) -> bool:
        return id(weight) in self._name_by_id

    def owns(self, weight: Tensor) -> bool:
        """As `has_weight`, but also for a frozen one, and before the first walk."""
        owners: list[Module | Optimizer] = [*self.models, *self.optimizers]
        return self.has_weight(weight) or any(each is weight for owner in owners for each in weights_of(owner))

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        """Whether it has a weight of the models or of the optimizers."""
        own = {id(weight) for model in self.models for weight in model.parameters()}
        own.update(id(weight) for each in self.optimizers for weight in weights_of(each))
        return not own.isdisjoint(map(id, weights_of(optimizer)))

    def has_new_groups(self) -> bool:
        """Whether an optimizer or a group of weights was added since the last `refresh`."""
        return sum(len(deepspeed.groups_of(each)) for each in self.optimizers) != len(self._groups)

    def names_of(self, weights: Sequence[Tensor]) -> list[str]:
        return [self._name_by_id.get(id(weight), f"parameter {place}") for place, weight in enumerate(weights)]

    def refresh(self, probe: Probe) -> None:
        groups = [group for optimizer in self.optimizers for group in deepspeed.groups_of(optimizer)]
        self._calls_to_walk -= 1
        if self._calls_to_walk < 0 or not _same_lists(groups, self._groups):
            self._groups, self._calls_to_walk = list(map(list, groups)), _CALLS_BETWEEN_WALKS
            self._is_there = None
            self._walk(list(chain.from_iterable(groups)))
            self._allow_what_is_there(probe)

    def trained(self) -> dict[str, Group]:
        """The gradients, and the weights that an update can reach. Frozen ones may be most of a model."""
        gradients = self.gradients()
        is_there = [gradient is not None for gradient in gradients]
        if is_there != self._is_there:
            self._is_there, self._gradient_names = is_there, list(compress(self._names, is_there))
            self._trainable.update(compress(self._names, map(_IS_TRAINED, self.weights)), self._gradient_names)
            is_trained = [name in self._trainable for name in self._names]
            self._trained = list(compress(self._names, is_trained)), list(compress(self._stored(), is_trained))
        present: list[Any] = list(compress(gradients, is_there))
        return {"gradient": (self._gradient_names, present), "weight": self._trained}

    def buffers(self) -> Group:
        found = [table.get(key) for table, key in self.slots]
        counts = [each is not None and each.dtype in FORMATS and not (each.is_meta or is_freed(each)) for each in found]
        return list(compress(self._buffer_names, counts)), list(compress(found, counts))  # type: ignore[arg-type]

    def all_weights(self) -> Group:
        """Frozen ones too, and those of the models that no optimizer has."""
        found = dict(zip(self._names, self._stored(), strict=True))
        for prefix, model in self.named_models().items():
            for name, weight in model.named_parameters():
                if is_plain(stored := deepspeed.stored(weight)):
                    found.setdefault(dotted(prefix, name), stored)
        return list(found), list(found.values())

    def saved_buffers(self) -> Group:
        found = {name: each for name, each in zip(*self.buffers(), strict=True) if name not in self._unsaved}
        return list(found), list(found.values())

    def optimizer_state(self) -> Group:
        """Each tensor is named after its weight, as in `head.bias.exp_avg`."""
        found = {
            path: leaf
            for optimizer in self.optimizers
            for name, weight in zip(self._names, self.weights, strict=True)
            for key, item in _entries(optimizer.state.get(weight))
            for path, leaf in leaves(item, f"{name}.{key}")
            if isinstance(leaf, Tensor) and is_plain(leaf)
        }
        found |= {path: leaf for engine in self.engines for path, leaf in engine.optimizer_state() if is_plain(leaf)}
        return list(found), list(found.values())

    def devices(self) -> Iterator[torch.device]:
        return (tensor.device for tensor in (*self.weights, *self.buffers()[1]))

    def has_weights_of(self, model: Module) -> bool:
        return not set(map(id, self.all_weights()[1])).isdisjoint(map(id, map(deepspeed.stored, model.parameters())))

    def take_over(self, older: Watched) -> None:
        """Keep to its masks, so that harm done since is not taken for one."""
        self._allowed = dict(older._allowed)

    def is_news(self, bad: Bad) -> bool:
        """Whether it holds more than the masks that it is known for."""
        found, allowed = bad.counts, self._allowed.get((bad.kind, bad.name), NOTHING)
        return found.nan > allowed.nan or found.posinf > allowed.posinf or found.neginf > allowed.neginf

    def allow(self, bad: Bad) -> None:
        """A result's mask changes with each call. Its NaNs are always diagnosed."""
        masks = Counts(posinf=sys.maxsize if bad.counts.posinf else 0, neginf=sys.maxsize if bad.counts.neginf else 0)
        self._allowed[bad.kind, bad.name] = masks if bad.kind == "result" else bad.counts

    def gradients(self) -> list[Tensor | None]:
        found = list(map(_GRADIENT, self.weights))
        for hidden in filter(None, (each.gradients() for each in self._holders())):
            found = list(map(hidden.get, map(id, self.weights), found))
        return found

    def has_gradients(self) -> bool:
        if not self.is_partitioned:
            return any(gradient is not None for gradient in map(_GRADIENT, self.weights))
        # A rank may hold no part of any weight that is trained, and then cannot tell.
        holds_none = self._is_fsdp1 and not any(weight.requires_grad and weight.numel() for weight in self.weights)
        return holds_none or any(gradient is not None for gradient in self.gradients())

    def set_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        for weight, gradient in zip(self.weights, gradients, strict=True) if self.can_keep_gradients else ():
            weight.grad = gradient

    def drop_gradients(self, *, in_place: bool = False) -> None:
        """A CUDA graph writes to the gradients that it was captured with, so those must stay."""
        for each in self._holders():
            each.discard_gradients()
        for weight in self.weights:
            if in_place and weight.grad is not None:
                weight.grad.detach().zero_()
            else:
                weight.grad = None

    def named_models(self) -> dict[str, Module]:
        models = self.models
        return {f"model[{number}]" if len(models) > 1 else "": each for number, each in enumerate(models)}

    def backward(self, module: Module, roots: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """From the outputs of that module."""
        passes = (engine.backward for engine in self.engines if engine.trains(module))
        next(passes, torch.autograd.backward)(roots, gradients)

    def _holders(self) -> list[deepspeed.Engine | parallel.Unreduced]:
        """Those that keep gradients elsewhere than in `grad`."""
        return [*self.engines, self._unreduced]

    def _stored(self) -> Iterator[Tensor]:
        return map(deepspeed.stored, self.weights)

    def _walk(self, optimized: list[Tensor]) -> None:
        models = self.named_models()
        # A second model gives each name a prefix, and what a buffer has come to hold must not pass for a mask then.
        named_slots = zip(self.slots, self._buffer_names, strict=True)  # it keeps the tables, and so their ids
        masks = {(id(table), key): self._allowed.get(("buffer", name)) for (table, key), name in named_slots}
        self.slots, self._buffer_names, self._unsaved = [], [], set()
        self.sharded |= any(engine.is_sharded for engine in self.engines)
        for prefix, model in models.items():
            for path, module in model.named_modules(prefix=prefix):
                if isinstance(module, DistributedDataParallel):
                    self.replica_group = module.process_group
                self._is_fsdp1 |= parallel.is_fsdp1(module)
                self.sharded |= self._is_fsdp1 or hasattr(module, "unshard")
                self._unsaved.update(dotted(path, key) for key in private.unsaved_buffers(module))
                table = private.buffer_table(module)
                for key, buffer in table.items():
                    if self._is_ready(buffer):
                        self.slots.append((table, key))
                        self._buffer_names.append(dotted(path, key))
                        if (known := masks.get((id(table), key))) is not None:
                            self._allowed["buffer", dotted(path, key)] = known
        if self.sharded:
            self._unreduced = parallel.Unreduced(module for model in self.models for module in model.modules())
        if not self.optimizers and self.sharded and self.weights:
            # Between a forward pass and its backward, a sharded model shows weights that it only borrows.
            return
        found = optimized if self.optimizers else [weight for model in self.models for weight in model.parameters()]
        weights = list({id(weight): weight for weight in found}.values())
        named = zip(weight_names(weights, models), weights, strict=True)
        ready = [(name, w) for name, w in named if self._is_ready(w) and w.dtype in FORMATS and not w.is_meta]
        self._names, self.weights = [name for name, _ in ready], [weight for _, weight in ready]
        by_id = dict(zip(map(id, self.weights), self._names, strict=True))
        if by_id.keys() != self._name_by_id.keys():
            self._is_model.clear()
        self._name_by_id = by_id

    def _is_ready(self, tensor: Any) -> bool:
        if is_lazy(tensor):
            self._calls_to_walk = 0
        return not is_lazy(tensor)

    def _allow_what_is_there(self, probe: Probe) -> None:
        """What a tensor holds when it is first met did not come of a guarded step."""
        # An optimizer's state comes of the updates, unless it was loaded before the first.
        groups: dict[str, Group] = {} if self._allowed else {"state": self.optimizer_state()}
        for kind, (names, tensors) in {"weight": self.all_weights(), "buffer": self.buffers()}.items():
            is_new = [(kind, name) not in self._allowed for name in names]
            groups[kind] = list(compress(names, is_new)), list(compress(tensors, is_new))
            self._allowed |= {(kind, name): NOTHING for name in groups[kind][0]}
        with torch.no_grad():
            for bad in StepCheck(probe, groups).finish().bad:
                self.allow(bad)
                if bad.kind == "weight" and bad.counts.nan:
                    self.nan_from_the_start.append(bad)
        probe.silence()


def weights_of(owner: Module | Optimizer) -> Iterable[Tensor]:
    return owner.parameters() if isinstance(owner, Module) else chain.from_iterable(deepspeed.groups_of(owner))


def _is_teacher(module: Module) -> bool:
    """It is frozen and has no optimizer, but each batch goes into its running statistics, a bad one too."""
    trained = list(map(_IS_TRAINED, module.parameters()))
    norms = filter(private.is_batch_norm, module.modules())
    return bool(trained) and not any(trained) and any(each.training and each.track_running_stats for each in norms)


def _entries(state: Any) -> Iterable[tuple[object, object]]:
    """An optimizer of the program's own need not keep a dict for each weight."""
    return state.items() if isinstance(state, dict) else [("state", state)]


def _same_lists(one: list[Any], other: list[Any]) -> bool:
    """Lists compare their items by identity first, and so need not touch a tensor that has left the CPU's cache."""
    try:
        return one == other
    except RuntimeError:  # two different tensors were compared
        return False
