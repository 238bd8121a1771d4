"""Judges censuses: logs them, or raises with a message and a report."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from tensorsan._census import Census
from tensorsan._checks import wording
from tensorsan._checks.damage import Survey, survey
from tensorsan._checks.hooks import hooks
from tensorsan._checks.mode import FAIL, INFO, SUBNORMAL, WARN
from tensorsan._invocation import source_name, under_tracer
from tensorsan._log import log as logger
from tensorsan._render import printable
from tensorsan._render.phrases import place
from tensorsan._report import Finding, NumericsError, Origin, Report, Symptom, Values
from tensorsan._views import Array, Whole
from tensorsan.status._debugger import break_if_asked

# When a whole state dict is NaN, the first few say as much as all.
_MOST_IN_DETAIL = 5


class Call(NamedTuple):
    """One check: its flags, and where it stands in the program."""

    bits: int
    function: str
    file: str | None
    line: int | None
    role: str = ""
    """For `checked`, "input" or "output"."""

    @classmethod
    def at(cls, bits: int, code: CodeType, line: int) -> Call:
        return cls(bits, code.co_qualname, source_name(code.co_filename), line)


Site = tuple[int, CodeType, int]
"""The arguments of `Call.at`, for when making the Call takes too long."""


@dataclass(frozen=True)
class Outcome:
    call: Call
    path: str
    array: Array
    census: Census
    source: object = None
    """The array itself; None once its values may have changed."""
    remark: str = ""

    @property
    def abnormal(self) -> bool:
        return not self.census.finite or bool(self.call.bits & SUBNORMAL and self.census.subnormal)

    @property
    def fails(self) -> bool:
        return self.abnormal and bool(self.call.bits & FAIL)


def judge(outcomes: Sequence[Outcome], more_failures: int = 0) -> None:
    for outcome in outcomes:
        if outcome.fails and outcome.source is not None and not outcome.census.finite:
            for hook in tuple(hooks):
                hook(outcome.source, outcome.path)
    findings, messages, surveys_left = [], [], _MOST_IN_DETAIL
    for outcome in outcomes:
        if not outcome.abnormal:
            if outcome.call.bits & INFO:
                log(logging.INFO, _all_is_well(outcome))
            continue
        surveyed = outcome.source is not None and surveys_left > 0
        surveys_left -= surveyed
        damage = survey(outcome.array, outcome.census) if surveyed else Survey(outcome.census.first_bad)
        message = _complaint(outcome, damage)
        if outcome.call.bits & (INFO | WARN):
            log(logging.WARNING if outcome.call.bits & WARN else logging.INFO, message)
        if outcome.fails:
            findings.append(_finding(outcome, damage))
            messages.append(message)
    if findings:
        untold = max(len(messages) - _MOST_IN_DETAIL, 0) + more_failures
        rest = [f"and {untold:,} more that failed"] if untold else []
        text = "\n".join(messages[:_MOST_IN_DETAIL] + rest)
        break_if_asked(text)
        raise NumericsError(text, Report(findings=tuple(findings)))


def log(level: int, message: str) -> None:
    # The mode has asked for it, so it does not depend on the root logger's level.
    if logger.level == logging.NOTSET and level > logger.manager.disable:
        logger.handle(logger.makeRecord(logger.name, level, "", 0, message, (), None))
    else:
        logger.log(level, message)


def _subject(outcome: Outcome, label: str = "") -> str:
    call, where = outcome.call, place(outcome.call.file, outcome.call.line)
    name = f"{call.role} {outcome.path}{label} of" if call.role else f"{outcome.path}{label} in"
    return f"{name} {call.function}" + (f" ({where})" if where else "")


def _all_is_well(outcome: Outcome) -> str:
    census = outcome.census
    counts = f"{census.size:,} finite, {census.zero:,} zero, {census.subnormal:,} subnormal"
    facts = [wording.outline(outcome.array), counts, f"largest magnitude {census.max_abs:.5g}", outcome.remark]
    return printable(f"{_subject(outcome)}: {'; '.join(filter(None, facts))}")


def _counts(outcome: Outcome) -> str:
    subnormal = outcome.census.subnormal if outcome.call.bits & SUBNORMAL else 0
    return ", ".join(wording.non_finite(outcome.census) + wording.counted({"subnormal": subnormal}))


def _complaint(outcome: Outcome, damage: Survey) -> str:
    array, census = outcome.array, outcome.census
    first = wording.index(damage.first) if damage.first else ""
    if damage.first and isinstance(array, Whole) and array.batched:
        first += f", in batch {damage.first[0]}"
    rows = {
        "array": f"{wording.outline(array)}, largest finite magnitude {census.max_abs:.5g}",
        "first": first,
        "around": damage.around,
        "damage": damage.shape,
        "note": outcome.remark,
    }
    size = f"{census.size:,} value{'s' * (census.size != 1)}"
    lines = [f"{_subject(outcome, damage.label)}: {_counts(outcome)} in {size}"]
    lines += [f"  {label:<8}{text}" for label, text in rows.items() if text]
    return "\n".join(map(printable, lines))


def _finding(outcome: Outcome, damage: Survey) -> Finding:
    call, census, path = outcome.call, outcome.census, outcome.path + damage.label
    is_input = call.role == "input"
    shape = outcome.array.shape if all(isinstance(length, int) for length in outcome.array.shape) else (census.size,)
    return Finding(
        Origin(call.file, call.line, op=call.function, phase="input" if is_input else None, tensor=path),
        cause="bad_input" if is_input else "unknown",
        explanation=f"{_subject(outcome, damage.label)} holds {_counts(outcome)}"
        + (f": {damage.shape}." if damage.shape else "."),
        fix=f"Run {under_tracer()} to find the op where the value was born.",
        symptom=Symptom("check", f"{_counts(outcome)} in {path}", call.file, call.line),
        values=Values(
            wording.format_names(outcome.array),
            tuple(shape),
            census.nan,
            census.posinf,
            census.neginf,
            census.max_abs,
            census.first_bad,
        ),
        evidence=damage.around or None,
        uncertain="A check sees where a value is, not where it was born.",
    )
