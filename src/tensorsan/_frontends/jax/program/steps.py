"""Counts a program's training steps. JAX marks none, so each backward pass is taken for one."""

from __future__ import annotations

from typing import Any

from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.call_sites import is_optimizers
from tensorsan._frontends.jax.program.summaries import Summary

_CALLS_TO_AN_OPTIMIZER = 4
"""An optimizer that is not jitted is looked for among this many calls after a backward pass."""


class StepCounter:
    def __init__(self) -> None:
        self.step = 0
        """The number of the step that the latest call belongs to."""
        self.passes = 0
        self.has_optimizer = self.ran_layers = False
        self._calls_since_backward: int | None = None

    def follow(self, summary: Summary, source: Any) -> None:
        around = private.transformations_of(source)
        transposed = "transpose" in around
        if not transposed and (summary.differentiates or "jvp" in around) and self._calls_since_backward is not None:
            self.step, self._calls_since_backward = self.passes, None
        if transposed or summary.transposes:
            self.passes, self._calls_since_backward = self.step + 1, 0
        elif self._calls_since_backward is not None:
            self._calls_since_backward += 1
            if not self.has_optimizer and self._calls_since_backward <= _CALLS_TO_AN_OPTIMIZER:
                self.has_optimizer = is_optimizers(private.stack_of(source))
        self.has_optimizer |= summary.optimizes and self.passes > 0
        self.ran_layers |= summary.has_layers
