"""The commands, as Typer parses them."""

import difflib
import inspect
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tensorsan._cli.report_files import KINDS, claim
from tensorsan._cli.words import outputs_and_others
from tensorsan._report import ReportError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
# Each is a module here, with a function of the same name, and perhaps a USAGE and a CONTEXT.
_COMMANDS = ("run", "compare", "scan", "headroom", "explain", "show", "doctor")


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        # Typer would show an argument by its Python type, in brackets that differ between its versions.
        return ["[OPTIONS]", getattr(import_module(f"tensorsan._cli.{self.name}"), "USAGE", "")]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        problem = self.claim_outputs(args)
        rest = super().parse_args(ctx, args)
        # `run` raises it later, since a program that cannot be run is the first thing to tell.
        ctx.obj = problem
        if problem and self.name != "run":
            raise problem
        return rest

    def claim_outputs(self, words: list[str]) -> ReportError | None:
        """It comes before the parser, so that no way of failing leaves an earlier result in the files."""
        options: list[Any] = [each for each in self.params if each.param_type_name == "option"]
        takes_value = {flag: not option.is_flag for option in options for flag in option.opts}
        outputs, others = outputs_and_others(words, takes_value, KINDS, runs_a_program=self.name in ("run", "compare"))
        try:
            # The JSON of `explain` is a list of statuses, and an empty list would read as an all-clear.
            claim(outputs, [*others, "/dev/stdin"], as_reports=self.name != "explain")
        except ReportError as error:
            return error
        return None


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tensorsan {version('tensorsan')}")
        raise typer.Exit


@app.callback()
def _tensorsan(
    _version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """A sanitizer for tensor programs: where a NaN was born, why, and what to change."""


def dispatch() -> None:
    # Only the command that was asked for is loaded, since the imports of the others may take longer than it does.
    for name in [word for word in sys.argv[1:2] if word in _COMMANDS] or _COMMANDS:
        module = import_module(f"tensorsan._cli.{name}")
        command, context = getattr(module, name), getattr(module, "CONTEXT", None)
        summary = inspect.cleandoc(command.__doc__ or "").partition("\n\n")[0]
        app.command(cls=_Command, context_settings=context, short_help=summary)(command)
    words = sys.argv[1:]
    if words and words[0] not in (*_COMMANDS, "--version"):
        # A command that is misspelt, missing or after an option is refused before it sees its words.
        name, rest = _command_meant(words)
        group: Any = typer.main.get_command(app)
        group.commands[name].claim_outputs(rest)
    app(prog_name="tensorsan")


def _command_meant(words: list[str]) -> tuple[str, list[str]]:
    """Its name, and the other words."""
    if words[0].isalpha() and (close := difflib.get_close_matches(words[0], _COMMANDS, n=1)):
        return close[0], words[1:]
    for place, word in enumerate(words):
        if word in _COMMANDS:
            return word, words[:place] + words[place + 1 :]
    return "run", words
