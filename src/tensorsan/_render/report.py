"""What the terminal report says, for each kind of report."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsan._render import phrases
from tensorsan._render.caveats import caveat_rows, harmless
from tensorsan._render.comparison import comparison_rows, no_difference
from tensorsan._render.findings import findings_rows
from tensorsan._render.row import Row, hint
from tensorsan._report import Report
from tensorsan._report.model import TRACER_FAILED


def report_rows(report: Report, verbose: bool) -> Iterator[Row]:
    if report.scan:
        from tensorsan._render.scan import scan_rows

        return scan_rows(report, verbose)
    if report.headroom:
        from tensorsan._render.headroom import headroom_rows

        return headroom_rows(report, verbose)
    return _trace_rows(report, verbose)


def _trace_rows(report: Report, verbose: bool) -> Iterator[Row]:
    yield from findings_rows(report.findings, verbose)
    if report.comparison:
        if not report.findings:
            yield from (no_difference(report, report.comparison), Row())
        yield from comparison_rows(report.comparison)
    elif not report.findings:
        yield _no_finding(report, verbose)
    yield from caveat_rows(report, verbose)
    if report.findings and harmless(report) and not verbose:
        yield Row("  " + _ignored_count(report), tone="aside")
    if report.statuses:
        from tensorsan._render.statuses import status_rows

        yield Row()
        yield from status_rows(report.statuses)


def _no_finding(report: Report, verbose: bool) -> Row:
    text = "tensorsan: no finding"
    tracer_failed = any(part.why.startswith(TRACER_FAILED) for part in report.unchecked)
    if report.program_status:
        own = "" if tracer_failed else "its own "
        text += f" before the program ended with {own}status {report.program_status}"
    text += ", but not everything was checked." if report.unchecked else "."
    if tracer_failed and report.program_status:
        text += " The tracer failed too, which may be the cause: run the program without it."
    if harmless(report) and not verbose:
        text += " " + _ignored_count(report)
    return Row(text, tone="doubt" if report.unchecked or report.program_status else "good")


def _ignored_count(report: Report) -> str:
    places = len({(birth.file, birth.line, birth.node) for birth in harmless(report)})
    how = f"--verbose lists {'them' if places > 1 else 'it'}"
    return f"Ignored as harmless: {phrases.count(places, 'place')}{hint(how)}."
