"""What a comparison asks of whatever runs its two sides: processes, callables or model files."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from tensorsan._report import Report
from tensorsan._trace.results import Recording, ResultTape
from tensorsan._tracers.results import RECORDED
from tensorsan._unwatched import describe

WORDS = "float32", "float64", "eager", "cpu", "itself"


class RunFailedError(Exception):
    """Its text says how the run ended."""


class Runner(Protocol):
    def record(self, recording: Recording) -> Sequence[ResultTape]:
        """Run it once out of sight, and give the tape of each rank. Raises RunFailedError."""

    def trace(self, *, is_last: bool) -> Report:
        """Run it as `tensorsan run` would. Only the last run of all is seen, and leaves its effects."""


def without_recorded_gaps(report: Report) -> Report:
    """A trace lists JAX and ONNX Runtime as unchecked, but a comparison has recorded them."""
    recorded = {"the whole program", "the call", *(describe(library)[0] for library in RECORDED)}
    return dataclasses.replace(report, unchecked=tuple(each for each in report.unchecked if each.what not in recorded))
