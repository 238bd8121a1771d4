"""Runs the scripts of programs/ as a user would, many to a process, since importing their libraries takes longest."""

import contextlib
import io
import re
import runpy
from pathlib import Path

import tensorsan as ts

FOLDER = Path(__file__).parent / "programs"
FAULTY, HEALTHY = sorted(FOLDER.glob("fault_*.py")), sorted(FOLDER.glob("healthy_*.py"))


def answer_of(script):
    """The file, line and cause that its comment `# origin: CAUSE` gives."""
    lines = enumerate(script.read_text().splitlines(), 1)
    ((line, cause),) = [(number, found[1]) for number, text in lines if (found := re.search(r"# origin: (\w+)", text))]
    return script.name, line, cause


def named_by(report):
    return [(Path(each.origin.file).name, each.origin.line, each.cause) for each in report.findings[:1]]


def output_of(script):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(script), run_name="__main__")
    return printed.getvalue()


def traced(script):
    """The report, and what the script printed if it ran to its end."""
    printed = None
    # A script may raise an error of its own at a NaN.
    with contextlib.suppress(ts.NumericsError, RuntimeError), ts.trace() as trace:
        printed = output_of(script)
    return trace.report, printed
