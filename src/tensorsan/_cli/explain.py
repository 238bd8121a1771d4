"""`tensorsan explain`: say what a GPU library's status means, or what went wrong in a log."""

import os
import reprlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from tensorsan import status
from tensorsan._cli.report_files import JsonPath, text_stream
from tensorsan._errors import TensorsanError
from tensorsan._render.statuses import status_rows
from tensorsan._render.terminal import print_rows
from tensorsan._report import SCHEMA
from tensorsan._report.codec import dumps
from tensorsan._report.outputs import JSON, write_output
from tensorsan._report.redaction import redacted
from tensorsan._report.report import writing
from tensorsan.status._explain import Log
from tensorsan.status._libraries import LIBRARIES, library_named
from tensorsan.status._table import number_in

USAGE = "CODE | TEXT | LOGFILE... | -"
# A pasted message, or a negative code, may start with a dash.
CONTEXT = {"ignore_unknown_options": True}
_UNPACKERS = {".zst": "zstdcat", ".zip": "unzip -p"}


def explain(
    what: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    library: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Only this library: {', '.join(LIBRARIES)}.")
    ] = None,
    json: JsonPath = None,
) -> None:
    """Say what a GPU library's status means, or what went wrong in a log, root cause first.

    Give a number, a name, a pasted message, logs, or - for standard input.

    Exits with 2 if no status was recognised.
    """
    try:
        library = None if library is None else library_named(library)
    except ValueError as error:
        raise TensorsanError(str(error)) from error
    subject = _subject(what or [])
    try:
        statuses = status.explain(subject, library)
    except OSError as error:
        raise TensorsanError(f"cannot read {error.filename or 'the log'}: {error.strerror}") from error
    try:
        if json:
            with writing(json):
                write_output(json, dumps({"schema": SCHEMA, "statuses": redacted(statuses)}) + "\n", JSON)
    finally:
        if statuses:
            print_rows(status_rows(statuses), text_stream(json))
    if not statuses:
        raise TensorsanError(_nothing_in(subject, library))


def _subject(words: list[str]) -> str | list[Log]:
    if not words and (sys.stdin is None or sys.stdin.isatty()):
        raise TensorsanError("nothing to explain: give a number, a name, a message or a log, or - for standard input")
    words = words or ["-"]
    text = " ".join(words)
    files = [word for word in words if word != "-" and os.path.exists(word)]
    if number_in(text) is not None or not (words[0] == "-" or words[0] in files):
        return text
    if len(files) + words.count("-") < len(words):
        # Unless it is only the first word of a message, a log that is missing must not pass for a clean one.
        if status.explain(text):
            return text
        missing = next(word for word in words if word != "-" and word not in files)
        raise TensorsanError(f"cannot read {missing}: No such file or directory")
    for file in files:
        if unpacker := _UNPACKERS.get(Path(file).suffix):
            raise TensorsanError(f"{file} is compressed; pipe it in: {unpacker} FILE | tensorsan explain -")
    if "-" in words and sys.stdin is None:
        raise TensorsanError("cannot read standard input: it is closed")
    return [sys.stdin.buffer if word == "-" else Path(word) for word in words]


def _nothing_in(subject: str | list[Log], library: str | None) -> str:
    whose = LIBRARIES[library].title if library else "a GPU library"
    if not isinstance(subject, str):
        names = ", ".join(str(log) if isinstance(log, Path) else "standard input" for log in subject)
        return f"no failure of {whose} was recognised in {names}"
    if number_in(subject) is not None:
        return f"{subject} is not a known status of {whose}"
    short = reprlib.Repr()
    short.maxstring = 200
    return f"{short.repr(subject)} is not a file, and no status of {whose} was recognised in it"
