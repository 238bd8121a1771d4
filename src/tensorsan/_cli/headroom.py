"""`tensorsan headroom`: how an ONNX model fares in a narrower format."""

from pathlib import Path
from typing import Annotated

import typer

from tensorsan._api.headroom import narrow_format
from tensorsan._cli.options import Shape, Verbose, refuse_shape_with_inputs
from tensorsan._cli.report_files import HtmlPath, JsonPath, save_and_print
from tensorsan._errors import TensorsanError
from tensorsan._report.outputs import is_same_file
from tensorsan._report.provenance import stamped

USAGE = "MODEL"


def headroom(
    model: Annotated[Path, typer.Argument(metavar="MODEL", hidden=True, readable=False)],
    # The shell turns `--inputs batches/*.npz` into one option and many arguments.
    more_inputs: Annotated[list[Path] | None, typer.Argument(hidden=True, readable=False)] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE...", help="Batches: .npz files of named arrays, or their folder.", readable=False),
    ] = None,
    shape: Shape = None,
    dtype: Annotated[str, typer.Option(metavar="FORMAT", help="float16, bfloat16, or a float8 format.")] = "float16",
    write: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the model in mixed precision, if it is right.", readable=False),
    ] = None,
    json: JsonPath = None,
    html: HtmlPath = None,
    verbose: Verbose = False,
) -> None:
    """Say whether a model survives float16, bfloat16 or float8, and which nodes to keep in float32.

    MODEL is a float32 ONNX file.

    Exits with 3 if converting everything fails, also when --write then saves a model that is right; else with 2 if
    anything could not be checked.
    """
    from tensorsan._frontends.onnx import feeds, saving, seeds
    from tensorsan._headroom.onnx_subject import onnx_headroom

    try:
        format = narrow_format(dtype)
    except ValueError as error:
        raise TensorsanError(f"--dtype: {error}") from None
    for written in (write, saving.data_file_of(write)) if write else ():
        if any(path and is_same_file(path, written) for path in (json, html)):
            raise TensorsanError(f"--write and the report both name {written}; give each a file of its own")
    model, *others = sorted([model, *(more_inputs or ())], key=lambda path: path.suffix.lower() != ".onnx")
    paths = [*(inputs or ()), *others]
    refuse_shape_with_inputs(shape, paths)
    batches = [(str(file), feeds.read(file)) for path in paths for file in feeds.files_at(path)]
    report = onnx_headroom(model, batches or [("", None)], format, write, seeds.parse_shapes(shape or ()))
    raise typer.Exit(save_and_print(stamped(report), json=json, html=html, verbose=verbose))
