"""A step's calls of the model, kept so that they can run again without the loop around them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tensorsan._frontends.torch.leaves import leaves
from tensorsan._guard.torch import replayability
from tensorsan._guard.torch.snapshot import Modes, RandomState
from tensorsan._trace.places import Place
from tensorsan._views.pytrees import Leaves

MOST_BYTES = 16 << 20
"""What one step's calls may keep alive. That of the step before is kept too."""


class ModelCall:
    """One outermost call of a model, or of a part of it."""

    def __init__(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], place: Place) -> None:
        self.module, self.place = module, place
        self.args, self.kwargs = _map_tensors(_without_graph, (args, kwargs))
        self.inputs: Leaves = replayability.batch_of(module.forward, self.args, self.kwargs)
        """The leaves of the arguments, by the names that `forward` has for them."""
        self.output_gradients: dict[str, Tensor] = {}
        """What backward brought to each output, by its path. Those of large outputs are not kept."""
        self.random, self._modes, self._training = RandomState(), Modes(()), module.training
        self._marks = replayability.marks_of(self.inputs)
        self.nbytes = sum(_bytes_of(leaf) for _, leaf in self.inputs if isinstance(leaf, Tensor))

    def keep_gradients_of(self, output: object, room: int) -> None:
        """A model that computes its own loss needs none, and a hook on its logits would only cost time."""
        tensors = differentiable(output)
        if any(tensor.numel() == 1 for _, tensor in tensors):
            tensors = [(path, tensor) for path, tensor in tensors if tensor.numel() == 1]
        for path, tensor in tensors:
            if tensor.grad_fn is not None and self.nbytes + (size := _bytes_of(tensor, whole=False)) <= room:
                self.nbytes += size
                tensor.register_hook(functools.partial(self.output_gradients.__setitem__, path))  # type: ignore[no-untyped-call]

    def why_unreplayable(self) -> str | None:
        now = replayability.batch_of(self.module.forward, self.args, self.kwargs)
        return replayability.changed(self._marks, replayability.marks_of(now))

    def run(self, *, gradients: bool = False, rows: Sequence[int] | None = None, batch_size: int = 0) -> Any:
        """Call the model again, with the weights as they are now. The caller restores the buffers.

        `rows` picks samples from each argument whose first axis has `batch_size` entries.
        """

        def pick(tensor: Tensor) -> Tensor:
            if rows is not None and tensor.dim() and len(tensor) == batch_size:
                return tensor[list(rows)]
            # Backward is to leave the program's tensors alone, and a model may write to an activation that it is given.
            return _without_graph(tensor).clone() if tensor.requires_grad else tensor

        with self._as_it_was(), torch.set_grad_enabled(gradients):
            args, kwargs = _map_tensors(pick, (self.args, self.kwargs))
            return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        random, modes = RandomState(), Modes(())
        switched = [(each, each.training) for each in self.module.modules() if self.module.training != self._training]
        try:
            self.random.restore()
            self._modes.restore()
            if switched:
                self.module.train(self._training)
            yield
        finally:
            for module, training in switched:
                module.training = training
            modes.restore()
            random.restore()


def differentiable(output: object) -> Leaves:
    """The tensors in a model's output that a backward pass can start from."""
    return [(path, leaf) for path, leaf in leaves(output, "output") if isinstance(leaf, Tensor) and leaf.requires_grad]


def _without_graph(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _bytes_of(tensor: Tensor, *, whole: bool = True) -> int:
    """A slice of a data set keeps nothing alive that the program would free."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return 0 if whole else MOST_BYTES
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
