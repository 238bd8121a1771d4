"""The backward passes whose gradients go into one update, and what they have measured."""

from __future__ import annotations

import math
import weakref

import torch
from torch import Tensor
from torch.optim import Optimizer

from tensorsan._analyses.spikes import Figures
from tensorsan._guard.machine import Event, Machine, State
from tensorsan._guard.torch.private import local_part
from tensorsan._guard.torch.snapshot import BufferCopy
from tensorsan._log import log
from tensorsan._trace.places import Place
from tensorsan._trace.thresholds import SKIPS_OF_A_COLLAPSE

# Where a collapse takes the usual loss scale.
_LEAST_SCALE = 2.0 ** (16 - SKIPS_OF_A_COLLAPSE)
_MOST_NORMS = 1024
_NEW_WINDOW = (
    "Step %d updates the weights with the %d calls since the fault. The guard cannot tell where the bad window "
    "ended, and takes it that the loop left out that window's update."
)


class Window:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.calls = 0
        """The calls so far that ran a backward pass."""
        self.overflowed = False
        self.overflows_in_a_row = 0
        self.buffers: BufferCopy | None = None
        """As they were before its first call."""
        self.held: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """The optimizers whose update for this dropped window has been held back."""
        self.may_be_left = False
        """Whether the loop has learnt of the drop, and so may leave out this window's update."""
        self._lengths: set[int] = set()
        """The numbers of calls that updates have had."""
        self._calls_in_doubt = 0
        """Those of a dropped window of unknown length, to which the calls since may belong."""
        self.losses: list[float] = []
        self.gradient: float | None = None
        """The largest magnitude at the last check, without the loss scale."""
        self.norm: float | None = None
        self.unread_norms: list[Tensor] = []
        self.has_alarmed = False
        """Whether any rank's check saw a value that is not finite, or is above its limit."""
        self.has_spiked = self._has_given_figures = False
        self._clipped_at: Place | None = None

    @property
    def is_healthy(self) -> bool:
        return not (self.machine.dropped or self.overflowed or self.has_spiked)

    def enter(self) -> None:
        """A call begins. A loop that got None may have left out the update, so a dropped window also ends by length."""
        if not self.calls or 0 < max(self._lengths, default=0) <= self.calls:
            self.forget_drop()
        elif self._may_have_ended():
            # The gradients from here on are kept, until the update shows whose they are.
            self._calls_in_doubt = self.calls
            self.forget_drop()
        self.may_be_left = False

    def resume_drop(self, *, in_function: bool) -> bool:
        """An update begins. Returns whether it proves to be that of a dropped window, which `enter` had ended.

        The loop cannot have left out an update that the function makes. Otherwise the number of calls decides.
        """
        dropped, since = self._calls_in_doubt, self.calls
        is_rest = since not in self._lengths and (since < dropped or dropped + since in self._lengths)
        if self.machine.dropped or not dropped or not (in_function or is_rest):
            return False
        self.machine.on(Event.SAME_WINDOW)
        self.overflowed = False
        return True

    def add_call(self) -> None:
        self.calls += 1
        self.machine.on(Event.BACKWARD)

    def add_norm(self, norm: Tensor, place: Place) -> None:
        """The program has clipped gradients that had this norm."""
        self.unread_norms = [*self.unread_norms[-_MOST_NORMS:], local_part(norm.detach())]
        self._clipped_at = place

    def holds(self, optimizer: Optimizer) -> bool:
        """A dropped window costs each optimizer one update, even if the guarded function is never called again."""
        if optimizer in self.held:
            self.forget_drop()
        return self.machine.dropped

    def forget_drop(self) -> None:
        if self.machine.dropped:
            self.machine.on(Event.NEXT_WINDOW)
            self.calls = 0
            self.held.clear()
            self._clear_figures()

    def close(self) -> None:
        """An update was made, or held back."""
        if not self.machine.dropped and self._calls_in_doubt:
            log.warning(_NEW_WINDOW, self.machine.step, self.calls)
        elif not self.machine.dropped and self.calls:
            self._lengths.add(self.calls)
        if self.calls:
            self.overflows_in_a_row = self.overflows_in_a_row + 1 if self.overflowed else 0
        self.machine.on(Event.UPDATE)
        self.calls, self._calls_in_doubt, self.overflowed = 0, 0, False
        self._clear_figures()

    def drop(self, *, call_failed: bool) -> None:
        """A call that failed with an error has not been counted yet."""
        self.machine.on(Event.DROP)
        self.overflowed, self.may_be_left, self._calls_in_doubt = False, False, 0
        self.calls += call_failed and bool(self.calls or self._lengths)

    def has_collapsed(self, scale: float) -> bool:
        """Whether one more overflow shows that no scale will help."""
        return self.overflows_in_a_row + 1 >= SKIPS_OF_A_COLLAPSE or scale < _LEAST_SCALE

    def take_figures(self) -> Figures | None:
        """Once for each update. There are none for a step that the loss scaler skips."""
        if self._has_given_figures or self.gradient is None or self.overflowed:
            return None
        self._has_given_figures = True
        return Figures(sum(self.losses) / len(self.losses) if self.losses else None, self.gradient, self.norm)

    def overflowed_norm(self, largest_gradient: float) -> tuple[float, Place] | None:
        """A norm that came after the last check is waited for only if the gradients were large enough to overflow."""
        if self._clipped_at is None:
            return None
        late = [norm for norm in self.unread_norms if _may_overflow(norm, largest_gradient)]
        norms = (*(float(norm.max()) for norm in late), self.norm)
        return (math.inf, self._clipped_at) if math.inf in norms else None

    def _may_have_ended(self) -> bool:
        """Whether the call that was dropped may have been the last of its window, whose update the loop left out."""
        is_length = not self._lengths or self.calls in self._lengths
        return self.may_be_left and is_length and self.machine.state is State.DROPPING

    def _clear_figures(self) -> None:
        self.losses, self.unread_norms = [], []
        self.gradient = self.norm = self._clipped_at = None
        self.has_alarmed = self.has_spiked = self._has_given_figures = False


def _may_overflow(norm: Tensor, largest_gradient: float) -> bool:
    """Squares are summed in float32 at least, and no model has 2**40 weights."""
    return largest_gradient * 2.0**20 > min(torch.finfo(norm.dtype).max, 2.0**64)
