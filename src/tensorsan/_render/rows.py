"""What the terminal report says, as rows that know nothing of colour or width."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tensorsan._render import phrases
from tensorsan._report import Finding, Frame, Link, Report

Tone = Literal["plain", "bad", "good", "doubt", "place", "aside"]

_MOST_LINKS = 5
_MOST_NOTES = 8
_MOST_GROWTH_POINTS = 6
_FRAMEWORKS = ("torch/", "jax/")


@dataclass(frozen=True)
class Row:
    """One line. With no `label` it starts at the margin; with an empty one it continues the row above."""

    text: str = ""
    label: str | None = None
    tone: Tone = "plain"
    source: str = ""
    """Code to show after the text."""
    prose: bool = False
    """Whether it may be folded to fit a terminal. Paths and commands never are, so that they can be copied."""


def report_rows(report: Report, verbose: bool) -> Iterator[Row]:
    for number, finding in enumerate(report.findings, 1):
        counter = f"[{number}/{len(report.findings)}] " if len(report.findings) > 1 else ""
        yield Row(counter + phrases.headline(finding), tone="bad")
        yield Row()
        yield from _finding_rows(finding, verbose)
        yield Row()
    if not report.findings:
        yield _no_finding(report, verbose)
    yield from _notes("unchecked", [f"{part.what}: {part.why}" for part in report.unchecked], verbose)
    warnings = [phrases.join(note.what, note.tensor, phrases.place(note.file, note.line)) for note in report.warnings]
    yield from _notes("warning", warnings, verbose)
    if verbose:
        for birth in report.ignored:
            times = f"{birth.count:,} times" if birth.count > 1 else None
            where = phrases.join(phrases.place(birth.file, birth.line), birth.op, phrases.module(birth.module), times)
            yield Row(f"{where}: {birth.reason}", "ignored", "aside")
    elif report.findings and report.ignored:
        yield Row("  " + _ignored_count(report), tone="aside")


def _no_finding(report: Report, verbose: bool) -> Row:
    text = "tensorsan: no finding"
    if report.program_status:
        text += f" before the program ended with its own status {report.program_status}"
    text += ", but not everything was checked." if report.unchecked else "."
    if report.ignored and not verbose:
        text += " " + _ignored_count(report)
    return Row(text, tone="doubt" if report.unchecked or report.program_status else "good")


def _ignored_count(report: Report) -> str:
    places = len({(birth.file, birth.line) for birth in report.ignored})
    return f"Ignored as harmless: {phrases.count(places, 'place')} (--verbose lists {'them' if places > 1 else 'it'})."


def _notes(label: str, texts: list[str], verbose: bool) -> Iterator[Row]:
    shown = texts if verbose else texts[:_MOST_NOTES]
    for text in shown:
        yield Row(text, label, "doubt", prose=True)
    if len(shown) < len(texts):
        yield Row(f"and {len(texts) - len(shown):,} more (--verbose lists them)", "", "aside")


def _finding_rows(finding: Finding, verbose: bool) -> Iterator[Row]:
    yield from _section("born", _birth_rows(finding))
    yield from _section("before", (row for link in finding.chain if link.role == "wrote" for row in _link_rows(link)))
    yield Row(f"{finding.explanation} [{finding.cause}]", "why", prose=True)
    if finding.growth:
        yield Row(_growth(finding.growth, verbose), "growth", prose=True)
    yield from _section("then", _chain_rows(finding.chain, verbose))
    symptom, origin = finding.symptom, finding.origin
    if symptom.file and (symptom.file, symptom.line, symptom.step) != (origin.file, origin.line, origin.step):
        step = None if symptom.step in (None, origin.step) else f"step {symptom.step}"
        yield Row(phrases.join(phrases.place(symptom.file, symptom.line), step), "seen", "place", symptom.source)
    if finding.uncertain:
        yield Row(finding.uncertain, "uncertain", "doubt", prose=True)
    yield Row(finding.fix, "fix", "good", prose=True)
    if finding.rerun:
        bare_flag = finding.rerun.startswith("--")
        yield Row(f"under tensorsan run {finding.rerun}" if bare_flag else finding.rerun, "rerun")
    if verbose:
        yield from _section("operands", (Row(phrases.operand(values)) for values in finding.operands))
        yield from _section("stack", (_frame_row(frame, frame.function) for frame in finding.stack))


def _section(label: str, rows: Iterator[Row]) -> Iterator[Row]:
    for index, row in enumerate(rows):
        yield replace(row, label="" if index else label)


def _birth_rows(finding: Finding) -> Iterator[Row]:
    origin = finding.origin
    if origin.file:
        lines: tuple[Frame | Link, ...] = (*finding.stack, *finding.chain)
        source = next((at.source for at in lines if (at.file, at.line) == (origin.file, origin.line)), "")
        yield Row(phrases.place(origin.file, origin.line), tone="place", source=source)
    if library := _library_frame(finding.stack):
        yield _frame_row(library)
    labelled = {"step": origin.step, "rank": origin.rank, "node": origin.node, "tensor": origin.tensor}
    facts = (f"{name} {value}" for name, value in labelled.items() if value is not None)
    if text := phrases.join(*dict.fromkeys([origin.op, origin.phase]), *facts):
        yield Row(text)
    if finding.values and (damage := phrases.damage(finding.values)):
        yield Row(damage, prose=True)
    if finding.evidence:
        yield Row(finding.evidence, prose=True)


def _library_frame(stack: tuple[Frame, ...]) -> Frame | None:
    """The line that ran the op when it is not the user's: a model's own code says more than the framework's."""
    last_of_user = max((index for index, frame in enumerate(stack) if frame.user), default=-1)
    inner = stack[last_of_user + 1 :]
    beside_framework = [frame for frame in inner if not phrases.short_path(frame.file).startswith(_FRAMEWORKS)]
    return (beside_framework or inner)[-1] if inner else None


def _frame_row(frame: Frame, function: str = "") -> Row:
    text = phrases.place(frame.file, frame.line) + (f" in {function}" if function else "")
    return Row(text, tone="place" if frame.user else "aside", source=frame.source)


def _chain_rows(chain: tuple[Link, ...], verbose: bool) -> Iterator[Row]:
    for birth in chain:
        if birth.role == "born" and birth.skipped:
            yield Row(phrases.passed_on(birth.skipped))
    links = [link for link in chain if link.role not in ("wrote", "born")]
    hidden = 0 if verbose else max(0, len(links) - _MOST_LINKS)
    for index, link in enumerate(links):
        if index < _MOST_LINKS - 1 or index >= _MOST_LINKS - 1 + hidden:
            yield from _link_rows(link)
        elif index == _MOST_LINKS - 1:
            yield Row(f"... {phrases.count(hidden, 'more link')} (--verbose shows the whole chain)", tone="aside")


def _link_rows(link: Link) -> Iterator[Row]:
    phase = link.phase if link.phase != "forward" else None
    context = phrases.join(link.op, phrases.module(link.module), phase)
    text = f"{link.what} ({context})" if context else link.what
    yield Row(f"{text}, and {phrases.passed_on(link.skipped)}" if link.skipped else text, prose=True)
    if link.file:
        yield Row("  " + phrases.place(link.file, link.line), tone="place", source=link.source)


def _growth(points: tuple[tuple[int, float], ...], verbose: bool) -> str:
    if not verbose and len(points) > _MOST_GROWTH_POINTS:
        stride = math.ceil((len(points) - 1) / (_MOST_GROWTH_POINTS - 1))
        points = (*points[:-1:stride], points[-1])
    return ", ".join(f"{magnitude:.3g} at step {step}" for step, magnitude in points)
