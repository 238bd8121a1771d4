"""`tensorsan compare`: say where a program's finite numbers go wrong, or that they differ only by rounding."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tensorsan._cli.options import Verbose, checked_ignore, repeated
from tensorsan._cli.report_files import HtmlPath, JsonPath
from tensorsan._cli.reporter import Reporter
from tensorsan._compare import comparing
from tensorsan._compare.models import ModelRunner, is_model
from tensorsan._compare.runner import WORDS, Runner
from tensorsan._launch.command import LaunchError, resolve_command
from tensorsan._launch.program_runner import ProgramRunner
from tensorsan._launch.shared_input import SharedInput

USAGE = "--against REFERENCE PROGRAM [ARGUMENT]..."
# Whatever follows the program's name belongs to the program.
CONTEXT = {"allow_interspersed_args": False}
_REFERENCES = f'{", ".join(WORDS)}, a command in quotes such as "python reference.py", or a model.onnx'


def compare(
    program: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    against: Annotated[str | None, typer.Option(metavar="REFERENCE", help=f"One of {_REFERENCES}.")] = None,
    module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module, as for python -m.")] = False,
    json: JsonPath = None,
    html: HtmlPath = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="End each run after N training steps.")] = None,
    ignore: Annotated[
        list[str] | None, repeated("--ignore", "PATTERN", "A module, node, file or file:line that is never blamed.")
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For a model: one .npz file of its inputs.", readable=False)
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Say where a program's finite numbers go wrong, or that they differ only by rounding.

    PROGRAM is a script, a module after -m, any command, or a model.onnx. Options go before it. It runs several times.
    The last run is unchanged, and alone writes to stdout.

    Exits with 3 on a finding; else with the program's own status, or 2 if the two could not be compared in full.
    """
    if not against:
        raise LaunchError(f"say what to compare with, before the program: --against {_REFERENCES}")
    suppressions = checked_ignore(ignore)
    sides = [program or [], *([] if against in WORDS else [_words_of(against)])]
    models = [words for words in sides if words and is_model(words[0])]
    if extra := next((words for words in models if len(words) > 1), None):
        raise LaunchError(f"{extra[0]} takes no argument {extra[1]!r}; options go before it")
    if inputs and not models:
        raise LaunchError("--inputs applies to an ONNX model; a program's options go after it")
    if not inputs and 0 < len(models) < len(sides):
        raise LaunchError(f"give {models[0][0]} the program's inputs with --inputs, as one .npz file")
    stdin = SharedInput()

    def runner_for(words: list[str], *, is_module: bool = False) -> Runner:
        if words not in models:
            return ProgramRunner(resolve_command(words, module=is_module), suppressions, steps, stdin)
        from tensorsan._frontends.onnx import feeds

        return ModelRunner(words[0], feeds.read(inputs) if inputs else None, suppressions)

    target, reference = runner_for(sides[0], is_module=module), runner_for(sides[1]) if sides[1:] else None
    report = comparing.compare(target, against, reference, suppressions, progress=True)
    reporter = Reporter(json, html, suppressions, strict=True, verbose=verbose, keep_going=False, pdb=False)
    raise typer.Exit(reporter.conclude(report, None))


def _words_of(against: str) -> list[str]:
    try:
        words = [against] if Path(against).is_file() else shlex.split(against)
        if words and not is_model(words[0]):
            resolve_command(words, module=False)
    except (ValueError, OSError, LaunchError) as error:
        raise LaunchError(f"--against {against}: {error}. It is one of {_REFERENCES}") from error
    return words
