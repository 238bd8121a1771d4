"""`tensorsan scan`: is this checkpoint healthy?"""

from functools import partial
from typing import Annotated, Any

import typer

from tensorsan._cli.options import HtmlPath, JsonPath, save_report
from tensorsan._cli.scanning import scan_and_print


def _patterns(name: str, help: str) -> Any:
    return typer.Option(name, metavar="PATTERN", help=f"{help} May be repeated.")


def scan(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, patterns or hf://owner/name.")],
    include: Annotated[list[str] | None, _patterns("--include", "Scan only the tensors with such a name.")] = None,
    exclude: Annotated[list[str] | None, _patterns("--exclude", "Leave out the tensors with such a name.")] = None,
    allow: Annotated[list[str] | None, _patterns("--allow", "Accept NaN and Inf in tensors with such a name.")] = None,
    fits: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Warn of values that would overflow it, such as float16.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", "--verbose", "-v", help="List every tensor, warning and file passed over.")
    ] = False,
    json: JsonPath = None,
    html: HtmlPath = None,
) -> None:
    """Look for NaN, Inf and damage in checkpoints, without loading them."""
    patterns = {"include": include or (), "exclude": exclude or (), "allow": allow or ()}
    save = partial(save_report, json=json, html=html)
    raise typer.Exit(scan_and_print(paths, everything=everything, save=save, fits=fits, **patterns))
