"""Counts a step's tensors once, and lists those that are not finite."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from tensorsan._census import Counts
from tensorsan._guard.torch.probe import Probe

_MAX_ABS, _FIRST_BAD = attrgetter("max_abs"), attrgetter("first_bad")

Group = tuple[Sequence[str], Sequence[Tensor]]
"""Names, and their tensors."""


class Bad(NamedTuple):
    kind: str
    """One of loss, gradient, weight, buffer, result, and state, which is an optimizer's."""
    name: str
    tensor: Tensor
    counts: Counts

    @property
    def label(self) -> str:
        return f"{self.name}.grad" if self.kind == "gradient" else self.name


class Verdict(enum.IntEnum):
    """The worst of all ranks' verdicts holds for each."""

    HEALTHY = 0
    OVERFLOW = 1
    """Only gradients are bad, and a loss scaler will skip the step."""
    DOUBT = 2
    """A buffer or a result is not finite, which a mask is too. The replay decides."""
    FAULT = 3
    HARMED = 4
    """The weights are bad already."""


class StepCheck:
    def __init__(self, probe: Probe, groups: dict[str, Group]) -> None:
        self.probe = probe
        self.peaks: dict[str, tuple[Sequence[str], Sequence[float]]] = {}
        """For each kind: the names, and their largest finite magnitudes."""
        self.bad: list[Bad] = []
        others = {kind: group for kind, group in groups.items() if kind != "weight"}
        weights = groups.get("weight", ((), ()))
        self._groups = {**others, "weight": weights}
        tensors: list[Tensor] = []
        for _, group in others.values():
            tensors += group
        probe.start(tensors, weights[1])

    def finish(self) -> StepCheck:
        """Wait for the counts, unless they are in."""
        groups, self._groups = self._groups, {}
        counts = self.probe.finish() if groups else None
        if not counts:
            return self
        peaks = tuple(map(_MAX_ABS, counts))
        start, clean = 0, max(map(_FIRST_BAD, counts)) < 0
        for kind, (names, tensors) in groups.items():
            stop = start + len(tensors)
            self.peaks[kind] = names, peaks[start:stop]
            if not clean:
                own = zip(names, tensors, counts[start:stop], strict=True)
                self.bad += [Bad(kind, name, tensor, found) for name, tensor, found in own if found.first_bad >= 0]
            start = stop
        if not clean:
            self.peaks = {kind: (names, self._with_bad(kind, names, row)) for kind, (names, row) in self.peaks.items()}
        return self

    def _with_bad(self, kind: str, names: Sequence[str], peaks: Sequence[float]) -> list[float]:
        spoilt = {bad.name: float("nan" if bad.counts.nan else "inf") for bad in self.bad if bad.kind == kind}
        return [spoilt.get(name, peak) for name, peak in zip(names, peaks, strict=True)]
