"""Words a finding about bad input: the line in NumPy or pandas that made it, the shape of the damage, and the fix."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tensorsan._analyses.blame.taints import Birth
from tensorsan._render.phrases import installed_path
from tensorsan._report import Finding, Link
from tensorsan._trace.evidence import number_text
from tensorsan._trace.input_records import GAP, MISSING, ArrayBirth, InputSource, Spread
from tensorsan._trace.places import Place, line_of
from tensorsan._trace.values import kind_names

_FIXES_BY_SPREAD = {
    "columns": "No sample is free of it, so dropping samples cannot help. Drop the column, or fill it with a constant. "
    "If it was standardised, it is constant, or a gap spoiled its mean: use nanmean and nanstd, and divide by 1 where "
    "the deviation is 0.",
    "channels": "No sample is free of it, so dropping samples cannot help. Drop that channel, or fill it with a "
    "constant. If it was standardised, it is constant or empty: divide by 1 where its deviation is 0.",
    "all": "Mend the step that loads or scales this array. One NaN in a mean or a deviation, or a deviation of 0, "
    "spoils every value: use nanmean and nanstd, and divide by 1 where the deviation is 0.",
    "rows": "Drop those samples where they are loaded. If each was scaled by its own sum, norm or deviation, that was "
    "0: divide by 1 there.",
    "slices": "If that axis counts samples, drop those where they are loaded; if it counts channels, drop or fill "
    "those. If each was scaled by its own range or deviation, that was 0: divide by 1 there.",
    "cells": "Fill those cells where the data is loaded, as with their column's median, or drop their rows. If they "
    "are missing labels, select the known ones before the loss.",
    "vector": "Fill those values where the data is loaded, or drop the sample. If every sample has them in the same "
    "place, drop or fill that column.",
}
_FIXES_OF_MISSING = {
    "columns": "The column is empty, so dropping rows would drop them all. Leave it out after reading, as with "
    'dropna(axis=1, how="all").',
    "rows": 'Drop the empty rows after reading, with dropna(how="all").',
    "": "After reading, fill the gaps, as with df.fillna(df.median(numeric_only=True)), or drop their rows with "
    "dropna(). If they are missing labels, select the known ones before the loss.",
}
_WHY = {
    GAP: "{op} had no value to give for {where}, and wrote NaN.",
    "division_by_zero": "The divisor is 0 for {where}.",
    "logarithm": "{op} was given a value at which it is infinite.",
    "domain_error": "{op} is undefined for some of its operand's values.",
    "overflow": "The result of {op} is too large for {format}.",
    "cast_overflow": "A value was converted to {format}, which cannot hold it.",
    "empty_reduction": "{op} had too few elements to work on, and divided 0 by 0.",
}
_SAFE_DIVISOR = "Divide by 1 where the divisor is 0, as with {safe}"
_FIXES_BY_CAUSE = {
    GAP: "Drop those rows with dropna(), or give them a value with fillna().",
    f"{GAP} columns": "No row has a value, so dropping rows would drop them all. See that the keys or labels match, "
    "also in type, and that each window or group has enough rows.",
    "division_by_zero columns": "A constant column has a deviation and a range of 0, "
    f"so dropping samples cannot help. {_SAFE_DIVISOR}, or drop the column.",
    "division_by_zero rows": f"An empty sample has a sum and a norm of 0. {_SAFE_DIVISOR}, or drop those samples.",
    "division_by_zero": f"{_SAFE_DIVISOR}, if the dividend is 0 there too. Otherwise the ratio has no value: drop "
    "those rows, or choose one for them.",
    "logarithm": "Keep the operand off that value: use np.log1p for counts, and for probabilities clip to a small "
    "positive number first.",
    "domain_error": "Clip the operand to the function's domain, if only rounding took it outside; else mend what "
    "computes it, or drop those rows.",
    "overflow": "Scale the operands down first, or compute this step in float64. For an exponential, use a stable "
    "form: subtract the maximum, or call np.logaddexp or scipy.special.expit.",
    "largest number": "An operand is the largest {format} number, which stands for no limit but is computed with. "
    "Where it is set, as with finfo(...).max for a bound, use the real range of the values.",
    "cast_overflow": "Scale the values down before the cast, or keep them in a wider format.",
    "empty_reduction": "Handle the empty case: skip it, or divide the sum by a count of at least 1.",
}


def with_source(finding: Finding, birth: Birth) -> Finding:
    source = birth.source
    if source is None:
        return finding
    if source.birth is not None and birth.entry is not None:
        return _born_outside(finding, birth, source, source.birth)
    if finding.cause != "bad_input":
        return finding
    spread, read = source.spread, source.birth
    explanation, fix, chain = finding.explanation, finding.fix, finding.chain
    if spread:
        explanation = f"The data already held {kind_names(birth.kinds)} when it came in: {spread.words}."
        fix = _FIXES_BY_SPREAD[spread.kind]
    if read is not None and read.cause == MISSING:
        # The file may have had a few gaps, which a mean has since spread over a column.
        is_doubtful = spread is None or spread.kind in ("vector", "columns", "all")
        spread = read.spread if is_doubtful else spread
        explanation += f" These are missing values, which {read.op} read from a file; no computation made them."
        fix = _FIXES_OF_MISSING.get(spread.kind if spread else "", _FIXES_OF_MISSING[""])
        chain = (_link("wrote", "read the missing values", read.op, read.place), *chain)
    elif len(source.candidates) == 1 and (suspect := source.candidates[0]).cause != MISSING:
        fix = f"If {suspect.op} made it: {_lowered(_fix_of(suspect, suspect.spread))} Otherwise: {_lowered(fix)}"
        chain = (_suspects_link(suspect), *chain)
    uncertain = _joined(finding.uncertain, _doubts(source))
    return dataclasses.replace(finding, explanation=explanation, fix=fix, chain=chain, uncertain=uncertain)


def _born_outside(finding: Finding, birth: Birth, source: InputSource, made: ArrayBirth) -> Finding:
    assert birth.entry is not None and made.values is not None
    cause = _cause_of(made)
    # A result of one column may have been put into a table since, where it has a place and a name.
    is_column = len(made.values.shape) < 2 or made.values.shape[1:] == (1,)
    spread = source.spread if is_column and source.spread and source.spread.kind != "vector" else made.spread
    where = spread.words if spread else "this value"
    explanation = _WHY[cause].format(op=made.op, format=made.values.dtype, where=where)
    if spread and "{where}" not in _WHY[cause]:
        explanation += f" That spoils {spread.words}."
    born, *later = finding.chain
    entry = _link("passed", "it enters a tensor", birth.entry.op, birth.entry.place)
    entry = dataclasses.replace(entry, values=born.values, skipped=born.skipped)
    return dataclasses.replace(
        finding,
        cause="bad_input" if made.cause == GAP else made.cause,
        explanation=explanation,
        fix=_fix_of(made, spread),
        chain=(dataclasses.replace(born, values=made.values, skipped=0), entry, *later),
        values=made.values,
        evidence=made.evidence,
        damage=finding.damage if finding.values and finding.values.shape == made.values.shape else None,
        uncertain=_joined(finding.uncertain, _doubts(source)),
    )


def _cause_of(made: ArrayBirth) -> str:
    is_logarithm = made.cause == "division_by_zero" and made.op.rpartition(".")[2].startswith(("log", "arctanh"))
    return "logarithm" if is_logarithm else made.cause


def _fix_of(made: ArrayBirth, spread: Spread | None) -> str:
    cause, format = _cause_of(made), made.values.dtype if made.values else ""
    if cause == "overflow" and format and number_text(float(np.finfo(format).max)) in (made.evidence or ""):
        cause = "largest number"
    safe = "d.replace(0, 1)" if made.op.startswith("pandas") else "np.where(d == 0, 1, d)"
    fix = _FIXES_BY_CAUSE.get(f"{cause} {spread and spread.kind}", _FIXES_BY_CAUSE[cause])
    return fix.format(safe=safe, format=format)


def _lowered(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _suspects_link(suspect: ArrayBirth) -> Link:
    """At the line that computes, which in a library says more than the user's call of it."""
    what = f"may have made it, as {suspect.evidence}" if suspect.evidence else "may have made it"
    frame = next((each for each in reversed(suspect.place.frames) if not _is_arrays_own(each.file)), None)
    return Link("wrote", what, suspect.op, *((frame.file, frame.line, frame.source) if frame else ()))


def _is_arrays_own(file: str) -> bool:
    return (installed_path(file) or "").replace("\\", "/").startswith(("numpy/", "pandas/"))


def _doubts(source: InputSource) -> str | None:
    doubts = []
    if source.by_position:
        doubts.append("only the positions of the bad values link that line to the tensor")
    if source.partly:
        doubts.append("other bad values in the same tensor did not come from that line")
    if source.candidates:
        some = "those" if source.partly else "it"
        doubts.append(
            f"{some} may have come from {_lines(source.candidates)}, but nothing shows which values went where"
        )
    return _joined(*doubts)


def _lines(births: Sequence[ArrayBirth]) -> str:
    return " or ".join("{}:{} ({})".format(*line_of(each.place), each.op) for each in births)


def _joined(*parts: str | None) -> str | None:
    return "; ".join(filter(None, parts)) or None


def _link(role: str, what: str, op: str, place: Place) -> Link:
    return Link(role, what, op, *line_of(place), source=place.line.source if place.line else "")
