"""The backward passes and optimizer steps inside a CUDA graph, which each replay takes again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from tensorsan._census import Counts
from tensorsan._frontends.torch.graph_memory import At
from tensorsan._frontends.torch.graph_replays import Event, Replay
from tensorsan._frontends.torch.names import outermost, weight_names
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._trace.places import When
from tensorsan._trace.records import Backward, LayerPeaks, ScalerStep, Step, UseKind


class CapturedTraining:
    """Its events refer to no tensor and no optimizer, which a graph must not keep alive."""

    def __init__(self, entries: list[PendingOp | Event]) -> None:
        self.steps = self.passes = 0
        self.events: list[Event] = []
        self._entries = entries
        self._whens: dict[When, When] = {}

    def now(self, when: When) -> When:
        """With steps counted from the start of the graph."""
        when = when._replace(step=self.steps)
        return self._whens.setdefault(when, when)

    def backward(self, roots: Sequence[TensorValue], at: At, *, scaled: bool) -> None:
        place, when, number = at[0], self.now(at[1]), self.passes

        def began(replay: Replay) -> None:
            at = replay.at(place, when)
            for root in map(replay.value, roots):
                # A non-finite loss that is not unfolded was judged in an earlier replay.
                if root.counted and (root.finite or replay.is_unfolded):
                    replay.pending.session.emit(Backward(root, *at, scaled, at[1].step or replay.passes + number))

        self.passes += 1
        self._add(began)

    def stepped(
        self,
        optimizer: object,
        weights: Sequence[Tensor],
        modules: Iterable[torch.nn.Module],
        values_of: Callable[[Tensor], list[TensorValue]],
        at: At,
    ) -> None:
        place, when, number = at[0], self.now(at[1]), None if optimizer is None else id(optimizer)
        names = weight_names(weights, outermost(list(modules)))
        updated = [(name, value) for name, weight in zip(names, weights, strict=True) for value in values_of(weight)]
        grads = [(name, weight.grad) for name, weight in zip(names, weights, strict=True)]
        gradients = [(name, value) for name, grad in grads if grad is not None for value in values_of(grad)]

        def took_step(replay: Replay) -> None:
            at, session = replay.at(place, when), replay.pending.session
            if replay.is_unfolded:
                bad = [value for _, each in updated if (value := replay.value(each)).bad]
                replay.pending.use(UseKind.STATE, bad, "in the weights after an optimizer step", at, "weight")
            counted = _counted(replay, updated)
            session.emit(Step(at[1], number, max((each.max_abs for _, each in counted), default=0.0), not updated))
            for kind, found in (("weight", counted), ("gradient", _counted(replay, gradients))):
                session.emit(LayerPeaks(kind, at[1].step, [name for name, _ in found], [_peak(c) for _, c in found]))

        self.steps += 1
        self._add(took_step)

    def scaler_stepped(self, optimizer: object, at: At) -> None:
        place, when, number = at[0], at[1]._replace(step=max(self.steps - 1, 0)), id(optimizer)
        self._add(lambda replay: replay.pending.session.emit(ScalerStep(number, *replay.at(place, when))))

    def _add(self, event: Event) -> None:
        self._entries.append(event)
        self.events.append(event)


def _counted(replay: Replay, values: list[tuple[str, TensorValue]]) -> list[tuple[str, Counts]]:
    return [(name, counts) for name, value in values if (counts := replay.results.counts(value.source or value))]


def _peak(counts: Counts) -> float:
    return math.nan if counts.nan else math.inf if counts.bad else counts.max_abs
