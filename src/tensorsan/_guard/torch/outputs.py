"""Warns of non-finite values that a step's check cannot see: in the model's outputs and choices, or clipped away."""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook

from tensorsan._census import Counts
from tensorsan._frontends.torch.leaves import leaves
from tensorsan._guard.torch.logits import logits_among
from tensorsan._guard.torch.private import as_plain
from tensorsan._guard.torch.probe import CountQueue, is_plain
from tensorsan._guard.torch.step_check import Verdict
from tensorsan._invocation import tracer
from tensorsan._log import log
from tensorsan._render import phrases
from tensorsan._trace.patterns import ignore_blocks
from tensorsan._trace.places import Place, line_of

_NOT_FINITE = "%s in the %s at %s, before step %d. The guard says this once for each line. Use %s to find the origin."
_UNREAD = (
    "The guard cannot read all outputs and choices of the model at %s, since %s. A NaN there is found only if it "
    "reaches the loss or a guarded function's result. The guard says this once."
)
_RECENT_STEPS = 8
"""A line that has called the model in one of these is part of training. A GAN's two updates take turns."""

_Line = tuple[Place, bool]
"""Where the model is called, and whether with gradients."""
_Describe = Callable[[str, Counts], str]
"""The words for a tensor of this name that is not finite. There are none for a mask."""


@dataclasses.dataclass
class Outcome:
    """Of a step. The warnings of its calls wait for it."""

    verdict: Verdict | None = None


@dataclasses.dataclass
class Reading:
    """One call of the model, or of `clip_grad_value_`. It keeps no tensor."""

    outputs: Outputs
    place: Place
    step: int
    outcome: Outcome
    has_graph: bool
    is_evaluation: bool
    is_part_of_step: bool
    is_usual: bool = True
    """Whether its line is known to train, or ran before the last update too, as one that makes pseudo-labels does."""
    is_reached: bool = False
    """Whether a gradient has come to its output."""
    found: str = ""

    def read_choice(self, op: str, scores: Tensor) -> None:
        self.outputs.count(self, scores, _in_choice, op)

    def read_output(self, output: object) -> None:
        found = [(path, leaf) for path, leaf in leaves(output, "output") if isinstance(leaf, Tensor)]
        # A language model's logits take gigabytes, and reading them would be most of the guard's cost.
        covered = logits_among([leaf for _, leaf in found]) if self.is_part_of_step and self.is_usual else ()
        for path, leaf in found:
            if id(leaf) not in covered:
                self.outputs.count(self, leaf, _in_output, path)
            if leaf.grad_fn is not None and self._is_in_doubt:
                leaf.register_hook(unserializable_hook(functools.partial(self.outputs.reached, self)))  # type: ignore[no-untyped-call]
        # No step may follow an evaluation, to bring its counts in.
        self.outputs.tell(wait=self.is_evaluation and not self.has_graph and self.outcome.verdict is not None)

    def read_results(self, returned: Sequence[tuple[str | None, Tensor]], why_unread: str | None) -> None:
        for op, tensor in returned:
            self.outputs.count(self, tensor, _in_choice if op else _in_output, op or "output")
        if why_unread:
            self.leave_unread(why_unread)
        self.outputs.tell()

    def leave_unread(self, why: str) -> None:
        if not ignore_blocks.here.depth and self.outputs.is_news(why):
            log.warning(_UNREAD, phrases.place(*line_of(self.place)) or "?", why)

    @property
    def _is_in_doubt(self) -> bool:
        return self.outcome.verdict is None and not (self.is_part_of_step and self.is_usual)

    @property
    def is_covered(self) -> bool:
        """Whether the step's fault, or the loss scaler's skip, has told of it."""
        least = Verdict.OVERFLOW if self.has_graph else Verdict.DOUBT
        return self.is_part_of_step and (self.outcome.verdict or Verdict.HEALTHY) >= least


