"""Recognizes a model and a training step by what the ops do, since JAX marks no array as a weight."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsan._frontends.jax import ops
from tensorsan._frontends.jax.arrays import ArrayState, TrackedArray
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._trace.places import When
from tensorsan._trace.values import Value


class TrainingTracker:
    def __init__(self) -> None:
        self.went_non_finite = False
        """Whether a backward pass or an optimizer has had a non-finite result."""
        self.bad_gradients = 0
        """How many ops of a backward pass have had one."""
        self._passes = 0
        self._in_backward = self._has_optimizer = False

    @property
    def is_step(self) -> bool:
        """Whether the call trains. One that takes many gradients with no optimizer may be a sampler or a solver."""
        return self._has_optimizer or self._passes == 1

    def follow(
        self, primitive: str, operands: Sequence[TrackedArray], outputs: Sequence[Value], site: JaxPlace, when: When
    ) -> ArrayState:
        """Take note of an op. Returns the state that its results start from."""
        if site.transposed:
            self._passes += not self._in_backward
            self._in_backward = True
        elif site.differentiated and not site.recomputed:
            self._in_backward = False
        self._has_optimizer |= site.phase == "optimizer"
        self.went_non_finite |= when.phase != "forward" and not all(value.finite for value in outputs)
        self.bad_gradients += site.transposed and not all(value.finite for value in outputs)
        gradient = site.transposed or any(each.state.gradient for each in operands)
        learned = primitive in ops.LAYERS or site.differentiated or any(each.state.learned for each in operands)
        return ArrayState(learned=learned, gradient=gradient)
