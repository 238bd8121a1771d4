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

from tensorsan._cli.onnx_options import Shape, refuse_shape_with_inputs
from tensorsan._cli.options import HtmlPath, JsonPath, Verbose, save_report
from tensorsan._cli.status import CLEAN, FINDING, UNCHECKED
from tensorsan._launch.command import LaunchError, resolve_command
from tensorsan._launch.merge import Evidence, merge
from tensorsan._launch.parts import Settings
from tensorsan._launch.supervisor import supervise
from tensorsan._origin import patterns
from tensorsan._origin.options import TraceOptions
from tensorsan._render import headline, printable
from tensorsan._render.phrases import count
from tensorsan._render.terminal import print_report
from tensorsan._report import Report, ReportError, Unchecked

# Whatever follows the program's name belongs to the program.
CONTEXT = {"allow_interspersed_args": False}
_FOR_PROGRAMS = ("from_step", "eager", "sync", "poison", "pdb")
_FOR_MODELS = ("inputs", "shape")


def run(
    context: typer.Context,
    program: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROGRAM", help="A script, a module after -m, any command, or a model.onnx."),
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module, as for python -m.")] = False,
    json: JsonPath = None,
    html: HtmlPath = None,
    keep_going: Annotated[bool, typer.Option("--keep-going", help="Do not stop at the first finding.")] = False,
    from_step: Annotated[
        int, typer.Option(min=0, metavar="N", help="Run at full speed until N optimizer steps are done.")
    ] = 0,
    eager: Annotated[bool, typer.Option("--eager", help="Turn torch.compile off, to look inside it.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 2 if any part went unchecked.")] = False,
    sync: Annotated[bool, typer.Option("--sync", help="Wait for each GPU op, to show its operands.")] = False,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="A module, node or file:line whose births are deliberate. Repeatable."),
    ] = None,
    poison: Annotated[bool, typer.Option("--poison", help="Fill `empty` buffers with NaN.")] = False,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger at the symptom.")] = False,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For a model: an .npz file of its inputs.", readable=False)
    ] = None,
    shape: Shape = None,
    verbose: Verbose = False,
) -> None:
    """Run a program, and say where its NaN or Inf was born. Options go before PROGRAM, unless it is a model."""
    words = program or []
    is_model = bool(words) and not module and words[0].lower().endswith(".onnx")
    if is_model and len(words) > 1:
        _run_with_options_anywhere(context, words)
    for name in _FOR_PROGRAMS if is_model else _FOR_MODELS:
        if context.params[name]:
            kind = "a program, not to an ONNX model" if is_model else "an ONNX model; a program's options go after it"
            raise LaunchError(f"--{name.replace('_', '-')} applies to {kind}")
    for pattern in ignore or ():
        try:
            patterns.parse(pattern)
        except ValueError as error:
            raise LaunchError(f"--ignore: {error}") from error
    reporter = _Reporter(json, html, strict=strict, verbose=verbose, keep_going=keep_going, pdb=pdb)
    if is_model:
        raise typer.Exit(_run_model(words[0], inputs, shape, ignore or [], reporter))
    command = resolve_command(words, module=module)
    trace = TraceOptions(
        ignore=tuple(ignore or ()), sync=sync, poison=poison, eager=eager, from_step=from_step, keep_going=keep_going
    )
    raise typer.Exit(supervise(command, Settings(trace, pdb), reporter.on_news, reporter.on_end))


def _run_with_options_anywhere(context: typer.Context, words: list[str]) -> None:
    """A model has no options of its own, so those after it are parsed too."""
    if context.allow_interspersed_args:
        raise LaunchError(f"{words[0]} takes no argument {words[1]!r}; give its inputs with --inputs")
    arguments = sys.argv[sys.argv.index("run") + 1 :]
    with context.command.make_context("run", arguments, context.parent, allow_interspersed_args=True) as again:
        context.command.invoke(again)


def _run_model(
    path: str, inputs: Path | None, shape: list[str] | None, ignore: list[str], reporter: "_Reporter"
) -> int:
    from tensorsan._onnx import feeds, locate, seeds

    refuse_shape_with_inputs(shape, inputs)
    feed, shapes = feeds.read(inputs) if inputs else None, seeds.parse_shapes(shape or ())
    reporter.save_for_now(Report(unchecked=(Unchecked(path, "its run did not end"),)))
    report = locate(path, feed, ignore=ignore, shapes=shapes)
    more = 0 if reporter.keep_going else max(0, len(report.findings) - 1)
    last_word = f"And {count(more, 'more finding')} (--keep-going lists them)." if more else None
    return reporter.conclude(replace(report, findings=report.findings[: len(report.findings) - more]), last_word)


@dataclass
class _Reporter:
    json: Path | None
    html: Path | None
    strict: bool
    verbose: bool
    keep_going: bool
    pdb: bool
    announced: set[str] = field(default_factory=set)

    def on_news(self, evidence: Evidence) -> None:
        report = _with_rerun_commands(merge(evidence))
        self.save_for_now(report)
        # The end may be hours away, so each finding gets a line at once. The debugger prints its own.
        for line in map(headline, report.findings if self.keep_going and not self.pdb else ()):
            if line not in self.announced:
                self.announced.add(line)
                print(f"tensorsan: {printable(line)}; going on", file=sys.stderr)

    def save_for_now(self, report: Report) -> None:
        """Should the launcher be killed too, the files hold the findings so far, never an earlier run's all-clear."""
        json, html = (
            path if path and (path.is_file() or not path.exists()) else None for path in (self.json, self.html)
        )
        with contextlib.suppress(ReportError):
            save_report(report, json=json, html=html)

    def on_end(self, evidence: Evidence) -> int:
        stopped = evidence.stopped and not self.keep_going
        last_word = "The program was stopped here (--keep-going lets it run on)." if stopped else None
        return self.conclude(_with_rerun_commands(merge(evidence)), last_word, traced=evidence.traced)

    def conclude(self, report: Report, last_word: str | None, *, traced: bool = True) -> int:
        problem = None
        try:
            save_report(report, json=self.json, html=self.html)
        except ReportError as error:
            problem = error
        if report.findings:
            print(file=sys.stderr)
        print_report(report, sys.stderr, verbose=self.verbose)
        if last_word:
            print(f"  {last_word}", file=sys.stderr)
        if problem:
            print(f"tensorsan: {printable(str(problem))}", file=sys.stderr)
        if report.findings:
            return FINDING
        if report.program_status:
            return report.program_status
        return UNCHECKED if problem or not traced or (self.strict and report.unchecked) else CLEAN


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
