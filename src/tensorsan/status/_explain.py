"""`explain`: from a number, a name, a message or a log to the statuses that it stands for."""

from __future__ import annotations

import bz2
import errno
import gzip
import io
import lzma
import operator
import os
import re
import traceback
import zlib
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, SupportsIndex, cast

from tensorsan.status._libraries import LIBRARIES, library_named, library_of
from tensorsan.status._model import Explanation, Status
from tensorsan.status._table import find, number_in, spelling, tables

Log = str | os.PathLike[str] | IO[bytes] | io.TextIOWrapper | io.StringIO

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_LONGEST_PHRASE = 1000
_SHORTEST_PART = 12
_TYPED = re.compile(
    rf"(?:({'|'.join(sorted(LIBRARIES, reverse=True)).replace('_', '[_ ]')}) )?(?:(?:error|status|code):? )*(.+)"
)
"""Such as "cublas 13", "error 700" or "cuda out of memory"."""


def explain(
    what: SupportsIndex | str | BaseException | Log | list[Log], library: str | None = None
) -> tuple[Explanation, ...]:
    """Say what a number, a name, a message or an exception means, or what went wrong in logs, root cause first.

    A log is a path or an open file. With `library`, only its statuses are returned. The result is empty if nothing was
    recognised.
    """
    libraries = list(LIBRARIES)
    if chosen := (library_of(type(what)) if library is None else library_named(library)):
        libraries = ["cudnn", "cudnn8"] if chosen == "cudnn" else [chosen]
    if isinstance(what, SupportsIndex):
        what = str(operator.index(what))
    if isinstance(what, str) and number_in(what) is None and os.path.isfile(what):
        what = Path(what)
    if isinstance(what, BaseException):
        # With no frames, since a line of source may name any status.
        found = explain_log("".join(traceback.format_exception(what, limit=0)))
    elif isinstance(what, str):
        return _explain_text(what, libraries)
    else:
        found, opening = _read(what if isinstance(what, list) else [what])
        if not found and opening is not None:
            return _explain_text(opening, libraries)
    return tuple(each for each in found if each.library in libraries)


def explain_log(text: str) -> tuple[Explanation, ...]:
    return _read([io.BytesIO(text.encode(errors="ignore"))])[0]


def _explain_text(text: str, libraries: list[str]) -> tuple[Explanation, ...]:
    phrase = text.strip().strip("\ufeff'\"`.:") if len(text) <= _LONGEST_PHRASE else ""
    if exact := _listed(_by_number_or_name(phrase, libraries)):
        return exact
    if found := tuple(each for each in explain_log(text) if each.library in libraries):
        return found
    if typed := _TYPED.fullmatch(phrase.lower()):
        named = [each for each in libraries if not typed[1] or each == library_named(typed[1])]
        if loose := _by_number_or_name(typed[2], named) or _by_loose_words(typed[2], named):
            return _listed(loose)
    return _listed(_by_loose_words(phrase.lower(), libraries))


def _by_number_or_name(phrase: str, libraries: list[str]) -> list[Status]:
    if len(phrase.split()) != 1:
        return []
    found = [status for library in libraries if (status := find(library, phrase))]
    exact = [status for status in found if status.name.lower() == phrase.lower()]
    return exact or [status for status in found if spelling(status.name) == spelling(phrase)] or found


def _by_loose_words(phrase: str, libraries: list[str]) -> list[Status]:
    """For what a person typed: a name in any case among other words, or a message or a good part of one."""
    statuses = [status for library in libraries for status in tables()[library].by_code.values() if status.failure]
    words = {spelling(word.strip("()[]'\"`.,:;?!")) for word in phrase.split()}
    named = [status for status in statuses if status.library != "tensorrt" and spelling(status.name) in words]
    worded = [status for status in statuses if phrase and phrase == status.message.lower().rstrip(".")]
    return named or worded or [s for s in statuses if len(phrase) >= _SHORTEST_PART and phrase in s.message.lower()]


def _listed(statuses: Iterable[Status]) -> tuple[Explanation, ...]:
    return tuple(Explanation(**asdict(status)) for status in dict.fromkeys(statuses))


def _read(logs: list[Log]) -> tuple[tuple[Explanation, ...], str | None]:
    """Also return the whole text if it is so short that it may be a bare number or name."""
    # It loads NumPy and compiles patterns, which a program that only checks statuses does not need.
    from tensorsan.status._tally import Tally

    tally = Tally()
    for log in logs:
        if isinstance(log, str | os.PathLike):
            with _OPENERS.get(Path(log).suffix, open)(log, "rb") as file:
                try:
                    tally.read(file, os.fspath(log))
                except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                    raise OSError(errno.EIO, str(error), os.fspath(log)) from error
        elif isinstance(log, io.StringIO):
            tally.read(io.BytesIO(log.read().encode(errors="ignore")))
        elif hasattr(log, "read"):
            tally.read(cast(IO[bytes], getattr(log, "buffer", log)))
        else:
            raise TypeError(
                f"explain takes a number, a string, an exception, a Path or a file, not {type(log).__name__}"
            )
    return tally.explanations(), tally.short_text
