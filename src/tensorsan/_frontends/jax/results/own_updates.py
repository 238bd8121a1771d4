"""Counts the steps of a program that updates its weights by its own code, and not with Optax."""

from __future__ import annotations

import gc
import sys
from types import FunctionType

from tensorsan._frontends.jax.call_sites import JaxPlace


class OwnUpdates:
    """A step is a backward pass, then plain code that uses the gradient, then a forward pass on what came of that."""

    def __init__(self) -> None:
        self.steps = 0
        self._has_gradient = self._has_updated = False
        self._has_optimizer: bool | None = None

    def note(self, site: JaxPlace, *, uses_gradient: bool) -> None:
        if site.transposed:
            self._has_gradient = True
        elif not uses_gradient or site.recomputed:
            return
        elif not site.differentiated:
            self._has_updated |= self._has_gradient
        elif self._has_updated:
            self._has_gradient = self._has_updated = False
            if self._has_optimizer is None:
                self._has_optimizer = _has_optimizer()
            # Beside an optimizer this is an inner loop, as of adversarial training.
            self.steps += not self._has_optimizer


def _has_optimizer() -> bool:
    optax = sys.modules.get("optax")
    if optax is None:
        return False
    heap = gc.get_objects()
    # Optax makes a few itself, as default arguments.
    own = (each for each in heap if type(each) is FunctionType and str(each.__module__).startswith("optax."))
    made = {id(item) for each in own for item in (*(each.__defaults__ or ()), *(each.__kwdefaults__ or {}).values())}
    return any(issubclass(type(each), optax.GradientTransformation) and id(each) not in made for each in heap)
