"""Helpers for tests that trace in their own process. A line that ends in `# origin` is the one to blame."""

import contextlib
import linecache

import tensorsan as ts


@contextlib.contextmanager
def blamed(cause, *, phase=None, symptom=None, **options):
    """The block has just one finding, with this cause, on a line that is marked as the origin."""
    with ts.trace(on_fault="record", **options) as trace:
        yield trace
    report = trace.report
    assert not [item for item in report.unchecked if "tracer failed" in item.why]
    assert len(report.findings) == 1, report
    finding = report.findings[0]
    line = next(frame for frame in reversed(finding.stack) if frame.user)
    assert line.source.endswith("# origin"), finding
    assert (line.file, line.line) == (finding.origin.file, finding.origin.line)
    assert finding.cause == cause, finding
    assert phase in (None, finding.origin.phase), finding
    assert symptom in (None, finding.symptom.kind), finding
    assert ts.Report.from_json(report.to_json()) == report


@contextlib.contextmanager
def clean(**options):
    with ts.trace(on_fault="record", **options) as trace:
        yield trace
    assert trace.report.verdict == "clean", trace.report


@contextlib.contextmanager
def handled(words, **options):
    """The block has no finding, and one warning with these words, on a line that is marked as the origin."""
    with clean(**options) as trace:
        yield trace
    (note,) = trace.report.warnings
    assert words in note.what
    assert linecache.getline(note.file, note.line).endswith("# origin\n")
