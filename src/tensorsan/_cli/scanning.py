"""What `tensorsan scan` does once its words are parsed."""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tensorsan._cli.exit_status import CLEAN, status_of
from tensorsan._files import counting
from tensorsan._files.scanning import Plan, without_collection
from tensorsan._render.terminal import print_report
from tensorsan._report import Report

# A scan that is over sooner needs no bar, nor the time to import one.
_SECONDS_BEFORE_A_BAR = 0.3


def _print(report: Report) -> int:
    print_report(report, sys.stdout)
    return status_of(report)


def scan_and_print(paths: Sequence[str], conclude: Callable[[Report], int] = _print, **options: Any) -> int:
    """Return the exit status, which `conclude` gives once it has shown the report. `options` are those of `ts.scan`."""
    with without_collection():
        plan = Plan(paths, **options)
        with _progress_bar() as progress:
            results = (_shared_count() or counting.count)(plan.tensors, progress)
        if results is None:  # rank 0 speaks for all
            return CLEAN
        report = plan.report(results)
        status = conclude(report)
        gc.freeze()  # the process is about to end, and a last collection would only delay that
    return status


def _shared_count() -> Any:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    from tensorsan._files import ranks

    return ranks.count if ranks.is_worker() else None


@contextmanager
def _progress_bar() -> Iterator[Any]:
    due, bar = time.monotonic() + _SECONDS_BEFORE_A_BAR, None

    def advance(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and done < total and time.monotonic() > due:
            from rich import progress
            from rich.console import Console

            columns = (
                progress.BarColumn,
                progress.DownloadColumn,
                progress.TransferSpeedColumn,
                progress.TimeRemainingColumn,
            )
            bar = progress.Progress(
                "scanning", *(column() for column in columns), console=Console(stderr=True), transient=True
            )
            bar.add_task("", total=total, completed=done)
            stack.enter_context(bar)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield advance if sys.stderr.isatty() else None
