"""Runs the conversion, judges it, and chooses what to keep in float32."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from tensorsan._analyses.ranges import MARGIN
from tensorsan._headroom.progress import Progress
from tensorsan._headroom.search import fewest
from tensorsan._headroom.subject import Keep, Subject, error_of, is_finite
from tensorsan._render import phrases
from tensorsan._report import Finding, Note, Origin, Report, Symptom, Unchecked
from tensorsan._report.comparison import Difference
from tensorsan._report.headroom import Headroom

_T = TypeVar("_T")
_NOTHING: Keep = frozenset()
_TOLERANCES = {"float16": 0.01, "bfloat16": 0.05}
_TOLERANCE_OF_FLOAT8 = 0.2
_HOLD_OUT_EVERY = 4
_MOST_PASSES = 3
_LOST_PRECISION = "lost_precision"
_MUCH_FLUSHED = 0.05
# A search gets fewer runs of a larger model. A limit in seconds would make its answer depend on the machine.
_LEAST_TRIALS, _MOST_TRIALS, _LAYERS_PER_SEARCH = 30, 100, 50_000


class Trial(NamedTuple):
    report: Report
    error: float

    def within(self, tolerance: float) -> bool:
        return self.error <= tolerance and not self.report.findings


def assess(subject: Subject) -> Report:
    return _Assessment(subject).report()


class _Assessment:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._format = subject, subject.ranges.format
        self._tolerance = _TOLERANCES.get(self._format.name, _TOLERANCE_OF_FLOAT8)
        self._all = range(len(subject.batches))
        self._progress = Progress()
        self._references = []
        for batch in self._all:
            self._progress(f"measuring batch {batch + 1} of {len(self._all)} in float32")
            self._references.append(subject.measure(batch))
        self._trial = functools.cache(self._run)
        self._notes: list[Note] = []

    def report(self) -> Report:
        failing = self._failing(_NOTHING, self._all)
        plain = [self._trial(batch, _NOTHING) for batch in self._all]
        suspects = [batch for batch in self._all if not all(map(is_finite, self._references[batch]))]
        if fault := self._fault_in_float32((*suspects, *failing[:1])):
            return fault
        keep, held_out = self._choose()
        if unmended := self._failing(keep, self._all):
            if fault := self._fault_in_float32(unmended):
                return fault
            self._notes.append(Note("no set was found whose staying in float32 makes the conversion right"))
            held_out = ()
        findings = _first_of_each_origin(finding for trial in plain for finding in trial.report.findings)
        plain_error = max(trial.error for trial in plain)
        if failing and not findings:
            findings = (self._inexact(keep, max(failing, key=lambda batch: plain[batch].error)),)
        ended = [trial.report for trial in plain if math.isfinite(trial.error) or not trial.report.findings]
        report = Report(
            findings=findings,
            warnings=_distinct((*self._notes, *self._warnings_of(plain, keep))),
            ignored=plain[0].report.ignored,
            unchecked=_distinct((*(part for each in ended for part in each.unchecked), *self._subject.unchecked())),
        )
        if not any(output.size for outputs in self._references for output in outputs):
            nothing = Unchecked("the model's result", "it holds no value to compare with float32")
            report = dataclasses.replace(report, unchecked=(*report.unchecked, nothing))
        error = max(self._trial(batch, keep).error for batch in held_out or self._all)
        return self._with_headroom(report, keep, error, plain_error, len(held_out))

    def _warnings_of(self, plain: Sequence[Trial], keep: Keep) -> Iterator[Note]:
        """A warning that goes away once the parts are kept is marked as being about the full conversion."""
        lasting = {note for batch in self._all for note in self._trial(batch, keep).report.warnings}
        for note in (note for trial in plain for note in trial.report.warnings):
            yield note if note in lasting else dataclasses.replace(note, what=f"with everything converted, {note.what}")

    def _failing(self, keep: Keep, batches: Sequence[int]) -> list[int]:
        failing = []
        for batch in batches:
            self._progress(f"running batch {batch + 1} of {len(self._all)} in {self._format.name}")
            if not self._trial(batch, keep).within(self._tolerance):
                failing.append(batch)
        return failing

    def _fault_in_float32(self, batches: Iterable[int]) -> Report | None:
        """The report of the first batch that fails in float32 too, for which the conversion is not to blame."""
        for batch in dict.fromkeys(batches):
            if (as_it_is := self._subject.run(batch, None).report).findings:
                note = Note(f"the model fails in float32 already, on batch {batch + 1}; mend that first")
                return self._with_headroom(dataclasses.replace(as_it_is, warnings=(note, *as_it_is.warnings)))
        return None

    def _choose(self) -> tuple[Keep, Sequence[int]]:
        """The parts to keep, and the batches that had no say in it."""
        held_out = self._all[::-_HOLD_OUT_EVERY] if len(self._all) > 1 else ()
        fitted = [batch for batch in self._all if batch not in held_out]
        keep = self._mended(self._subject.without_margin(fitted), fitted)
        if self._failing(keep, held_out):
            self._notes.append(Note("the first choice failed on the held-out batches, so all were used; give more"))
            keep, held_out = self._mended(keep | self._subject.without_margin(self._all), self._all), ()
        return keep, held_out

    def _mended(self, keep: Keep, batches: Sequence[int]) -> Keep:
        """Magnitudes show neither underflow nor lost precision. What those need is found by trials."""
        for _ in range(_MOST_PASSES):
            before = keep
            errors = {batch: self._trial(batch, keep).error for batch in self._failing(keep, batches)}
            # What mends the worst batch mostly mends the others.
            for batch in sorted(errors, key=errors.__getitem__, reverse=True):
                if self._failing(keep, [batch]):
                    keep |= self._search(batch, keep)
            if keep == before:
                break
        return keep

    def _search(self, batch: int, keep: Keep) -> Keep:
        subject, tiers, numbers = self._subject, self._suspects(batch, keep), itertools.count(1)
        trials = min(_MOST_TRIALS, max(_LEAST_TRIALS, _LAYERS_PER_SEARCH // (len(subject.ranges.layers()) or 1)))

        def suffices(more: Keep) -> bool:
            doing = f"searching on batch {batch + 1}, run {next(numbers)} of at most {trials}"
            self._progress(f"{doing}, with {phrases.count(len(keep | more), subject.unit)} in float32")
            return self._trial(batch, keep | more).within(self._tolerance / MARGIN)

        def cost(parts: Keep) -> float:
            return len(parts) / sum(map(len, tiers)) - (subject.share_converted(parts) or 0)

        found = fewest(tiers, suffices, cost, trials - 1)
        if found and not found.settled:
            self._notes.append(Note(f"the search ended after {trials} runs, so fewer {subject.unit}s may do"))
        return found.parts if found else _NOTHING

    def _suspects(self, batch: int, keep: Keep) -> list[list[str]]:
        """The parts that might need keeping, in tiers, the likeliest first."""
        subject = self._subject
        blamed = {each.origin.node or each.origin.module for each in self._trial(batch, keep).report.findings}
        flushing = {layer.name for layer in subject.ranges.layers() if layer.flushed >= _MUCH_FLUSHED}
        tiers: dict[tuple[bool, bool, int], list[str]] = {}
        for part, size in subject.parts().items():
            if not subject.is_kept(part, keep):
                tiers.setdefault((part not in blamed, part not in flushing, size), []).append(part)
        return [tiers[rank] for rank in sorted(tiers)]

    def _run(self, batch: int, keep: Keep) -> Trial:
        report, outputs = self._subject.run(batch, keep)
        return Trial(report, error_of(outputs, self._references[batch], self._format.max))

    def _inexact(self, keep: Keep, batch: int) -> Finding:
        """The answer is wrong with no NaN or Inf to follow, so `compare` looks for the line."""
        name, subject, error = self._format.name, self._subject, self._trial(batch, _NOTHING).error
        off = f"{phrases.error(error)} off" if math.isfinite(error) else "of another shape, or not finite,"
        symptom = Symptom("error", f"The result is {off} in {name}")
        kept = () if self._failing(keep, [batch]) else subject.listed(keep)
        fix = "Keep in float32 what this report lists under `keep`." if kept else "Stay in float32."
        self._progress(f"looking for the line that loses precision on batch {batch + 1}")
        for finding in subject.compare_with_float32(batch):
            if finding.cause == _LOST_PRECISION and not finding.uncertain:
                return dataclasses.replace(finding, symptom=symptom, fix=fix if kept else finding.fix, entry=None)
        # The loss is spread over many lines, or lies in the weights, which a shadow takes as they are.
        explanation = f"No NaN or Inf does harm, but {name} loses too much precision."
        if len(kept) != 1:
            explanation += " No one step was shown to be the cause."
            return Finding(Origin(), _LOST_PRECISION, explanation, fix, symptom, difference=Difference())
        rest = phrases.error(self._trial(batch, keep).error)
        proof = Difference(proof=f"With this {subject.unit} in float32, the error falls to {rest}.")
        return Finding(subject.origin_in(kept[0]), _LOST_PRECISION, explanation, fix, symptom, difference=proof)

    def _with_headroom(
        self,
        report: Report,
        keep: Keep = _NOTHING,
        error: float | None = None,
        plain_error: float | None = None,
        held_out: int = 0,
    ) -> Report:
        subject = self._subject
        is_kept = functools.partial(subject.is_kept, keep=keep)
        # Nothing computes in float8, and any result may be rounded to it as an operand.
        wide = subject.wide_layers() if error is not None and self._format.bits > 8 else ()
        headroom = Headroom(
            self._format.name,
            subject.conversion,
            self._format.max,
            layers=subject.ranges.layers(is_kept, wide),
            keep=subject.listed(keep),
            error=error,
            constants=subject.ranges.constants(is_kept),
            plain_error=plain_error,
            tolerance=self._tolerance,
            batches=len(self._all),
            held_out=held_out,
            unit=subject.unit,
            converted=None if error is None else subject.share_converted(keep),
        )
        given = f"{len(self._all):,} batches" if len(self._all) > 1 else "1 batch"
        scope = Note(f"this covers only the inputs given ({given}); others may reach further")
        return dataclasses.replace(report, warnings=(scope, *subject.notes(), *report.warnings), headroom=headroom)


def _first_of_each_origin(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    first: dict[object, Finding] = {}
    for finding in findings:
        first.setdefault(finding.origin, finding)
    return tuple(first.values())


def _distinct(items: Iterable[_T]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(items))
