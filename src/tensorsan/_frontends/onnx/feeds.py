"""A model's inputs: read from a file, checked against what the model declares, or made from a seed."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TypeProto, helper

from tensorsan._frontends.onnx.errors import FeedError, ModelError, NodeError
from tensorsan._frontends.onnx.model import OnnxModel
from tensorsan._frontends.onnx.seeds import Shapes, seeded_feed
from tensorsan._frontends.onnx.weights import Array
from tensorsan._report import Note

_SUFFIXES = (".npz", ".npy")


def files_at(path: Path) -> list[Path]:
    files = sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES) if path.is_dir() else [path]
    if not files:
        raise FeedError(f"the folder {path} holds no .npz or .npy file")
    return files


def read(path: Path) -> dict[str, Array] | list[Array]:
    """The arrays of an .npz file by name, or the one of an .npy file."""
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return [loaded]
        with loaded:
            arrays = {name: loaded[name] for name in loaded.files}
    except OSError as error:
        raise FeedError(f"cannot read {path}: {error.strerror or error}") from error
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error):
        why = "is not a whole .npz or .npy file of plain arrays" if path.stat().st_size else "is empty"
        raise FeedError(f"{path} {why}; write the inputs with numpy.savez(file, name=array, ...)") from None
    if not arrays:
        raise FeedError(f"{path} holds no arrays; write the inputs with numpy.savez(file, name=array, ...)")
    return arrays


def prepare(
    model: OnnxModel, feed: Mapping[str, Any] | Sequence[Any] | None, shapes: Shapes | None = None, what: str = ""
) -> tuple[dict[str, Any], tuple[Note, ...]]:
    """The feed as the model takes it, and a note if it had to be made up. `what` names it in an error."""
    try:
        if feed or not required_inputs(model):
            return _checked(model, feed or {}), ()
        made = _checked(model, seeded_feed(model, required_inputs(model), shapes or {}))
    except FeedError as error:
        raise FeedError(f"{what}{': ' if what else ''}{error}. {_expectations(model)}") from None
    listed = ", ".join(f"{name} {list(np.shape(value))}" for name, value in made.items())
    return made, (Note(f"no inputs were given, so seeded random ones were used ({listed}); real data may differ"),)


def with_expectations(error: ModelError, model: OnnxModel) -> ModelError:
    """Inputs whose dynamic axes disagree show only when a node fails."""
    return NodeError(f"{str(error).rstrip('.')}. {_expectations(model)}") if isinstance(error, NodeError) else error


def required_inputs(model: OnnxModel) -> dict[str, TypeProto]:
    """An input that has an initializer may be left out."""
    return {each.name: each.type for each in model.proto.graph.input if each.name not in model.plan.constants}


def _checked(model: OnnxModel, feed: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any]:
    required, declared = required_inputs(model), {each.name: each.type for each in model.proto.graph.input}
    if not isinstance(feed, Mapping):
        if len(feed) != len(required):
            raise FeedError(f"{len(feed)} unnamed inputs were given for {len(required)}")
        feed = dict(zip(required, feed, strict=True))
    optional = {name: None for name, type in required.items() if type.HasField("optional_type")}
    problems = [f"there is no input named {name!r}" for name in feed if name not in declared]
    problems += [f"the input {name!r} is missing" for name in required if name not in feed and name not in optional]
    if problems:
        raise FeedError("; ".join(problems))
    return {name: _fitted(name, value, declared[name]) for name, value in {**optional, **feed}.items()}


def _fitted(name: str, value: Any, type: TypeProto) -> Any:
    if type.HasField("optional_type"):
        return None if value is None else _fitted(name, value, type.optional_type.elem_type)
    if type.HasField("sequence_type"):
        # An element's declared shape is often that of the first alone.
        element = helper.make_tensor_type_proto(type.sequence_type.elem_type.tensor_type.elem_type, None)
        return [_fitted(name, each, element) for each in value]
    if type.HasField("map_type") and isinstance(value, dict):
        return value
    array = _as_array(name, value, helper.tensor_dtype_to_np_dtype(type.tensor_type.elem_type or 1))
    dims = type.tensor_type.shape.dim
    fixed = (dim.dim_value <= 0 or dim.dim_value == length for dim, length in zip(dims, array.shape, strict=False))
    if type.tensor_type.HasField("shape") and (len(dims) != array.ndim or not all(fixed)):
        raise FeedError(f"the input {name!r} has the shape {list(array.shape)}")
    return array


def _as_array(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        # Python's numbers have no format of their own.
        if isinstance(value, list | tuple | int | float) and (array.dtype.kind != "f" or dtype.kind not in "iub"):
            array = array.astype(dtype)
    except (TypeError, ValueError) as error:
        raise FeedError(f"the input {name!r} is no array of {dtype.name} ({error})") from None
    if array.dtype.kind in "SU" and dtype.kind == "O":
        return array.astype(str).astype(object)
    # An .npz file forgets the name of a format that NumPy lacks, such as bfloat16.
    if array.dtype == np.dtype(f"V{dtype.itemsize}") and dtype.isbuiltin != 1:
        return array.view(dtype)
    if array.dtype.newbyteorder("=") != dtype:
        raise FeedError(f"the input {name!r} is {array.dtype.name}")
    return array.astype(dtype, order="C", copy=False)


def _expectations(model: OnnxModel) -> str:
    inputs = "; ".join(f"{name}: {_described(type)}" for name, type in required_inputs(model).items())
    return f"{model.path} expects {inputs or 'no inputs'}"


def _described(type: TypeProto) -> str:
    if type.HasField("sequence_type"):
        return f"a sequence of {_described(type.sequence_type.elem_type)}"
    if type.HasField("optional_type"):
        return f"optionally {_described(type.optional_type.elem_type)}"
    if not type.tensor_type.elem_type:
        return "a map" if type.HasField("map_type") else "any type"
    dtype = helper.tensor_dtype_to_np_dtype(type.tensor_type.elem_type)
    dims = (dim.dim_param or (str(dim.dim_value) if dim.dim_value > 0 else "?") for dim in type.tensor_type.shape.dim)
    shape = f"[{', '.join(dims)}]" if type.tensor_type.HasField("shape") else "of any shape"
    return f"{'string' if dtype.kind == 'O' else dtype.name} {shape}"
