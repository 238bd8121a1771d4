"""The commands, as Typer parses them."""

import inspect
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
# Each is a module here, with a function of the same name, and perhaps a USAGE and a CONTEXT.
_COMMANDS = ("run", "scan", "headroom", "explain", "show", "doctor")


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        # Typer would show an argument by its Python type, in brackets that differ between its versions.
        return ["[OPTIONS]", getattr(import_module(f"tensorsan._cli.{self.name}"), "USAGE", "")]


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
    app(prog_name="tensorsan")
