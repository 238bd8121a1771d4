"""The exit statuses that every command shares."""

from tensorsan._report import Report

CLEAN = 0
UNCHECKED = 2
"""Also a wrong call."""
FINDING = 3


def status_of(report: Report) -> int:
    return {"clean": CLEAN, "incomplete": UNCHECKED, "findings": FINDING}[report.verdict]
