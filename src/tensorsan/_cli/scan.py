"""`tensorsan scan`: is this checkpoint healthy?"""

from typing import Annotated

import typer

from tensorsan._cli.options import repeated
from tensorsan._cli.report_files import HtmlPath, JsonPath, refuse_if_read, save_and_print
from tensorsan._cli.scanning import scan_and_print
from tensorsan._report import Report

USAGE = "PATH..."


def scan(
    paths: Annotated[list[str], typer.Argument(metavar="PATH", hidden=True)],
    include: Annotated[
        list[str] | None, repeated("--include", "PATTERN", "Scan only the tensors with such a name.")
    ] = None,
    exclude: Annotated[
        list[str] | None, repeated("--exclude", "PATTERN", "Leave out the tensors with such a name.")
    ] = None,
    allow: Annotated[
        list[str] | None, repeated("--allow", "PATTERN", "Accept NaN and Inf in tensors with such a name.")
    ] = None,
    fits: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Warn of values that would overflow it, such as float16.")
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--all", "--verbose", "-v", help="List every tensor, warning and file passed over.")
    ] = False,
    json: JsonPath = None,
    html: HtmlPath = None,
) -> None:
    """Look for NaN, Inf and damage in checkpoints, without loading them.

    PATH is a file, a folder, a pattern or hf://owner/name. For a folder of checkpoints it names the one to resume from.

    Exits with 3 on a finding; else with 2 if anything could not be checked.
    """
    patterns = {"include": include or (), "exclude": exclude or (), "allow": allow or ()}

    def conclude(report: Report) -> int:
        # An empty file may be replaced, but not one that the scan took for a broken part of a checkpoint.
        broken = {part.what.partition(", ")[0] for part in report.unchecked}
        for output in filter(None, (json, html)):
            refuse_if_read(output, broken)
        if json or html:
            from tensorsan._report.provenance import stamped

            report = stamped(report)
        return save_and_print(report, json=json, html=html, verbose=verbose)

    raise typer.Exit(scan_and_print(paths, conclude, fits=fits, **patterns))
