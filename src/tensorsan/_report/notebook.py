"""Rewords a report for a notebook, which has cells in place of files, and no command line."""

from __future__ import annotations

import dataclasses
import re
import sys
from typing import Any

from tensorsan._report.redaction import Redactor
from tensorsan._report.report import Report

# ipykernel names a cell's code after a temporary file, and IPython by itself after the cell's number.
_CELL = re.compile(r"(?:/[^\s/]+)*/ipykernel_\d+/\d+\.py|<ipython-input-\d+-\w+>")
_EAGER = 'torch.compiler.set_stance("force_eager")'
_ADVICE = [
    (re.compile(flag), replacement)
    for flag, replacement in (
        (r"(?i)(run) the program under `tensorsan run[^`]*`(?: without --guard)?", r"\1 the cell under `%%tensorsan`"),
        (r",? with (?:--from-step|a step) a little before this (?:step|one)", ""),
        (r"`tensorsan run --(sync|poison)`", r"`%%tensorsan \1=True`"),
        (r"`tensorsan run`(?: without --guard)?", "`%%tensorsan`"),
        (r"^--(sync|poison)$", r"%%tensorsan \1=True"),
        (r"^--eager$", f"after {_EAGER}"),
        (r"--(sync|poison)\b", r"\1=True"),
        (r"--eager\b", _EAGER),
        (r"--against (\w+)", r'against="\1"'),
        (r"--allow\b", "allow="),
        (r" with --steps\b", ""),
    )
]
_HINT = re.compile(r" \(--(?:verbose|all) [\w ]+\)")


def shell() -> Any:
    """The running IPython, if there is one."""
    get = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get and get()


def reworded(report: Report) -> Report:
    """One that has its `run` is left as it is: it has been reworded, or was made elsewhere."""
    if report.run is not None or shell() is None:
        return report
    report = _Rewriter().tree(report)
    # A cell's number changes each time that it runs, so it cannot go into pyproject.toml.
    findings = (
        dataclasses.replace(each, entry=None) if (each.origin.file or "").startswith("Cell In[") else each
        for each in report.findings
    )
    return dataclasses.replace(report, findings=tuple(findings))


def without_hints(text: str) -> str:
    """Such as "(--verbose lists them)". A notebook shows all of a report as a page."""
    return text if shell() is None else _HINT.sub("", text)


class _Rewriter(Redactor):
    """It borrows the walk over a report's texts."""

    def name(self, name: str) -> str:
        return _CELL.sub(_cell_name, name)

    def text(self, text: str, *, is_python: bool = False) -> str:
        if is_python:
            return text
        for flag, replacement in _ADVICE:
            text = flag.sub(replacement, text)
        return self.name(text)


def _cell_name(file: re.Match[str]) -> str:
    return " ".join(shell().compile.format_code_name(file[0]) or (file[0],))