class Outputs:
    """The counts are queued behind each call, and collected when they are in."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queue: CountQueue[tuple[Reading, _Describe, str]] = CountQueue()
        self._untold: dict[tuple[Place, int], Reading] = {}
        self._warned: set[str] = set()
        self._outcome = Outcome()
        """Of the step under way, for the calls outside a guarded function."""
        self._lines: set[_Line] = set()
        self._recent: collections.deque[set[_Line]] = collections.deque(maxlen=_RECENT_STEPS)
        self._usual: weakref.WeakKeyDictionary[Optimizer, set[_Line]] = weakref.WeakKeyDictionary()
        """Those before each optimizer's last update."""
        self._trained: set[_Line] = set()

    def begin(
        self, place: Place, step: int, outcome: Outcome | None, module: Module | None = None, *, trains: bool
    ) -> Reading:
        """`outcome` is that of the guarded function that makes the call. `trains` says that updates may follow.

        A call in a compiled graph has no `module`, and is an evaluation.
        """
        has_graph, training = module is not None and torch.is_grad_enabled(), module is not None and module.training
        is_part = is_usual = True
        if outcome is None:
            self._lines.add(line := (place, has_graph))
            is_usual = line in self._trained or any(line in lines for lines in list(self._usual.values()))
            is_first = not self._recent and (has_graph or training)
            is_part = is_first or any(line in lines for lines in tuple(self._recent))
            waits = trains and (is_part or (has_graph and training))
            outcome = self._outcome if waits else Outcome(Verdict.HEALTHY)
        return Reading(self, place, step, outcome, has_graph, not training, is_part, is_usual)

    def reached(self, reading: Reading, gradient: Tensor | None) -> None:
        reading.is_part_of_step = reading.is_reached = True
        self._trained.add((reading.place, reading.has_graph))

    def leave_out(self, reading: Reading) -> None:
        """The call has proved to be an evaluation, and so is the next from its line."""
        self._lines.discard((reading.place, reading.has_graph))

    def read_clipped(
        self, gradients: Sequence[tuple[str, Tensor]], at: Place, step: int, outcome: Outcome | None
    ) -> None:
        reading = Reading(
            self, at, step, outcome or self._outcome, has_graph=True, is_evaluation=False, is_part_of_step=True
        )
        for name, gradient in gradients:
            self.count(reading, gradient, _in_clipped, name)

    def count(self, reading: Reading, tensor: Tensor, describe: _Describe, name: str) -> None:
        if not ignore_blocks.here.depth and is_plain(tensor := as_plain(tensor)):
            with self._lock:
                self._queue.put(tensor, (reading, describe, name))

    def end_step(self, verdict: Verdict, optimizer: Optimizer | None = None) -> None:
        """`optimizer` is the one that has made the update."""
        with self._lock:
            if optimizer is not None:
                self._usual[optimizer] = self._lines
            self._outcome.verdict, self._outcome = verdict, Outcome()
            self._recent.append(self._lines)
            self._lines = set()
        self.tell()

    def is_news(self, subject: str) -> bool:
        """True only the first time."""
        is_news = subject not in self._warned
        self._warned.add(subject)
        return is_news

    def flush(self) -> None:
        """No step follows."""
        self.end_step(Verdict.HEALTHY)
        self.tell(wait=True)

    def tell(self, *, wait: bool = False) -> None:
        with self._lock:
            for (reading, describe, name), counts in self._queue.take(wait=wait):
                if counts.first_bad >= 0 and not reading.found and (found := describe(name, counts)):
                    reading.found = found
                    self._untold.setdefault((reading.place, id(reading.outcome)), reading)
            ready = [key for key, reading in self._untold.items() if reading.outcome.verdict is not None]
            for reading in map(self._untold.pop, ready):
                if not reading.is_covered and self.is_news(line := phrases.place(*line_of(reading.place))):
                    call = "evaluation" if reading.is_evaluation else "call"
                    log.warning(_NOT_FINITE, reading.found, call, line or "?", reading.step, tracer())


def _in_output(path: str, counts: Counts) -> str:
    """A -Inf is nearly always a mask."""
    return f"The model's {path} holds {'NaN' if counts.nan else 'Inf'}" if counts.nan or counts.posinf else ""


def _in_choice(op: str, counts: Counts) -> str:
    """A score of either infinity is a mask."""
    return f"A NaN decides the model's {op}" if counts.nan else ""


def _in_clipped(weight: str, counts: Counts) -> str:
    """A NaN stays, for the step's check to find."""
    return f"An Inf in the gradient of {weight} is cut off" if counts.posinf or counts.neginf else ""
