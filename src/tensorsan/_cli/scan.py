"""`tensorsan scan`: is this checkpoint healthy?"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any

import typer

from tensorsan._cli.options import HtmlPath, JsonPath, save_report
from tensorsan._cli.status import status_of

# A scan that is over sooner needs no bar, nor the time to import one.
_SECONDS_BEFORE_A_BAR = 0.3


def _patterns(name: str, help: str) -> Any:
    return typer.Option(name, metavar="PATTERN", help=f"{help} May be repeated.")


def scan(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, patterns or hf://owner/name.")],
    include: Annotated[list[str] | None, _patterns("--include", "Scan only the tensors with such a name.")] = None,
    exclude: Annotated[list[str] | None, _patterns("--exclude", "Leave out the tensors with such a name.")] = None,
    allow: Annotated[list[str] | None, _patterns("--allow", "Accept NaN and Inf in tensors with such a name.")] = None,
    fits: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Warn of values that would overflow it, such as float16.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", "--verbose", "-v", help="List every tensor, warning and file passed over.")
    ] = False,
    json: JsonPath = None,
    html: HtmlPath = None,
) -> None:
    """Look for NaN, Inf and damage in checkpoints, without loading them."""
    from tensorsan._files import counting
    from tensorsan._files.scanning import Plan, without_collection
    from tensorsan._render.terminal import print_report

    with without_collection():
        plan = Plan(paths, include or (), exclude or (), allow or (), fits)
        with _progress_bar() as progress:
            results = (_shared_count() or counting.count)(plan.tensors, progress)
        if results is None:  # rank 0 speaks for all
            return
        report = plan.report(results)
        try:
            save_report(report, json=json, html=html)
        finally:
            print_report(report, sys.stdout, verbose=everything)
    raise typer.Exit(status_of(report))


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
