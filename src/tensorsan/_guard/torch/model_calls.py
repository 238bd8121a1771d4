"""A step's calls of the model, kept so that they can run again without the loop around them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from tensorsan._frontends.torch.leaves import leaves
from tensorsan._frontends.torch.private import COMPILED_CHILD
from tensorsan._guard.torch import private, replayability
from tensorsan._guard.torch.snapshot import Modes, RandomState
from tensorsan._trace.places import Place
from tensorsan._views.pytrees import Leaves

MOST_BYTES = 16 << 20
"""What one step's calls may keep alive. That of the step before is kept too."""
_MOST_CALLS = 64
_LEAST_CALLS_OF_A_PLACE = 8


@dataclasses.dataclass
class MicroBatches:
    """A window's calls of one module from one place, kept or not."""

    count: int = 0


class ModelCall:
    """One outermost call of a model, or of a part of it."""

    def __init__(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], place: Place, room: int = 0
    ) -> None:
        """`room` is the bytes that it may keep of gradients."""
        self._room = room
        self.module, self.place = module, place
        self.number, self.peers = 0, MicroBatches(1)
        self.args, self.kwargs = _map_tensors(_without_graph, (args, kwargs))
        self.inputs: Leaves = self._inputs_now()
        """The leaves of the arguments, by the names that `forward` has for them."""
        self.output_gradients: dict[str, Tensor] = {}
        """What backward brought to each output, by its path. Those of large outputs are not kept."""
        self.random, self._modes, self.training = RandomState(), Modes(()), module.training
        self._marks = replayability.marks_of(self.inputs)
        self.nbytes = sum(_bytes_of(leaf) for _, leaf in self.inputs if isinstance(leaf, Tensor))

    def keep_gradients_of(self, output: object) -> None:
        for path, tensor in roots_of(output):
            if tensor.grad_fn is not None and (size := _bytes_of(tensor)) <= self._room:
                self.nbytes, self._room = self.nbytes + size, self._room - size
                keep = functools.partial(_keep, self.output_gradients, path)
                tensor.register_hook(unserializable_hook(keep))  # type: ignore[no-untyped-call]

    @property
    def is_evaluation(self) -> bool:
        """Whether it ran in eval mode, and no gradient is known to have reached it."""
        return not (self.training or self.output_gradients)

    def why_unreplayable(self) -> str | None:
        return replayability.changed(self._marks, replayability.marks_of(self._inputs_now()))

    def run(
        self,
        module: Module | None = None,
        *,
        gradients: bool = False,
        rows: Sequence[int] | None = None,
        batch_size: int = 0,
    ) -> Any:
        """Call the model again, with the weights as they are now. The caller restores the buffers.

        `module` is called in place of its wrapper.
        `rows` picks samples from each argument whose first axis has `batch_size` entries.
        """

        def pick(tensor: Tensor) -> Tensor:
            if rows is not None and tensor.dim() and len(tensor) == batch_size:
                return tensor[list(rows)]
            # Backward is to leave the program's tensors alone, and a model may write to an activation that it is given.
            return _without_graph(tensor).clone() if tensor.requires_grad else tensor

        with self._as_it_was(), torch.set_grad_enabled(gradients):
            args, kwargs = _map_tensors(pick, (self.args, self.kwargs))
            return (self.module if module is None else module)(*args, **kwargs)

    def _inputs_now(self) -> Leaves:
        """A wrapper's own `forward` does not have the names."""
        module = getattr(self.module, COMPILED_CHILD, self.module)
        module = module.module if isinstance(module, DistributedDataParallel) else module
        return replayability.batch_of(module.forward, self.args, self.kwargs)

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        random, modes = RandomState(), Modes(())
        switched = [(each, each.training) for each in self.module.modules() if self.module.training != self.training]
        try:
            self.random.restore()
            self._modes.restore()
            if switched:
                self.module.train(self.training)
            yield
        finally:
            for module, training in switched:
                module.training = training
            modes.restore()
            random.restore()


