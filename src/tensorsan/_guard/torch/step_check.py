"""Counts a step's tensors once, and lists those that are not finite."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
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
    """One of loss, gradient, weight, buffer, result, norm (of clipping), and state, which is an optimizer's."""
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
    def __init__(self, probe: Probe, groups: dict[str, Group], limits: Mapping[str, float] | None = None) -> None:
        """`limits` are magnitudes, by kind, above which the alarm is set as it is for a NaN."""
        self.probe = probe
        self._limits = limits = {kind: limit for kind, limit in (limits or {}).items() if kind in groups}
        self.peaks: dict[str, tuple[Sequence[str], Sequence[float]]] = {}
        """For each kind: the names, and their largest finite magnitudes."""
        self.bad: list[Bad] = []
        others = {kind: groups[kind] for kind in (*limits, *groups) if kind != "weight"}
        self._order = list(groups)
        weights = groups.get("weight", ((), ()))
        self._groups = others | ({"weight": weights} if "weight" in groups else {})
        tensors: list[Tensor] = []
        for _, group in others.values():
            tensors += group
        probe.start(tensors, weights[1], [(len(groups[kind][1]), limit) for kind, limit in limits.items()])

    @property
    def is_alarming(self) -> bool:
        """Wait, and say whether any value is not finite, or is above its limit."""
        peaks = self.finish().peaks
        return bool(self.bad) or any(
            max(peaks[kind][1], default=0.0) > limit for kind, limit in self._limits.items() if kind in peaks
        )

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
            self.bad.sort(key=lambda bad: (bad.kind == "weight", self._order.index(bad.kind)))
            self.peaks = {kind: (names, self._with_bad(kind, names, row)) for kind, (names, row) in self.peaks.items()}
        return self

    def _with_bad(self, kind: str, names: Sequence[str], peaks: Sequence[float]) -> list[float]:
        spoilt = {bad.name: float("nan" if bad.counts.nan else "inf") for bad in self.bad if bad.kind == kind}
        return [spoilt.get(name, peak) for name, peak in zip(names, peaks, strict=True)]
