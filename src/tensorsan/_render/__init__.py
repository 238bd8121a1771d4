"""A report for people to read, made from the Report alone."""

from tensorsan._render.phrases import headline
from tensorsan._render.text import plain_text, printable

__all__ = ["headline", "plain_text", "printable"]
