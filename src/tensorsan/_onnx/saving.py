"""Writes a model, with its weights inside or in a data file beside it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from onnx import TensorProto, checker

from tensorsan._onnx.errors import ModelError
from tensorsan._onnx.model import Model, with_shapes
from tensorsan._onnx.protos import tensors_of_graph
from tensorsan._onnx.weights import Weights, byte_size, to_bytes
from tensorsan._report.atomic import ensure_writable, write_atomically

_PAGE = 4096


def refuse_as_target(path: Path, source: Model) -> None:
    """Before any work: the converted model must be writable here, and must cost the user nothing."""
    if {path.resolve(), _data_file_of(path).resolve()} & {source.path.resolve(), *source.weights.files}:
        raise ModelError(f"will not write the model to {path}, which would replace {source.path} or its data")
    if path.is_file() and path.suffix != ".onnx":
        raise ModelError(f"will not write the model over {path}, which is no .onnx file")
    try:
        ensure_writable(path)
    except OSError as error:
        raise ModelError(f"cannot write the model to {path}: {error.strerror}") from error


def _data_file_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def save(model: Model, path: Path) -> Path | None:
    """Return the data file beside it, which it gets if its source had one, or if one file cannot hold the weights."""
    # ONNX Runtime's optimizer can crash on a float16 model that states no shapes.
    proto = with_shapes(model.proto)
    apart = [tensor for tensor in tensors_of_graph(proto.graph) if tensor.data_location == TensorProto.EXTERNAL]
    size = proto.ByteSize() + sum(byte_size(tensor.data_type, tuple(tensor.dims)) for tensor in apart)
    fits = not model.weights.files and size < checker.MAXIMUM_PROTOBUF * 0.99
    data = _data_file_of(path) if apart and not fits else None
    try:
        if data:
            write_atomically(data, _laid_out(apart, model.weights, data.name))
        else:
            for tensor in apart:
                model.weights.put_back(tensor)
        write_atomically(path, [proto.SerializeToString()])
    except OSError as error:
        raise ModelError(f"cannot write the model to {path}: {error.strerror}") from error
    return data


def _laid_out(tensors: list[TensorProto], weights: Weights, location: str) -> Iterator[bytes | memoryview]:
    """The data file's content. Each tensor is pointed at its place in it, which starts a page so as to be mappable."""
    offset = 0
    for tensor in tensors:
        raw = to_bytes(weights.array(tensor))
        del tensor.external_data[:]
        for key, value in {"location": location, "offset": offset, "length": raw.size}.items():
            tensor.external_data.add(key=key, value=str(value))
        padding = -raw.size % _PAGE
        yield from (raw.data, bytes(padding))
        offset += raw.size + padding
