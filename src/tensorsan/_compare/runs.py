"""Starts the runs of a comparison, and keeps the account of them: their number, their cost and what they missed."""

from __future__ import annotations

import time

from tensorsan._compare.progress import RunCounter
from tensorsan._compare.ranks import Tapes
from tensorsan._compare.runner import RunFailedError, Runner
from tensorsan._report import Report, Unchecked
from tensorsan._report.comparison import Comparison
from tensorsan._trace.results import DoesNotFitError, Recording, ResultTape


class Runs:
    def __init__(self, program: Runner, reference: Runner | None, counter: RunCounter) -> None:
        self.program, self.reference, self.counter = program, reference, counter
        self.gaps: dict[Unchecked, None] = {}
        self.failed: Runner | None = None
        self.gave_nan = self.reference_may_have_nan = False
        self._shadow: tuple[str | None, int | None, float | None] = None, None, None
        self._last_seconds: float | None = None

    def record(self, runner: Runner, recording: Recording, doing: str) -> Tapes:
        self.counter.begin(doing)
        start = time.monotonic()
        try:
            tapes = runner.record(recording) or [ResultTape()]
        except RunFailedError:
            self.failed = runner
            raise
        if failure := next((tape.failure for tape in tapes if tape.failure), None):
            raise DoesNotFitError(failure)
        self.gaps |= dict.fromkeys(gap for tape in tapes for gap in tape.gaps)
        if any(map(_has_only_bad_gradients, tapes)):
            self.gaps[
                Unchecked("the gradients", "they were not finite in any step, as when a loss scaler skips them all")
            ] = None
        self.gave_nan |= any(_gave_out(tape, "nan") for tape in tapes)
        if runner is self.reference:
            self.reference_may_have_nan |= any(_has_nan(tape) or _gave_out(tape, "inf") for tape in tapes)
        elif recording.shadow and not self._shadow[0]:
            self._shadow = recording.shadow, max(tape.shadow_bytes for tape in tapes), time.monotonic() - start
        return tapes

    def trace_reference(self) -> Report:
        assert self.reference is not None
        self.counter.begin("looking for a NaN in the reference")
        return self.reference.trace(is_last=False)

    def run_unchanged(self) -> Report:
        self.counter.runs += 1
        start = time.monotonic()
        report = self.program.trace(is_last=True)
        self._last_seconds = time.monotonic() - start
        return report

    def account(self, against: str) -> Comparison:
        shadow, size, seconds = self._shadow
        return Comparison(
            against,
            self.counter.runs,
            shadow=shadow,
            shadow_bytes=size,
            shadow_seconds=seconds,
            plain_seconds=self._last_seconds,
        )


def _has_nan(tape: ResultTape) -> bool:
    return bool(len(tape.sketches) and tape.sketches["nan"].any())


def _gave_out(tape: ResultTape, kind: str) -> bool:
    values = (each for each in tape.outputs if each.kind == "value" and each.result >= 0)
    return any(tape.sketches[kind][tape.results[each.result].sketch] for each in values)


def _has_only_bad_gradients(tape: ResultTape) -> bool:
    """Whether no step had all of its gradients finite."""
    bad: dict[int, bool] = {}
    for each in (each for each in tape.outputs if each.kind == "gradient"):
        sketch = tape.sketches[each.sketches[0]]
        bad[each.when.step] = bad.get(each.when.step, False) or bool(sketch["nan"] + sketch["inf"])
    return bool(bad) and all(bad.values())
