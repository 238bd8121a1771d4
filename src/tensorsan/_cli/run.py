"""`tensorsan run`: trace a program, and say where its NaN was born."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tensorsan._cli.options import Shape, Verbose, checked_ignore, refuse_shape_with_inputs, repeated
from tensorsan._cli.report_files import HtmlPath, JsonPath
from tensorsan._cli.reporter import Reporter
from tensorsan._guard.options import Options, checked_options
from tensorsan._launch.command import LaunchError, resolve_command
from tensorsan._launch.process_report import GuardSettings, Settings
from tensorsan._launch.supervisor import supervise
from tensorsan._render.phrases import count
from tensorsan._report import Report, Unchecked
from tensorsan._trace.options import TraceOptions

USAGE = "PROGRAM [ARGUMENT]..."
# Whatever follows the program's name belongs to the program.
CONTEXT = {"allow_interspersed_args": False}
_FOR_PROGRAMS = ("from_step", "eager", "sync", "poison", "pdb", "guard")
_FOR_TRACES = ("keep_going", "from_step", "eager", "sync", "ignore", "poison", "pdb")
_FOR_GUARDS = ("on_fault", "max_skips", "dump", "no_spikes")
_FOR_MODELS = ("inputs", "shape")
_ONE_BATCH = "`run` takes one file of inputs, and `headroom` takes many"


def run(
    context: typer.Context,
    program: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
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
        repeated("--ignore", "PATTERN", "A module, node, file or file:line whose NaNs and Infs are suppressed."),
    ] = None,
    poison: Annotated[bool, typer.Option("--poison", help="Fill `empty` buffers with NaN.")] = False,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger at the symptom.")] = False,
    guard: Annotated[
        bool, typer.Option("--guard", help="Trace nothing: check each update, and hold back a bad one. For long runs.")
    ] = False,
    on_fault: Annotated[
        str | None, typer.Option(metavar="raise|skip", help="With --guard: stop at a fault, or skip its step.")
    ] = None,
    max_skips: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="With --guard: the most skips in a row; 10 if not given.")
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="With --guard: keep each bad batch there.", readable=False)
    ] = None,
    no_spikes: Annotated[bool, typer.Option("--no-spikes", help="With --guard: do not look for spikes.")] = False,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="For a model: one .npz file of its inputs.", readable=False),
    ] = None,
    shape: Shape = None,
    verbose: Verbose = False,
) -> None:
    """Run a program, and say where its NaN or Inf was born.

    PROGRAM is a script, a module after -m, any command, or a model.onnx. Options go before it, unless it is a model.

    Exits with 3 on a finding; else with the program's own status, or 2 if nothing was traced.
    """
    words = program or []
    is_model = bool(words) and not module and words[0].lower().endswith(".onnx")
    if is_model and len(words) > 1:
        _run_with_options_anywhere(context, words)
    for name in _FOR_PROGRAMS if is_model else _FOR_MODELS:
        if context.params[name]:
            kind = "a program, not to an ONNX model" if is_model else "an ONNX model; a program's options go after it"
            raise LaunchError(f"--{name.replace('_', '-')} applies to {kind}")
    for name in _FOR_TRACES if guard else _FOR_GUARDS:
        if context.params[name] or (name == "max_skips" and max_skips == 0):
            kind = "a trace, and --guard traces nothing" if guard else "the guard; add --guard"
            raise LaunchError(f"--{name.replace('_', '-')} applies to {kind}")
    guarding = _guard_settings(on_fault, max_skips, dump, spikes=not no_spikes) if guard else None
    suppressions = checked_ignore(ignore)
    command = [] if is_model else resolve_command(words, module=module)
    if refusal_of_outputs := context.obj:
        raise refusal_of_outputs
    reporter = Reporter(json, html, suppressions, strict=strict, verbose=verbose, keep_going=keep_going, pdb=pdb)
    if is_model:
        raise typer.Exit(_run_model(words[0], inputs, shape, reporter))
    trace = TraceOptions(
        ignore=suppressions, sync=sync, poison=poison, eager=eager, from_step=from_step, keep_going=keep_going
    )
    raise typer.Exit(supervise(command, Settings(trace, pdb, guard=guarding), reporter.on_news, reporter.on_end))


def _guard_settings(on_fault: str | None, max_skips: int | None, dump: Path | None, *, spikes: bool) -> GuardSettings:
    if on_fault not in (None, "raise", "skip"):
        raise LaunchError(f"--on-fault is raise or skip, not {on_fault!r}")
    try:
        options = checked_options(on_fault or "raise", Options.max_skips if max_skips is None else max_skips, dump)
    except ValueError as error:
        raise LaunchError(f"--{error}") from error
    return GuardSettings(options.on_fault, options.max_skips, None if dump is None else str(options.dump), spikes)


def _run_with_options_anywhere(context: typer.Context, words: list[str]) -> None:
    """A model has no options of its own, so those after it are parsed too."""
    if context.allow_interspersed_args:
        remedy = _ONE_BATCH if context.params["inputs"] else "give its inputs with --inputs"
        raise LaunchError(f"{words[0]} takes no argument {words[1]!r}; {remedy}")
    arguments = sys.argv[sys.argv.index("run") + 1 :]
    with context.command.make_context("run", arguments, context.parent, allow_interspersed_args=True) as again:
        context.command.invoke(again)


def _run_model(path: str, batches: list[Path] | None, shape: list[str] | None, reporter: Reporter) -> int:
    from tensorsan._frontends.onnx import feeds, seeds
    from tensorsan._tracers.onnx import locate

    refuse_shape_with_inputs(shape, batches)
    if batches and len(batches) > 1:
        raise LaunchError(f"--inputs is given {len(batches)} times; {_ONE_BATCH}")
    inputs = batches[0] if batches else None
    if inputs and inputs.is_dir():
        raise LaunchError(f"{inputs} is a folder; {_ONE_BATCH}")
    feed, shapes = feeds.read(inputs) if inputs else None, seeds.parse_shapes(shape or ())
    reporter.save_for_now(Report(unchecked=(Unchecked(path, "its run did not end"),)))
    report = locate(path, feed, ignore=reporter.suppressions, shapes=shapes)
    more = 0 if reporter.keep_going else max(0, len(report.findings) - 1)
    last_word = f"And {count(more, 'more finding')} (--keep-going lists them)." if more else None
    return reporter.conclude(replace(report, findings=report.findings[: len(report.findings) - more]), last_word)
