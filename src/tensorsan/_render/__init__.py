"""A report for people to read, made from the Report alone."""

from tensorsan._render.html import notebook_html
from tensorsan._render.phrases import headline
from tensorsan._render.text import plain_text, printable
from tensorsan._report.report import Report, renderers

# `ts.Report` is taken from here, so that whoever has the class has its renderers too.
__all__ = ["Report", "headline", "plain_text", "printable"]

renderers.update({"html": notebook_html, "text": plain_text})
