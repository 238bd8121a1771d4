"""Filling the page's template from a report."""

from markupsafe import escape

from tensorsan._render.text import plain_text
from tensorsan._report import Report


def render(report: Report) -> str:
    return f'<!doctype html>\n<meta charset="utf-8"><pre>{escape(plain_text(report, verbose=True))}</pre>\n'
