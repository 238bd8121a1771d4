"""Filling the page's templates from a report."""

from __future__ import annotations

import base64
import functools
import hashlib
import re
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Number, Operator, String

from tensorsan._render import comparison, differences, findings, op_names, phrases, scan, statuses
from tensorsan._render.html import chain, errors, grids, layers, notes, opening, plots, scale, table, tensors
from tensorsan._render.text import printable
from tensorsan._report import Report

_SEGMENT_END = re.compile(r"(?<=[./])(?=\D)")
_TOKEN_STYLES = {Keyword: "keyword", Operator.Word: "keyword", String: "string", Number: "number", Comment: "comment"}


def render(report: Report) -> str:
    return _environment().get_template("page.html").render(report=report)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": vars}
    environment.filters.update(
        tokens=_tokens, segments=_SEGMENT_END.split, at=lambda share: f"{share * 100:.2f}%", printable=printable
    )
    words = (comparison, differences, findings, op_names, phrases, scan, statuses)
    figures = (chain, errors, grids, layers, notes, opening, plots, scale, table, tensors)
    script = _read("page.js")
    environment.globals.update(
        {module.__name__.rpartition(".")[2]: module for module in (*words, *figures)},
        style=Markup(_read("page.css") + _read("figures.css")),
        script=Markup(script),
        # The page's policy lets this one script run, and nothing be fetched.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return environment


def _read(name: str) -> str:
    return files(__package__).joinpath("templates", name).read_text(encoding="utf-8")


def _tokens(source: str) -> Iterator[tuple[str | None, str]]:
    """A line of Python in pieces, each with its style."""
    lexer: Any = PythonLexer()
    for _, kind, text in lexer.get_tokens_unprocessed(source.strip()):
        yield next((style for family, style in _TOKEN_STYLES.items() if kind in family), None), text
