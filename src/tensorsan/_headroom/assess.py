"""Runs the conversion, judges it, and chooses what to keep in float32."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from tensorsan._headroom.search import fewest
from tensorsan._headroom.subject import Keep, Subject, error_of, is_finite
from tensorsan._headroom.survey import MARGIN
from tensorsan._report import Finding, Note, Report, Symptom, Unchecked
from tensorsan._report.headroom import Headroom

_T = TypeVar("_T")
_NOTHING: Keep = frozenset()
_TOLERANCES = {"float16": 0.01, "bfloat16": 0.05}
_TOLERANCE_OF_FLOAT8 = 0.2
_HOLD_OUT_EVERY = 4
_MOST_PASSES = 3
_MUCH_FLUSHED = 0.05


class Trial(NamedTuple):
    report: Report
    error: float

    def within(self, tolerance: float) -> bool:
        return self.error <= tolerance and not self.report.findings


def assess(subject: Subject) -> Report:
    return _Assessment(subject).report()


class _Assessment:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._format = subject, subject.survey.format
        self._tolerance = _TOLERANCES.get(self._format.name, _TOLERANCE_OF_FLOAT8)
        self._references = subject.measure()
        self._all = range(len(self._references))
        self._trial = functools.cache(self._run)
        self._notes: list[Note] = []

    def report(self) -> Report:
        plain = [self._trial(batch, _NOTHING) for batch in self._all]
        failing = [batch for batch in self._all if not plain[batch].within(self._tolerance)]
        suspects = [batch for batch in self._all if not all(map(is_finite, self._references[batch]))]
        # It is no fault of the conversion's if the model fails without it.
        for batch in dict.fromkeys((*suspects, *failing[:1])):
            if (as_it_is := self._subject.run(batch, None).report).findings:
                note = Note(f"the model fails in float32 already, on batch {batch + 1}; mend that first")
                return self._with_headroom(dataclasses.replace(as_it_is, warnings=(note, *as_it_is.warnings)))
        keep, held_out = self._choose()
        findings = _first_of_each_origin(finding for trial in plain for finding in trial.report.findings)
        plain_error = max(trial.error for trial in plain)
        if failing and not findings:
            findings = (self._inexact(keep, plain_error),)
        ended = [trial.report for trial in plain if math.isfinite(trial.error) or not trial.report.findings]
        report = Report(
            findings=findings,
            warnings=_distinct((*self._notes, *(note for trial in plain for note in trial.report.warnings))),
            ignored=plain[0].report.ignored,
            unchecked=_distinct(part for report in ended for part in report.unchecked),
        )
        if not any(self._references):
            nothing = Unchecked("the model's result", "it holds no tensor to compare with float32")
            report = dataclasses.replace(report, unchecked=(*report.unchecked, nothing))
        error = max(self._trial(batch, keep).error for batch in held_out or self._all)
        return self._with_headroom(report, keep, error, plain_error, len(held_out))

    def _choose(self) -> tuple[Keep, Sequence[int]]:
        """The parts to keep, and the batches that had no say in it."""
        held_out = self._all[::-_HOLD_OUT_EVERY] if len(self._all) > 1 else ()
        fitted = [batch for batch in self._all if batch not in held_out]
        keep = self._mended(self._subject.without_margin(fitted), fitted)
        if not all(self._trial(batch, keep).within(self._tolerance) for batch in held_out):
            self._notes.append(Note("the first choice failed on the held-out batches, so all were used; give more"))
            keep, held_out = self._mended(keep | self._subject.without_margin(self._all), self._all), ()
        if not all(self._trial(batch, keep).within(self._tolerance) for batch in self._all):
            self._notes.append(Note("no set was found whose staying in float32 makes the conversion right"))
        return keep, held_out

    def _mended(self, keep: Keep, batches: Sequence[int]) -> Keep:
        """Magnitudes show neither underflow nor lost precision. What those need is found by trials."""
        for _ in range(_MOST_PASSES):
            before = keep
            for batch in batches:
                if not self._trial(batch, keep).within(self._tolerance):
                    more = fewest(self._suspects(batch, keep), functools.partial(self._suffices, batch, keep))
                    keep = keep.union(more or ())
            if keep == before:
                break
        return keep

    def _suffices(self, batch: int, keep: Keep, more: Keep) -> bool:
        return self._trial(batch, keep | more).within(self._tolerance / MARGIN)

    def _suspects(self, batch: int, keep: Keep) -> list[str]:
        blamed = {each.origin.node or each.origin.module for each in self._trial(batch, keep).report.findings}
        parts = [part for part in self._subject.parts() if not self._subject.is_kept(part, keep)]
        flushing = {layer.name for layer in self._subject.survey.layers() if layer.flushed >= _MUCH_FLUSHED}
        return sorted(parts, key=lambda part: (part not in blamed, part not in flushing))

    def _run(self, batch: int, keep: Keep) -> Trial:
        report, outputs = self._subject.run(batch, keep)
        return Trial(report, error_of(outputs, self._references[batch], self._format.max))

    def _inexact(self, keep: Keep, error: float) -> Finding:
        """The answer is wrong with no NaN or Inf to follow. The origin is the first part that had to be kept."""
        name, subject = self._format.name, self._subject
        layers = [layer for layer in subject.survey.layers(lambda part: subject.is_kept(part, keep)) if layer.kept]
        flushing = max(layers, key=lambda layer: layer.flushed, default=None)
        explanation = f"No NaN or Inf does harm, but {name} "
        if flushing and flushing.flushed >= _MUCH_FLUSHED:
            part = flushing.name
            explanation += f"turns {flushing.flushed:.0%} of the non-zero results of {flushing.op} into zero."
        else:
            part = next(iter(subject.listed(keep)), "")
            explanation += "has too little range or precision for this step."
        off = f"{error:.1%} off" if math.isfinite(error) else "of another shape, or not finite,"
        symptom = Symptom("error", f"The result is {off} in {name}")
        return Finding(subject.origin_in(part), "unknown", explanation, "Keep this step in float32.", symptom)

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
        headroom = Headroom(
            self._format.name,
            subject.conversion,
            self._format.max,
            layers=subject.survey.layers(is_kept),
            keep=subject.listed(keep),
            error=error,
            constants=subject.survey.constants(is_kept),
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
