"""Writes a model, with its weights inside or in a data file beside it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, checker

from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.model import OnnxModel, with_shapes
from tensorsan._frontends.onnx.protos import all_nodes, tensors_of_graph
from tensorsan._frontends.onnx.weights import Weights, byte_size, to_bytes
from tensorsan._report.atomic import drafted, ensure_writable, write_atomically
from tensorsan._report.outputs import Kind, ensure_replaceable, has_content, is_same_file

_PAGE = 4096
_CHECKSUM_KEY = "tensorsan.sha256"
"""The last entry of a written model's metadata. It shows that the file is ours, and that nobody has changed it."""
_CAST_NAME = re.compile(r"_(Cast|QuantizeLinear|DequantizeLinear)_\d+$")
_NARROW_NAME = re.compile(r"_(b?float16|float8_e\w+)_\d+$")


def refuse_as_target(path: Path, source: OnnxModel) -> None:
    """Before any work: the converted model must be writable here, and must cost the user nothing."""
    with _writing(path):
        ensure_writable(path)
        _refuse_to_replace(path, source, with_data=bool(source.weights.files))


def data_file_of(path: Path) -> Path:
    return Path(f"{path}.data")


def save(model: OnnxModel, path: Path) -> Path | None:
    """Return the data file beside it, which it gets if its source had one, or if one file cannot hold the weights."""
    # ONNX Runtime's optimizer can crash on a float16 model that states no shapes.
    proto = with_shapes(model.proto)
    apart = [tensor for tensor in tensors_of_graph(proto.graph) if tensor.data_location == TensorProto.EXTERNAL]
    size = proto.ByteSize() + sum(byte_size(tensor.data_type, tuple(tensor.dims)) for tensor in apart)
    fits = not model.weights.files and size < checker.MAXIMUM_PROTOBUF * 0.99
    data = data_file_of(path) if apart and not fits else None
    for tensor in () if data else apart:
        model.weights.put_back(tensor)
    for entry in [entry for entry in proto.metadata_props if entry.key == _CHECKSUM_KEY]:
        proto.metadata_props.remove(entry)
    with _writing(path):
        _refuse_to_replace(path, model, with_data=bool(data))
        # Neither file is put in place until both are written, or an earlier model could be left with new weights.
        with drafted(data, _laid_out(apart, model.weights, data.name)) if data else nullcontext():
            content = proto.SerializeToString()
            write_atomically(path, [content, _checksum_entry(content)])
    return data


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot write the model to {path}: {error.strerror}") from error


def _refuse_to_replace(path: Path, source: OnnxModel, *, with_data: bool) -> None:
    data = data_file_of(path)
    if any(is_same_file(output, read) for output in (path, data) for read in (source.path, *source.weights.files)):
        raise ModelError(f"will not write the model to {path}, which would replace {source.path} or its data")
    ensure_replaceable(path, Kind("a model as tensorsan wrote it", _is_converted))
    if with_data:
        with _writing(data):
            ensure_writable(data)
            ensure_replaceable(data, Kind(f"the data of an earlier {path.name}", lambda _: _keeps_data_in(path, data)))


def _checksum_entry(content: bytes | memoryview) -> bytes:
    """Protobuf merges messages that follow each other, so this adds to the metadata of the model before it."""
    entry = {"key": _CHECKSUM_KEY, "value": hashlib.sha256(content).hexdigest()}
    serialized: bytes = ModelProto(metadata_props=[entry]).SerializeToString()
    return serialized


def _is_converted(path: Path) -> bool:
    if path.stat().st_size > checker.MAXIMUM_PROTOBUF:
        return False
    content = path.read_bytes()
    if content.endswith(_checksum_entry(memoryview(content)[: -len(_checksum_entry(b""))])):
        return True
    try:
        proto = ModelProto.FromString(content)
    except DecodeError:
        return False
    if any(entry.key == _CHECKSUM_KEY for entry in proto.metadata_props):
        return False
    # The first release added no checksum. Its models are known by the names of their casts and narrow values.
    nodes = list(all_nodes(proto.graph.node))
    has_cast = any((named := _CAST_NAME.search(node.name)) and named[1] == node.op_type for node in nodes)
    return has_cast and any(_NARROW_NAME.search(name) for node in nodes for name in node.input)


def _keeps_data_in(path: Path, data: Path) -> bool:
    graph = ModelProto.FromString(path.read_bytes() if has_content(path) else b"").graph
    return any(entry.value == data.name for tensor in tensors_of_graph(graph) for entry in tensor.external_data)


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
