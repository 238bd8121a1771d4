"""The --json and --html options: refusing a bad path before the work, and writing the files after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tensorsan._render.html import html_page, require_html_extra
from tensorsan._report import Report, ReportError
from tensorsan._report.atomic import ensure_writable, write_atomically

# For each option: the endings of its files' names, and how such a file starts.
_OWN_FILES = {"json": ((".json",), b"{"), "html": ((".html", ".htm"), b"<!doctype html>")}


def save_report(report: Report, *, json: Path | None, html: Path | None) -> None:
    """Write the files that were asked for. If one cannot be written the other still is, and ReportError is raised."""
    try:
        if json:
            report.save(json)
    finally:
        if html:
            with _writing(html):
                write_atomically(html, html_page(report))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReportError(f"cannot write the report to {path}: {error.strerror}") from error


def _refuse_bad_path(context: typer.Context, option: typer.CallbackParam, path: Path | None) -> Path | None:
    if path is None:
        return None
    kind = str(option.name)
    if kind == "html":
        require_html_extra()
    with _writing(path):
        ensure_writable(path)
        # `--json train.py ...` is a forgotten file name, and would cost the user their script or their weights.
        if path.suffix == ".py" or _holds_something_else(path, kind):
            what = "a Python file" if path.suffix == ".py" else "which holds something else"
            raise ReportError(f"will not write the report to {path}, {what}; name the report after --{kind}")
    if path.resolve() in [Path(other).resolve() for name in _OWN_FILES if (other := context.params.get(name))]:
        raise ReportError(f"--json and --html both name {path}; give each a file of its own")
    return path


def _holds_something_else(path: Path, kind: str) -> bool:
    suffixes, opening = _OWN_FILES[kind]
    if path.suffix.lower() in suffixes or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(len(opening) + 8)
    # A safetensors file starts with a length, whose first byte may be a brace.
    return bool(start) and (not start.startswith(opening) or b"\0" in start)


JsonPath = Annotated[
    Path | None,
    typer.Option("--json", metavar="FILE", help="Write the report as JSON.", callback=_refuse_bad_path, readable=False),
]
HtmlPath = Annotated[
    Path | None,
    typer.Option(
        "--html", metavar="FILE", help="Write the report as one web page.", callback=_refuse_bad_path, readable=False
    ),
]
