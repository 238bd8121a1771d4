"""Ends a training loop that has no optimizer after a number of steps, which it finds from the backward passes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from tensorsan._census.sketch import sketch
from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.autograd_nodes import leaves_of
from tensorsan._frontends.torch.patches import Patch, Patches, Watch


def end_loop_after(steps: int, ending: type[SystemExit], subject: Any) -> Callable[[], None]:
    """Raises `ending` at the first backward pass of the next step, since only that shows that an update is whole.

    `subject` is a frontend's part that has a `session` and a `paused`. Returns a function that lifts the limit.
    """
    limit = _StepLimit(steps, ending)

    def find() -> Any:
        return None if limit.has_optimizer else subject

    made = (
        Patch("torch.optim", f"Optimizer.{name}", limit.optimizer_made, find) for name in ("__init__", "__setstate__")
    )
    patches = Patches([Patch(*private.BACKWARD, limit.backward, find), *made])
    patches.acquire()
    return patches.release


class _StepLimit:
    """A pass belongs to the step of the one before it if it adds to its gradients, and no weight has changed since."""

    def __init__(self, steps: int, ending: type[SystemExit]) -> None:
        self._steps_left, self._ending = steps, ending
        self.has_optimizer = False
        self._left: list[tuple[weakref.ref[Tensor], list[int]]] = []
        """The leaves of the last pass, as it left them."""

    def optimizer_made(self, /, *args: Any, **kwargs: Any) -> Watch:
        self.has_optimizer = True
        yield

    def backward(self, subject: Any, frame: FrameType, roots: Any, *args: Any, **kwargs: Any) -> Watch:
        if private.running_node() is not None or private.is_inner_derivative(args, kwargs):
            yield
            return
        leaves = list(leaves_of(roots)) if kwargs.get("accumulate_grad") else []
        with subject.paused():
            self._steps_left -= not self._adds_to_last(leaves)
        if self._steps_left < 0:
            raise self._ending
        yield
        with subject.paused():
            self._left = [(weakref.ref(leaf), _bits_of(leaf)) for leaf in leaves]

    def _adds_to_last(self, leaves: list[Tensor]) -> bool:
        ids = set(map(id, leaves))
        shared = [(leaf, bits) for each, bits in self._left if (leaf := each()) is not None and id(leaf) in ids]
        return bool(shared) and all(_bits_of(leaf) == bits for leaf, bits in shared)


def _bits_of(leaf: Tensor) -> list[int]:
    """A write through `data` changes no version, so only the values show it."""
    with private.unobserved():
        parts = [part for each in (leaf, leaf.grad) if each is not None for part in private.dense_parts(each) or ()]
        return [int(sketch(part.detach())["fingerprint"]) for part in parts]
