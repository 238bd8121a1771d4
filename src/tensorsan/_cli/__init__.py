"""The `tensorsan` command."""

import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from tensorsan._cli.status import UNCHECKED
from tensorsan._errors import TensorsanError
from tensorsan._render import printable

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


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Only the command that was asked for is loaded, since a scan may take less time than the imports of the others.
    for name in [word for word in sys.argv[1:2] if word in _COMMANDS] or _COMMANDS:
        module = import_module(f"tensorsan._cli.{name}")
        app.command(context_settings=getattr(module, "CONTEXT", None))(getattr(module, name))
    try:
        app(prog_name="tensorsan")
    except TensorsanError as error:
        print(f"tensorsan: {printable(str(error))}", file=sys.stderr)
        sys.exit(UNCHECKED)