class ModelCalls:
    """The calls of the window under way, and of the last healthy one, as far as they fit."""

    def __init__(self) -> None:
        self.current: list[ModelCall] = []
        self.earlier: list[ModelCall] = []
        self.is_whole = True
        """Whether `current` lacks none that may have gone bad."""
        self.has_new = False
        """Whether the model was called since the last backward pass."""
        self.has_seen_any = False
        self._differentiated = 0
        """How many of `current` came before the last backward pass."""
        self._is_frozen = False
        self._peers: dict[tuple[int, int], MicroBatches] = {}

    def add(
        self, module: Module, args: Any, kwargs: Any, place: Place, has_gone_bad: Callable[[], bool]
    ) -> ModelCall | None:
        self.has_new = self.has_seen_any = True
        peers = self._peers.setdefault((id(module), id(place)), MicroBatches())
        peers.count += 1
        if self._differentiated and not self._is_frozen and self._is_full():
            # The earlier micro-batches make room, unless one of them is the bad one.
            self._is_frozen = has_gone_bad()
            if not self._is_frozen:
                self.forget_differentiated()
        if not self._is_frozen and len(self.current) >= _MOST_CALLS and peers.count <= _LEAST_CALLS_OF_A_PLACE:
            # An evaluation without `no_grad` must not crowd out the call that trains.
            self.current.remove(max(reversed(self.current), key=lambda each: each.peers.count))
            self.is_whole = False
        if self._is_frozen or len(self.current) >= _MOST_CALLS:
            self.is_whole &= self._is_frozen
            return None
        while self.current and self._is_full():
            del self.current[0]
            self.is_whole = False
        call = ModelCall(module, args, kwargs, place, MOST_BYTES - sum(each.nbytes for each in self.current))
        # The program holds its batch anyway, but backward would have freed an activation.
        if call.nbytes > MOST_BYTES and any(isinstance(leaf, Tensor) and leaf.requires_grad for _, leaf in call.inputs):
            self.is_whole = False
            return None
        call.number, call.peers = peers.count - 1, peers
        self.current.append(call)
        return call

    def differentiated(self) -> None:
        self._differentiated, self.has_new = len(self.current), False

    def has_training(self) -> bool:
        return any(call.training for call in self.current)

    def differentiated_modules(self) -> set[Module]:
        return {call.module for call in self.current[: self._differentiated]}

    def forget_differentiated(self) -> None:
        del self.current[: self._differentiated]
        self._differentiated, self._is_frozen = 0, False

    def next_window(self, *, healthy: bool) -> None:
        if healthy and self.current:
            self.earlier = [] if self._is_full() else self.current
        self.current, self.is_whole, self.has_new = [], True, False
        self._differentiated, self._is_frozen, self._peers = 0, False, {}

    def inputs(self) -> Leaves:
        if len(self.current) == 1:
            return self.current[0].inputs
        return [
            (f"call {number}: {path}", leaf) for number, call in enumerate(self.current) for path, leaf in call.inputs
        ]

    def first_random_state(self) -> RandomState | None:
        return self.current[0].random if self.current else None

    def _is_full(self) -> bool:
        return len(self.current) >= _MOST_CALLS or sum(call.nbytes for call in self.current) > MOST_BYTES


def roots_of(output: object) -> Leaves:
    """Where a backward pass enters a model. One that computes its own loss is entered there, not at its logits."""
    found = [(path, leaf) for path, leaf in leaves(output, "output") if isinstance(leaf, Tensor) and leaf.requires_grad]
    found = [(path, leaf) for path, leaf in found if not torch.nn.parameter.is_lazy(leaf)]
    return [(path, leaf) for path, leaf in found if not leaf.dim()] or found


def _keep(gradients: dict[str, Tensor], path: str, gradient: Tensor | None) -> None:
    # A Jacobian's gradients come in a batch, which exists only inside `vmap`.
    if gradient is not None and not private.is_transformed():
        gradients[path] = gradient.detach()


def _without_graph(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _bytes_of(tensor: Tensor) -> int:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return MOST_BYTES
    return tensor.numel() * tensor.element_size()


def _map_tensors(change: Any, tree: Any) -> Any:
    """Any other container, such as a named tuple or a cache, is passed on as it is."""
    if isinstance(tree, Tensor):
        return change(tree)
    if type(tree) is dict:
        return {key: _map_tensors(change, item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_map_tensors(change, item) for item in tree)
    return tree
