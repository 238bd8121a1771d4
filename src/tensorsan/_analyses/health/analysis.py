"""Takes the health records of a run, and says each thing that they show once."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorsan._report import Finding, Note
from tensorsan._trace.records import Record
from tensorsan._trace.session import Analysis


@dataclass(frozen=True)
class HealthNews:
    """What has been learned since the last time of asking. It is false if that is nothing."""

    findings: tuple[Finding, ...] = ()
    warnings: tuple[Note, ...] = ()
    figures: dict[str, float] = field(default_factory=dict)
    """Those of the latest sampled update, for a tracker."""
    step: int | None = None
    """The step of the latest record."""
    harmful: bool = False
    """Whether one of the findings says that the weights are being harmed, so that the run should stop."""

    def __bool__(self) -> bool:
        return bool(self.findings or self.warnings or self.figures)


class Health(Analysis):
    def is_due(self, optimizer: int, updates: int) -> bool:
        """Whether to sample the next update of an optimizer that has made this many."""
        return updates < 4 or updates % 41 == 0

    def take(self, record: Record) -> None:
        pass

    def news(self) -> HealthNews:
        return HealthNews()
