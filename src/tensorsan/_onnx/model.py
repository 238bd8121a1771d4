"""Reading and writing a model's file."""

from __future__ import annotations

import collections
import copy
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, checker, shape_inference

from tensorsan._onnx.errors import ModelError
from tensorsan._onnx.functions import inline_functions
from tensorsan._onnx.kernels import Kernels
from tensorsan._onnx.plan import Plan
from tensorsan._onnx.protos import all_nodes, tensors_of_graph, tensors_of_nodes
from tensorsan._onnx.weights import Weights, byte_size, to_bytes
from tensorsan._report.atomic import ensure_writable, write_atomically

_LFS_POINTER = b"version https://git-lfs"
_PAGE = 4096


class Model:
    """A graph without functions, whose nodes have distinct names and whose large tensors are in `weights`."""

    def __init__(self, path: Path, proto: ModelProto, weights: Weights, kernels: Kernels | None = None) -> None:
        self.path, self.proto, self.weights = path, proto, weights
        self.kernels = kernels or Kernels(proto, weights)

    @functools.cached_property
    def plan(self) -> Plan:
        return Plan(self.proto.graph, self.weights)


def load(path: str | os.PathLike[str]) -> Model:
    path = Path(path)
    proto, weights = _parse(path), Weights()
    nodes = [node for function in proto.functions for node in function.node]
    for tensor in (*tensors_of_graph(proto.graph), *tensors_of_nodes(nodes)):
        try:
            weights.take(tensor, path)
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(f"{path} is damaged: its tensor {tensor.name!r} cannot be read ({error})") from None
    # A message gives back the memory of its fields only when the whole of it goes.
    proto = ModelProto.FromString(proto.SerializeToString())
    inline_functions(proto)
    name_nodes(proto)
    return Model(path, proto, weights)


def name_nodes(proto: ModelProto) -> None:
    """A node without a name takes that of its output."""
    seen: collections.Counter[str] = collections.Counter()
    for node in all_nodes(proto.graph.node):
        name = node.name or next(filter(None, node.output), node.op_type)
        seen[name] += 1
        node.name = name if seen[name] == 1 else f"{name}#{seen[name]}"


def with_shapes(proto: ModelProto) -> ModelProto:
    """A copy, with what ONNX can infer of its values' types and shapes."""
    try:
        return shape_inference.infer_shapes(proto)
    except shape_inference.InferenceError:
        return copy.copy(proto)


def refuse_as_target(path: Path, source: Model) -> None:
    """Before any work: the converted model must be writable here, and must cost the user nothing."""
    if {path.resolve(), data_file_of(path).resolve()} & {source.path.resolve(), *source.weights.files}:
        raise ModelError(f"will not write the model to {path}, which would replace {source.path} or its data")
    if path.is_file() and path.suffix != ".onnx":
        raise ModelError(f"will not write the model over {path}, which is no .onnx file")
    try:
        ensure_writable(path)
    except OSError as error:
        raise ModelError(f"cannot write the model to {path}: {error.strerror}") from error


def data_file_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def save(model: Model, path: Path) -> None:
    """Write a data file beside the model if its source had one, or if one file cannot hold the weights."""
    # ONNX Runtime's optimizer can crash on a float16 model that states no shapes.
    proto = with_shapes(model.proto)
    apart = [tensor for tensor in tensors_of_graph(proto.graph) if tensor.data_location == TensorProto.EXTERNAL]
    size = proto.ByteSize() + sum(byte_size(tensor.data_type, tuple(tensor.dims)) for tensor in apart)
    try:
        if not apart or (not model.weights.files and size < checker.MAXIMUM_PROTOBUF * 0.99):
            for tensor in apart:
                model.weights.put_back(tensor)
        else:
            write_atomically(data_file_of(path), _laid_out(apart, model.weights, data_file_of(path).name))
        write_atomically(path, [proto.SerializeToString()])
    except OSError as error:
        raise ModelError(f"cannot write the model to {path}: {error.strerror}") from error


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


def _parse(path: Path) -> ModelProto:
    try:
        if path.stat().st_size > checker.MAXIMUM_PROTOBUF:
            raise ModelError(f"{path} is over 2 GB, which no ONNX file can be; save the model with external data")
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if not content:
        raise ModelError(f"{path} is empty, so it is not an ONNX model")
    if content.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the model itself; fetch that with `git lfs pull`")
    try:
        proto: ModelProto = ModelProto.FromString(content)
    except DecodeError:
        raise ModelError(f"{path} is not an ONNX model, or is cut short") from None
    if not proto.graph.output or not (proto.opset_import or proto.functions):
        raise ModelError(f"{path} is not a whole ONNX model: it has no graph with outputs, or names no opset")
    return proto
