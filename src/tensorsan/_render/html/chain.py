"""A finding's chain as the stops of a line, from what led up to the birth to the symptom."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorsan._render import phrases
from tensorsan._render.op_names import label_of
from tensorsan._report import Finding, Link

_LABELS = {"wrote": "before", "changed": "then", "passed": "then"}


@dataclass(frozen=True)
class Stop:
    label: str
    what: str
    context: str
    place: str
    source: str
    tone: str
    """What the value is from here on: "nan", "inf", "fine" once it is finite again, or "before" the birth."""
    values: str = ""
    share: float = 0.0
    """Of the op's output that is not finite."""
    passed_on: str = ""


def stops(finding: Finding) -> list[Stop]:
    if not finding.chain:
        return []
    symptom = finding.symptom
    context = phrases.join(phrases.module(symptom.module), _step(symptom.step))
    end = Stop(
        "symptom", phrases.harm(finding), context, phrases.place(symptom.file, symptom.line), symptom.source, "end"
    )
    return [*map(_stop, finding.chain), end]


def _stop(link: Link) -> Stop:
    held = phrases.kinds(link.values)
    size = math.prod(link.values.shape) if link.values else 0
    tone = "nan" if "NaN" in held else "inf" if held else "fine"
    return Stop(
        label=_LABELS.get(link.role, link.role),
        what=link.what,
        context=phrases.join(label_of(link), phrases.owner(link), link.phase, _step(link.step)),
        place=phrases.place(link.file, link.line),
        source=link.source,
        tone="before" if link.role == "wrote" else tone,
        values=phrases.damage(link.values) if link.values else "",
        share=min(sum(held.values()) / size, 1) if size > 0 else 0.0,
        passed_on=phrases.passed_on(link.skipped) if link.skipped else "",
    )


def _step(step: int | None) -> str | None:
    return None if step is None else f"step {step}"
