"""`tensorsan run`: trace a program, and say where its NaN was born."""

import contextlib
import os
import shlex
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import typer

from tensorsan._cli.options import JsonPath, Verbose
from tensorsan._cli.status import CLEAN, FINDING, UNCHECKED
from tensorsan._launch.command import LaunchError, resolve_command
from tensorsan._launch.merge import Evidence, merge
from tensorsan._launch.parts import Settings
from tensorsan._launch.supervisor import supervise
from tensorsan._origin import patterns
from tensorsan._origin.options import TraceOptions
from tensorsan._render import headline, printable
from tensorsan._render.terminal import print_report
from tensorsan._report import Report, ReportError

# Whatever follows the program's name belongs to the program.
CONTEXT = {"allow_interspersed_args": False}


def run(
    program: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROGRAM", help="A script, a module after -m, or any command, with its arguments."),
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module, as for python -m.")] = False,
    json: JsonPath = None,
    keep_going: Annotated[bool, typer.Option("--keep-going", help="Do not stop at the first finding.")] = False,
    from_step: Annotated[
        int, typer.Option(min=0, metavar="N", help="Run at full speed until N optimizer steps are done.")
    ] = 0,
    eager: Annotated[bool, typer.Option("--eager", help="Turn torch.compile off, to look inside it.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 2 if any part went unchecked.")] = False,
    sync: Annotated[bool, typer.Option("--sync", help="Wait for each GPU op, to show its operands.")] = False,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="A module or file:line whose births are deliberate. May be repeated."),
    ] = None,
    poison: Annotated[bool, typer.Option("--poison", help="Fill `empty` buffers with NaN.")] = False,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger at the symptom.")] = False,
    verbose: Verbose = False,
) -> None:
    """Run a program, and say where its NaN or Inf was born. Options go before PROGRAM."""
    command = resolve_command(program or (), module=module)
    for pattern in ignore or ():
        try:
            patterns.parse(pattern)
        except ValueError as error:
            raise LaunchError(f"--ignore: {error}") from error
    trace = TraceOptions(
        ignore=tuple(ignore or ()), sync=sync, poison=poison, eager=eager, from_step=from_step, keep_going=keep_going
    )
    reporter = _Reporter(json, strict=strict, verbose=verbose, keep_going=keep_going, pdb=pdb)
    raise typer.Exit(supervise(command, Settings(trace, pdb), reporter.on_news, reporter.on_end))


@dataclass
class _Reporter:
    json: Path | None
    strict: bool
    verbose: bool
    keep_going: bool
    pdb: bool
    announced: set[str] = field(default_factory=set)

    def on_news(self, evidence: Evidence) -> None:
        report = _with_rerun_commands(merge(evidence))
        # Should the launcher be killed too, the file holds the findings so far, and never an earlier run's all-clear.
        if self.json and (self.json.is_file() or not self.json.exists()):
            with contextlib.suppress(ReportError):
                report.save(self.json)
        # The end may be hours away, so each finding gets a line at once. The debugger prints its own.
        for line in map(headline, report.findings if self.keep_going and not self.pdb else ()):
            if line not in self.announced:
                self.announced.add(line)
                print(f"tensorsan: {printable(line)}; going on", file=sys.stderr)

    def on_end(self, evidence: Evidence) -> int:
        report = _with_rerun_commands(merge(evidence))
        problem = None
        try:
            if self.json:
                report.save(self.json)
        except ReportError as error:
            problem = error
        if report.findings:
            print(file=sys.stderr)
        print_report(report, sys.stderr, verbose=self.verbose)
        if evidence.stopped and not self.keep_going:
            print("  The program was stopped here (--keep-going lets it run on).", file=sys.stderr)
        if problem:
            print(f"tensorsan: {printable(str(problem))}", file=sys.stderr)
        if report.findings:
            return FINDING
        if report.program_status:
            return report.program_status
        return UNCHECKED if problem or not evidence.traced or (self.strict and report.unchecked) else CLEAN


def _with_rerun_commands(report: Report) -> Report:
    findings = (replace(each, rerun=each.rerun and _own_command_with(each.rerun)) for each in report.findings)
    return replace(report, findings=tuple(findings))


def _own_command_with(flag: str) -> str:
    """The command that the user typed, with one more flag."""
    launcher, arguments = sys.argv[:1], sys.argv[1:]
    if os.path.basename(launcher[0]) == "__main__.py":
        launcher = sys.orig_argv[: -len(arguments)]
    elif shutil.which("tensorsan") == launcher[0]:
        launcher = ["tensorsan"]
    after_run = arguments.index("run") + 1
    return shlex.join([*launcher, *arguments[:after_run], flag, *arguments[after_run:]])
