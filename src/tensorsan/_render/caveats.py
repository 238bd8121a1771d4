"""The rows that every report ends with: what was not checked, the warnings and the ignored births."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsan._render import phrases
from tensorsan._render.row import Row, shortened
from tensorsan._report import Report

_MOST_NOTES = 8


def caveat_rows(report: Report, verbose: bool) -> Iterator[Row]:
    unchecked = [f"{part.what}: {part.why}" for part in report.unchecked]
    warnings = [phrases.join(note.what, note.tensor, phrases.place(note.file, note.line)) for note in report.warnings]
    for label, texts in {"unchecked": unchecked, "warning": warnings}.items():
        yield from shortened([Row(text, label, "doubt", prose=True) for text in texts], _MOST_NOTES, verbose)
    if verbose:
        for birth in report.ignored:
            times = f"{birth.count:,} times" if birth.count > 1 else None
            where = phrases.join(phrases.place(birth.file, birth.line), birth.op, phrases.owner(birth), times)
            yield Row(f"{where}: {birth.reason}", "ignored", "aside")
