"""The tables that any report may have: findings, unchecked parts, warnings, and suppressed and ignored births."""

from __future__ import annotations

from tensorsan._render import phrases
from tensorsan._render.caveats import harmless
from tensorsan._render.html.table import Table, counts, table, words
from tensorsan._render.op_names import op_label
from tensorsan._report import Report

MOST_CARDS = 20


def findings_table(report: Report) -> Table | None:
    """Only if there are too many to draw each."""
    rows = report.findings if len(report.findings) > MOST_CARDS else ()
    columns = [
        counts("#", range(1, len(rows) + 1)),
        words("Symptom", [phrases.harm(row) for row in rows], "prose"),
        words("Origin", [phrases.birth(row)[1] for row in rows], "name"),
        words("Place", [phrases.place(row.origin.file, row.origin.line) for row in rows], "name"),
        words("Cause", [row.cause for row in rows]),
        words("Fix", [row.fix for row in rows], "prose"),
    ]
    return table("finding", columns, [""] * len(rows))


def unchecked_table(report: Report) -> Table | None:
    rows = report.unchecked
    columns = [words("What", [row.what for row in rows], "prose"), words("Why", [row.why for row in rows], "prose")]
    return table("part", columns, [""] * len(rows))


def warnings_table(report: Report) -> Table | None:
    rows = report.warnings
    columns = [
        words("What", [row.what for row in rows], "prose"),
        words("Tensor", [row.tensor for row in rows], "name"),
        words("Place", [phrases.place(row.file, row.line) for row in rows], "name"),
    ]
    return table("warning", columns, [""] * len(rows))


def suppressed_table(report: Report) -> Table | None:
    rows = [row for row in report.ignored if row.entry is not None]
    columns = [
        words("Entry", [row.entry for row in rows], "name"),
        words("Place", [phrases.place(row.file, row.line) for row in rows], "name"),
        words("Op", [op_label(row.op) for row in rows]),
        words("In", [phrases.owner(row) for row in rows], "name"),
        counts("Times", [row.count for row in rows]),
    ]
    return table("place", columns, [""] * len(rows))


def ignored_table(report: Report) -> Table | None:
    rows = harmless(report)
    columns = [
        words("Place", [phrases.place(row.file, row.line) for row in rows], "name"),
        words("Op", [op_label(row.op) for row in rows]),
        words("In", [phrases.owner(row) for row in rows], "name"),
        words("Why it did no harm", [row.reason for row in rows], "prose"),
        counts("Times", [row.count for row in rows]),
    ]
    return table("place", columns, [""] * len(rows))
