"""One run of a step, and what it was seen to do."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tensorsan._frontends.torch.dtypes import FORMATS, NUMPY_CODES, from_numpy
from tensorsan._frontends.torch.leaves import leaves, results_in
from tensorsan._frontends.torch.private import uncompiled
from tensorsan._guard.torch import private
from tensorsan._guard.torch.outputs import Outcome, Reading
from tensorsan._guard.torch.pending_update import PendingUpdate
from tensorsan._guard.torch.step_check import Group
from tensorsan._guard.torch.watched import Watched


class AbortStep(BaseException):
    """Cuts a step short at its update. No `except Exception` of the step's own may catch it."""


class Listener(Protocol):
    def begin_update(self, update: PendingUpdate) -> bool:
        """Return whether it may go on, or raise `AbortStep`."""

    def end_update(self, optimizer: Optimizer) -> None: ...

    def give_way(self, optimizer: Optimizer) -> None:
        """A newer guard has been given this optimizer."""

    def adopts(self, optimizer: Optimizer) -> bool:
        """Guard an optimizer that steps in the call, if a guarded one has all of its weights. Return whether it did."""

    def reloaded(self) -> None:
        """An optimizer has loaded another state."""

    def clipped(self, weights: Sequence[Tensor], norm: Tensor) -> None: ...

    def clipping_values(self, gradients: Sequence[Tensor]) -> None: ...

    def is_model(self, module: Module) -> bool: ...

    def model_called(self, module: Module, args: Any, kwargs: Any) -> Any:
        """Return the `ModelCall`, if it is kept."""

    def begin_reading(self, module: Module) -> Reading | None:
        """Return what reads this call's choices and output, if the module is the guard's."""


class Call:
    def __init__(self, listener: Listener, *, replay: bool = False) -> None:
        # Weakly, or a guard that keeps its window's call would outlive its optimizers.
        self.listener: Listener = weakref.proxy(listener)
        self.replay = replay
        self.result: Any = None
        self.finished = False
        self.losses: list[Tensor] = []
        self.passes = 0
        """Backward passes."""
        self.fills_gradients = False
        """Whether any of them wrote to `grad`. One of `autograd.grad` returns its gradients instead."""
        self.updates = 0
        self.updating = False
        """Whether an optimizer that calls a closure is in the midst of its update."""
        self.scaler: Any = None
        self.stray: str | None = None
        """An optimizer that stepped, and that the guard was not given."""
        self.inputs: list[Tensor] | None = None
        """The data that the model was first called with."""
        self.outcome = Outcome()
        self.numbers: set[str] = set()
        """The parts of the result that are not finite, and are Python's or NumPy's."""

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        outer, _running.call = _running.call, self
        try:
            self.result = function(*args, **kwargs)
            self.finished = True
        except AbortStep:
            pass
        finally:
            _running.call = outer

    def note_inputs(self, args: Any, kwargs: Any) -> None:
        if self.inputs is None:
            given = (leaf for _, leaf in leaves((args, kwargs), ""))
            self.inputs = [leaf for leaf in given if type(leaf) is Tensor and leaf.grad_fn is None]

    def tensors(self, watched: Watched, *, trains: bool) -> dict[str, Group]:
        """All that a check of the step counts."""
        groups: dict[str, Group] = {"loss": (["loss"] * len(self.losses), self.losses)}
        if self.scaler is not None and (scale := private.scale_of(self.scaler)) is not None:
            groups["scale"] = ["scale"], [scale]
        trained = watched.trained() if trains else {}
        if not trains or (self.finished and not (self.fills_gradients and trained["gradient"][0])):
            found = dict(self._countable_results())
            if trains and self.fills_gradients and watched.optimizers:
                # A step that has discarded its gradients, as a loss scaler does, may tell of their norm.
                found = {name: tensor for name, tensor in found.items() if tensor.numel() > 1}
            groups["result"] = list(found), list(found.values())
        groups["buffer"] = watched.buffers()
        return groups | trained

    def _countable_results(self) -> Iterator[tuple[str, Tensor]]:
        """What has left PyTorch, as through `item` or `numpy`, is brought back for the check if it is not finite."""
        for path, leaf in results_in(self.result, objects_deep=1):
            if isinstance(leaf, Tensor):
                if leaf.dtype in FORMATS and not leaf.is_meta:
                    yield f"result{path}", leaf
            elif (array := np.asarray(leaf)).dtype.char in NUMPY_CODES and not np.isfinite(array).all():
                self.numbers.add(f"result{path}")
                yield f"result{path}", from_numpy(array)


class _Running(threading.local):
    call: Call | None = None


_running = _Running()


def current_call() -> Call | None:
    return _running.call


# If the guarded function itself is compiled, the compiler is to take up the step and nothing of the guard.
uncompiled(Call.run, callees_too=False)
