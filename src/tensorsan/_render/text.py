"""Rows laid out as lines of text. Nothing here needs Rich, so an error's message can use it."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from tensorsan._render.report import report_rows
from tensorsan._render.row import Row
from tensorsan._report import Report

Line = list[tuple[str, str]]
"""Pieces of text, each with its tone, or "label" or "source"."""

_INDENT = 2
_LABEL_WIDTH = 8
_NARROWEST = 40
# Control characters, line separators, overrides of direction, and the stray bytes of a file's name.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain_text(report: Report, verbose: bool = False) -> str:
    """The report with no colour and no folded lines."""
    return "\n".join(plain_lines(report_rows(report, verbose)))


def plain_lines(rows: Iterable[Row]) -> Iterator[str]:
    return ("".join(text for text, _ in line) for line in lay_out(rows))


def printable(text: str) -> str:
    """Spell out escape codes, line breaks and the like: a name or a source line must not drive the terminal."""
    return _UNSAFE.sub(lambda match: repr(match[0])[1:-1], text)


def lay_out(all_rows: Iterable[Row], width: int | None = None) -> Iterator[Line]:
    """Yield the rows' lines, with prose folded to `width` if there is one."""
    rows = list(all_rows)
    while rows and rows[-1] == Row():
        rows.pop()
    margin = _INDENT + max([_LABEL_WIDTH, *(len(row.label or "") + 2 for row in rows)])
    for row in rows:
        text = printable(row.text)
        if row.label is None:
            yield [(text, row.tone)]
            continue
        folds = [text]
        if width and row.prose:
            room = max(width - margin, _NARROWEST)
            folds = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False) or folds
        line = [((" " * _INDENT + row.label).ljust(margin), "label"), (folds[0], row.tone)]
        if source := row.source.strip():
            line.append(("   " + printable(source), "source"))
        yield line
        for fold in folds[1:]:
            yield [(" " * margin, "plain"), (fold, row.tone)]
