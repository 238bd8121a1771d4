"""Puts results, places and errors into a report's terms."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tensorsan._render import phrases
from tensorsan._report import Origin, Symptom
from tensorsan._report.comparison import Computed
from tensorsan._trace.places import Place, When, line_of
from tensorsan._trace.results import Output, Result, ResultTape, own_frame

_MOST_LINES = 24


def percent(error: float) -> str:
    return phrases.error(error) if math.isfinite(error) else "wholly"


def where(place: Place) -> str:
    frame = own_frame(place)
    if place.node:
        return f"at the node {place.node}"
    return f"at {phrases.place(frame.file, frame.line)}" if frame else "at an unknown place"


def step_of(when: When, tape: ResultTape) -> int | None:
    return when.step if any(output.kind == "update" for output in reversed(tape.outputs)) else None


def origin_of(op: str, place: Place, when: When, tape: ResultTape, tensor: str | None = None) -> Origin:
    return Origin(*line_of(place), op, place.module(), when.phase, step_of(when, tape), tape.rank, place.node, tensor)


def computed(op: str, place: Place, when: When, **facts: object) -> Computed:
    frame = own_frame(place)
    file, line, source = (frame.file, frame.line, frame.source) if frame else (None, None, "")
    step = when.step or None
    return Computed(op, file, line, source, place.module(), place.node, when.phase, step, **facts)  # type: ignore[arg-type]


def shown(result: Result, error: float | None = None) -> Computed:
    known = error if error is not None and math.isfinite(error) else None
    return computed(result.op, result.place, result.when, dtype=result.dtype, shape=result.shape, error=known)


def by_line(results: Iterable[Computed]) -> tuple[Computed, ...]:
    """The last result of each line. Of a long stretch, the two ends."""
    lines: dict[object, Computed] = {}
    for each in results:
        lines.pop(key := (each.file, each.line, each.node), None)
        lines[key] = each
    found = tuple(lines.values())
    return found if len(found) <= _MOST_LINES else found[: _MOST_LINES // 2] + found[-_MOST_LINES // 2 :]


def name_of(output: Output) -> str:
    if output.kind == "value":
        verb, bracket, path = output.how.replace(".", "[", 1).partition("[")
        return (
            f"The result{output.how[len(verb) :]}"
            if verb == "returned" and (bracket or not path)
            else f"The {verb} value"
        )
    if output.kind in ("gradient", "update"):
        return f"The {output.kind} of {output.how}" if output.how else f"The {output.kind}"
    return "The loss" if output.kind == "loss" else "A choice's scores"


def symptom_of(output: Output, what: str, tape: ResultTape) -> Symptom:
    line = output.place.line if output.place.line and output.place.line.user else None
    file, number, source = (line.file, line.line, line.source) if line else (None, None, "")
    return Symptom("difference", what, file, number, source, step=step_of(output.when, tape))
