"""The `tensorsan` command."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from tensorsan._cli.doctor import doctor
from tensorsan._cli.run import run
from tensorsan._cli.show import show
from tensorsan._cli.status import UNCHECKED
from tensorsan._errors import TensorsanError
from tensorsan._render import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
# Whatever follows the program's name belongs to the program.
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(show)
app.command()(doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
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
    try:
        app(prog_name="tensorsan")
    except TensorsanError as error:
        print(f"tensorsan: {printable(str(error))}", file=sys.stderr)
        sys.exit(UNCHECKED)
