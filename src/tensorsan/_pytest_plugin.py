"""`pytest --tensorsan` and `@pytest.mark.tensorsan`. Until a test is traced, nothing else of tensorsan is loaded."""

from __future__ import annotations

from collections.abc import Generator

import pytest

_MARKER = (
    "tensorsan(on=True, *, ignore=(), sync=False, poison=False): trace this test, and fail it with the origin of a "
    "NaN or Inf that does harm; tensorsan(False) leaves it out of --tensorsan"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tensorsan").addoption(
        "--tensorsan", action="store_true", help="trace each test, and fail it with the origin of a NaN or Inf"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    marker = item.get_closest_marker("tensorsan")
    options = dict(marker.kwargs) if marker else {}
    if not (options.pop("on", all(marker.args)) if marker else item.config.getoption("--tensorsan")):
        return (yield)
    from tensorsan._api.trace import NOTHING_TRACED, trace
    from tensorsan._origin.ledger import NO_SYMPTOM
    from tensorsan._render import phrases, plain_text

    watch = trace(on_fault="record", **options)
    try:
        with watch:
            yield
    except (Exception, pytest.fail.Exception):
        if watch.report.findings:
            item.add_report_section("call", "tensorsan", plain_text(watch.report))
        raise
    report = watch.report
    if report.findings:
        pytest.fail(plain_text(report, verbose=item.config.get_verbosity() > 1), pytrace=False)
    for note in report.warnings:
        item.warn(pytest.PytestWarning(f"tensorsan: {phrases.join(note.what, phrases.place(note.file, note.line))}"))
    # The test's own variables are gone by now, so a value that nothing used is not known to be dead or alive.
    for birth in report.ignored:
        if birth.reason.endswith(NO_SYMPTOM):
            where = phrases.join(birth.op, phrases.place(birth.file, birth.line))
            item.warn(pytest.PytestWarning(f"tensorsan: a NaN or Inf from {where}: {birth.reason}"))
    for part in report.unchecked:
        if part != NOTHING_TRACED:
            item.warn(pytest.PytestWarning(f"tensorsan did not check {part.what}: {part.why}"))
    return None
