"""`pytest --tensorsan` and `@pytest.mark.tensorsan`. Until a test is traced, nothing else of tensorsan is loaded."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tensorsan._trace.project import Project

_MARKER = (
    "tensorsan(on=True, *, ignore=(), sync=False, poison=False): trace this test, and fail it with the origin of a "
    "NaN or Inf that does harm; tensorsan(False) leaves it out of --tensorsan"
)
_PROJECT = pytest.StashKey["Project | None"]()
_SUPPRESSED = pytest.StashKey[list[dict[str, Any]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tensorsan").addoption(
        "--tensorsan", action="store_true", help="trace each test, and fail it with the origin of a NaN or Inf"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    # A project that makes all warnings errors does not mean these, unless it goes on to name them.
    filters = config.getini("filterwarnings")
    if blanket := [at for at, line in enumerate(filters) if line.rstrip(":") == "error"]:
        filters.insert(blanket[-1] + 1, "always:tensorsan:pytest.PytestWarning")
    if config.getoption("--tensorsan"):
        _project(config)


def _project(config: pytest.Config) -> Project | None:
    """It is read once, from the folder where pytest was started, since a fixture may change the working folder."""
    if _PROJECT not in config.stash:
        from tensorsan._trace import patterns, project

        try:
            config.stash[_PROJECT] = patterns.checked((), project.find(config.invocation_params.dir)).project
        except project.SettingsError as error:
            raise pytest.UsageError(f"tensorsan: {error}") from None
    return config.stash[_PROJECT]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    marker = item.get_closest_marker("tensorsan")
    options = dict(marker.kwargs) if marker else {}
    if not (options.pop("on", all(marker.args)) if marker else item.config.getoption("--tensorsan")):
        return (yield)
    from tensorsan._analyses.blame.ledger import CAME_IN, NO_SYMPTOM
    from tensorsan._analyses.health import stops_run
    from tensorsan._api.trace import NOTHING_TRACED, trace
    from tensorsan._render import phrases, plain_text
    from tensorsan._render.op_names import op_name
    from tensorsan._trace import patterns

    options["ignore"] = patterns.checked(options.get("ignore", ()), _project(item.config))
    watch = trace(on_fault="record", **options)
    try:
        with watch:
            yield
    except (Exception, pytest.fail.Exception):
        if watch.report.findings:
            item.add_report_section("call", "tensorsan", plain_text(watch.report))
        raise
    finally:
        report = watch.report
        item.stash[_SUPPRESSED] = [asdict(birth) for birth in report.ignored if birth.entry is not None]
    if any(map(stops_run, report.findings)):
        pytest.fail(plain_text(report, verbose=item.config.get_verbosity() > 1), pytrace=False)
    # A test that takes a few steps is seldom meant to learn.
    for finding in report.findings:
        item.warn(pytest.PytestWarning(f"tensorsan: {phrases.headline(finding)}"))
    for note in report.warnings:
        item.warn(pytest.PytestWarning(f"tensorsan: {phrases.warning(note)}"))
    # The test's own variables are gone by now, so a value that nothing used is not known to be dead or alive.
    for birth in report.ignored:
        if birth.reason.endswith(NO_SYMPTOM) and not birth.reason.startswith(CAME_IN):
            where = phrases.join(birth.op and op_name(birth.op), phrases.place(birth.file, birth.line))
            item.warn(pytest.PytestWarning(f"tensorsan: a NaN or Inf from {where}: {birth.reason}"))
    for part in report.unchecked:
        if part != NOTHING_TRACED:
            item.warn(pytest.PytestWarning(f"tensorsan did not check {part.what}: {part.why}"))
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" and (suppressed := item.stash.get(_SUPPRESSED, None)):
        # Plain data on a test's report reaches the main process under xdist too.
        vars(report)["tensorsan_suppressed"] = suppressed
    return report


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    if rows := [row for report in reports for row in getattr(report, "tensorsan_suppressed", ())]:
        from tensorsan._render import printable
        from tensorsan._render.caveats import suppressed_lines
        from tensorsan._report import Ignored

        terminalreporter.section("suppressed by tensorsan")
        for line in suppressed_lines((Ignored(**row) for row in rows), config.get_verbosity() > 1):
            terminalreporter.line(printable(line))
