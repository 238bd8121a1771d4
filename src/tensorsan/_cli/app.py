"""The commands, as Typer parses them."""

import sys
from importlib import import_module
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
# Each is a module here, with a function of the same name.
_COMMANDS = ("run", "scan", "headroom", "explain", "show", "doctor")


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
        app.command(context_settings=getattr(module, "CONTEXT", None))(getattr(module, name))
    app(prog_name="tensorsan")
