"""The terminal's rows for a finding that has an origin, and a chain or a difference."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

from tensorsan._invocation import has_flags, option
from tensorsan._render import phrases
from tensorsan._render.differences import difference_rows
from tensorsan._render.op_names import label_of
from tensorsan._render.row import Row, hint, section
from tensorsan._report import Finding, Frame, Link
from tensorsan._report.comparison import Computed

_MOST_LINKS = 5
_MOST_GROWTH_POINTS = 6


def findings_rows(findings: Sequence[Finding], verbose: bool) -> Iterator[Row]:
    """Each finding under its headline, with a blank row after it."""
    for number, finding in enumerate(findings, 1):
        counter = f"[{number}/{len(findings)}] " if len(findings) > 1 else ""
        yield Row(counter + phrases.headline(finding), tone="bad")
        yield Row()
        yield from finding_rows(finding, verbose)
        yield Row()


def finding_rows(finding: Finding, verbose: bool) -> Iterator[Row]:
    rows = _finding_rows(finding, verbose)
    # A difference sets two programs' lines beside each other, which may be the same lines.
    yield from rows if finding.difference else _without_repeats(rows)
    if verbose:
        if (op := finding.origin.op) and op != label_of(finding.origin):
            yield Row(op, "op")
        yield from section("operands", (Row(phrases.operand(values)) for values in finding.operands))
        yield from section("stack", (_frame_row(frame, frame.function) for frame in finding.stack))


def _without_repeats(rows: Iterator[Row]) -> Iterator[Row]:
    """A line of code is printed once. Later it is named by its place alone, and not at all if it was the last named."""
    shown: set[str] = set()
    last = None
    for row in rows:
        place = row.text.strip()
        if not row.source:
            yield row
            continue
        if place not in shown:
            yield row
        elif place != last or row.label:
            yield dataclasses.replace(row, source="")
        shown.add(place)
        # A library's line lies beneath the user's.
        last = place if row.tone == "place" else last


def _finding_rows(finding: Finding, verbose: bool) -> Iterator[Row]:
    yield from section("born" if phrases.is_of_a_birth(finding) else "origin", _birth_rows(finding))
    yield from section("before", (row for link in finding.chain if link.role == "wrote" for row in _link_rows(link)))
    yield Row(f"{finding.explanation} [{finding.cause}]", "why", prose=True)
    if finding.difference:
        yield from difference_rows(finding.difference, verbose)
    if finding.growth:
        yield Row(_growth(finding.growth, verbose), "growth", prose=True)
    yield from section("then", _chain_rows(finding.chain, verbose))
    symptom, origin = finding.symptom, finding.origin
    shown = [(origin.file, origin.line), *((link.file, link.line) for link in _links_after_birth(finding.chain)[-1:])]
    if symptom.file and ((symptom.file, symptom.line) not in shown or symptom.step != origin.step):
        step = None if symptom.step in (None, origin.step) else f"step {symptom.step}"
        yield Row(phrases.join(phrases.place(symptom.file, symptom.line), step), "seen", "place", symptom.source)
    if finding.uncertain:
        yield Row(finding.uncertain, "uncertain", "doubt", prose=True)
    yield Row(finding.fix, "fix", "good", prose=True)
    if rerun := rerun_command(finding):
        yield Row(rerun, "rerun")
    if finding.entry:
        setting = phrases.ignore_setting(finding.entry)
        yield Row(f"{setting}  # under [tool.tensorsan] in pyproject.toml", "allow", "aside")


def _birth_rows(finding: Finding) -> Iterator[Row]:
    origin = finding.origin
    yield from map(_frame_row, birth_frames(finding))
    labelled = {"step": origin.step, "rank": origin.rank, "node": origin.node, "tensor": origin.tensor}
    facts = (f"{name} {value}" for name, value in labelled.items() if value is not None)
    if text := phrases.join(*dict.fromkeys([label_of(origin), origin.phase]), *facts):
        yield Row(text)
    if finding.values and (damage := phrases.damage(finding.values)):
        yield Row(damage, prose=True)
    if finding.evidence:
        yield Row(finding.evidence, prose=True)


def birth_frames(finding: Finding) -> Iterator[Frame]:
    """The user's line that led to the birth, then the library's. Under a trainer, the line that computes is first."""
    origin, library = finding.origin, phrases.library_frame(finding)
    at_symptom = (origin.file, origin.line) == (finding.symptom.file, finding.symptom.line)
    if library and at_symptom and not phrases.is_frameworks(library):
        yield library
        library = None
    if origin.file:
        computed = finding.difference.program if finding.difference else ()
        lines: tuple[Frame | Link | Computed, ...] = (*finding.stack, *finding.chain, *computed)
        source = next((at.source for at in lines if (at.file, at.line) == (origin.file, origin.line)), "")
        yield Frame(origin.file, origin.line or 0, source=source)
    if library:
        yield library


def rerun_command(finding: Finding) -> str | None:
    """`run` puts the whole command in the place of the bare flag."""
    if not (finding.rerun and finding.rerun.startswith("--")):
        return finding.rerun
    return f"under tensorsan run {finding.rerun}" if has_flags() else f"with {option(finding.rerun[2:])}"


def _frame_row(frame: Frame, function: str = "") -> Row:
    text = phrases.place(frame.file, frame.line or None) + (f" in {function}" if function else "")
    return Row(text, tone="place" if frame.user else "aside", source=frame.source)


def _links_after_birth(chain: tuple[Link, ...]) -> list[Link]:
    return [link for link in chain if link.role not in ("wrote", "born")]


def _chain_rows(chain: tuple[Link, ...], verbose: bool) -> Iterator[Row]:
    for birth in chain:
        if birth.role == "born" and birth.skipped:
            yield Row(phrases.passed_on(birth.skipped))
    links = _links_after_birth(chain)
    hidden = 0 if verbose else max(0, len(links) - _MOST_LINKS)
    for index, link in enumerate(links):
        if index < _MOST_LINKS - 1 or index >= _MOST_LINKS - 1 + hidden:
            yield from _link_rows(link)
        elif index == _MOST_LINKS - 1:
            yield Row(
                f"... {phrases.count(hidden, 'more link')}{hint('--verbose shows the whole chain')}", tone="aside"
            )


def _link_rows(link: Link) -> Iterator[Row]:
    # An optimizer's name says the phase.
    phase = None if link.phase == "forward" or (link.phase == "optimizer" and link.function) else link.phase
    context = phrases.join(label_of(link), phrases.owner(link), phase)
    text = f"{link.what} ({context})" if context else link.what
    yield Row(f"{text}, and {phrases.passed_on(link.skipped)}" if link.skipped else text, prose=True)
    if link.file:
        yield Row("  " + phrases.place(link.file, link.line), tone="place", source=link.source)


def _growth(points: tuple[tuple[int, float], ...], verbose: bool) -> str:
    if not verbose and len(points) > _MOST_GROWTH_POINTS:
        stride = math.ceil((len(points) - 1) / (_MOST_GROWTH_POINTS - 1))
        points = (*points[:-1:stride], points[-1])
    return ", ".join(f"{magnitude:.3g} at step {step}" for step, magnitude in points)
