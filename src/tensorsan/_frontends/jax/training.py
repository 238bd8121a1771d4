"""Tells a model and a training step by what the ops do, since JAX marks no array as a weight."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from tensorsan._analyses.blame.taints import Birth, Flag, Intent
from tensorsan._frontends.jax import ops
from tensorsan._frontends.jax.arrays import Held, Record
from tensorsan._frontends.jax.call_sites import Site
from tensorsan._trace.values import NAN, Event


class Training:
    def __init__(self) -> None:
        self.weights: set[Birth] = set()
        """The births of the bad inputs that are weights."""
        self._passes = 0
        self._in_backward = self._has_optimizer = False

    @property
    def is_step(self) -> bool:
        """Whether the call trains. One that takes many gradients with no optimizer may be a sampler or a solver."""
        return self._has_optimizer or self._passes == 1

    def mark(self, event: Event, primitive: str, operands: Sequence[Held], site: Site) -> Record:
        """Set what the event says of training. Returns what its results' records say of it."""
        if site.transposed:
            self._passes += not self._in_backward
            self._in_backward = True
        elif site.differentiated and not site.recomputed:
            self._in_backward = False
        self._has_optimizer |= site.phase == "optimizer"
        taints = [taint for value in event.inputs for taint in value.taints]
        gradient = site.transposed or any(held.record.gradient for held in operands)
        if gradient and event.rule.symbol in ("+", "-") and not site.differentiated:
            # An input that a gradient is added to is a weight.
            self.weights.update(s.birth for s in taints if s.birth.intent is Intent.INPUT and not s.computed)
        learned = primitive in ops.LAYERS or site.differentiated or any(held.record.learned for held in operands)
        # The blame allows no NaN as a mark beside weights, but these operands may be only data.
        marked = any(taint.birth.intent is Intent.SENTINEL and taint.kinds & NAN for taint in taints)
        event.learned, event.differentiated = learned and not marked, site.differentiated
        return Record(learned=learned, gradient=gradient)


def as_branch(flag: Flag) -> Flag:
    """A comparison of one number is an `if`, as in a line search or a sampler, even where a model made that number."""
    if flag.compared and flag.taint.learned and math.prod(flag.act.sample.shape) == 1:
        return flag._replace(taint=dataclasses.replace(flag.taint, learned=False))
    return flag
