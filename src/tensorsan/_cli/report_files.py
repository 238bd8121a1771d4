"""The --json and --html files: refusing a bad path before the work, and writing them after it."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TextIO

import typer

from tensorsan._cli.exit_status import FINDING, UNCHECKED, status_of
from tensorsan._render import printable
from tensorsan._render.html import html_page, require_html_extra
from tensorsan._render.terminal import print_report
from tensorsan._report import Report, ReportError, Unchecked
from tensorsan._report.atomic import descriptor_named, ensure_writable, is_stream, write_atomically
from tensorsan._report.outputs import JSON, PAGE, ensure_replaceable, has_content, is_same_file, write_output
from tensorsan._report.report import writing
from tensorsan._streams import print_to_stderr

KINDS = {"--json": JSON, "--html": PAGE}
_UNFINISHED = Report(unchecked=(Unchecked("everything", "the command failed, was interrupted or is still running"),))

JsonPath = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the report as JSON.", readable=False)
]
HtmlPath = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write the report as one web page.", readable=False)
]


def save_report(report: Report, *, json: Path | None, html: Path | None) -> None:
    """Write the files that were asked for. If one cannot be written the other still is, and ReportError is raised."""
    try:
        if json:
            report.save(json)
    finally:
        if html:
            with writing(html):
                write_output(html, html_page(report), PAGE)


def save_and_print(report: Report, *, json: Path | None, html: Path | None, verbose: bool) -> int:
    """Return the exit status. The files come first, since a pager may hold the text up for good."""
    problem = None
    try:
        save_report(report, json=json, html=html)
    except ReportError as error:
        problem = error
    print_report(report, text_stream(json, html), verbose=verbose)
    if problem is None:
        return status_of(report)
    print_to_stderr(f"tensorsan: {printable(str(problem))}")
    return FINDING if report.findings else UNCHECKED


def text_stream(*outputs: Path | None) -> TextIO:
    """After `--json /dev/stdout > FILE`, that file holds the report alone."""
    taken = any(path and descriptor_named(path) == 1 and path.is_file() for path in outputs)
    return sys.stderr if taken else sys.stdout


def claim(outputs: Mapping[str, Path], others: Iterable[str], *, as_reports: bool) -> None:
    """Take the earlier results out of the files that may be replaced, and raise ReportError if any may not.

    `outputs` has each file by its option, and `others` are the rest of the command's words.
    """
    problems = []
    for option, path in outputs.items():
        try:
            with writing(path):
                refuse_if_read(path, others)
                ensure_replaceable(path, KINDS[option])
                if has_content(path):
                    _mark_unfinished(path, option, as_reports)
                ensure_writable(path)
            if path.suffix == ".py":
                raise ReportError(f"will not write the report to {path}, a Python file; name the report after {option}")
        except ReportError as problem:
            problems.append(problem)
    if "--html" in outputs:
        require_html_extra()
    if len(outputs) > 1 and is_same_file(*outputs.values()):
        raise ReportError(f"--json and --html both name {outputs['--json']}; give each a file of its own")
    if problems:
        raise problems[0]


def refuse_if_read(output: Path, inputs: Iterable[str]) -> None:
    if not is_stream(output) and any(is_same_file(output, each) for each in inputs):
        raise ReportError(f"will not write the report to {output}, which the command also uses; name another file")


def _mark_unfinished(path: Path, option: str, as_report: bool) -> None:
    if not os.access(path, os.W_OK):
        return
    if as_report:
        with suppress(OSError, ReportError):
            write_atomically(path, _UNFINISHED.to_json() if option == "--json" else html_page(_UNFINISHED))
            return
    # This works on a full disk too, and in a folder that takes no new file.
    os.truncate(path, 0)
