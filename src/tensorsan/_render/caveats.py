"""The rows that every report ends with: what was not checked, the warnings, and the suppressed and ignored births."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tensorsan._render import phrases
from tensorsan._render.op_names import op_label
from tensorsan._render.row import Row, shortened
from tensorsan._report import Ignored, Report

_MOST_NOTES = 8


def caveat_rows(report: Report, verbose: bool) -> Iterator[Row]:
    unchecked = [f"{part.what}: {part.why}" for part in report.unchecked]
    warnings = list(map(phrases.warning, report.warnings))
    for label, texts in {"unchecked": unchecked, "warning": warnings}.items():
        yield from shortened([Row(text, label, "doubt", prose=True) for text in texts], _MOST_NOTES, verbose)
    yield from (Row(line, "suppressed", prose=True) for line in suppressed_lines(report.ignored, verbose))
    for birth in harmless(report) if verbose else ():
        times = f"{birth.count:,} times" if birth.count > 1 else None
        yield Row(f"{phrases.join(_where(birth), times)}: {birth.reason}", "ignored", "aside")


def harmless(report: Report) -> list[Ignored]:
    return [birth for birth in report.ignored if birth.entry is None]


def suppressed_lines(ignored: Iterable[Ignored], verbose: bool) -> Iterator[str]:
    """A line for each ignore pattern that matched, or with `verbose` for each place where it did."""
    groups: dict[tuple[str, str], list[Ignored]] = {}
    for birth in ignored:
        if birth.entry is not None:
            groups.setdefault((birth.entry, _where(birth) if verbose else ""), []).append(birth)
    for (entry, _), births in groups.items():
        first, *others = dict.fromkeys(map(_where, births))
        more = f", and {phrases.count(len(others), 'more place')}" if others else ""
        times = phrases.count(sum(birth.count for birth in births), "time")
        yield f"{times} by {phrases.toml_string(entry)}: {first or 'elsewhere'}{more}"


def _where(birth: Ignored) -> str:
    place, owner = phrases.place(birth.file, birth.line), phrases.owner(birth)
    # With neither, an ignore pattern names the op itself.
    return phrases.join(place, op_label(birth.op) if place or owner else birth.op, owner)
