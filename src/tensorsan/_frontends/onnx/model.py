"""Reads a model's file."""

from __future__ import annotations

import collections
import copy
import functools
import os
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, checker, shape_inference

from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.functions import inline_functions
from tensorsan._frontends.onnx.kernels import Kernels
from tensorsan._frontends.onnx.plan import GraphPlan
from tensorsan._frontends.onnx.protos import all_nodes, tensors_of_graph, tensors_of_nodes
from tensorsan._frontends.onnx.weights import Weights

_LFS_POINTER = b"version https://git-lfs"


class OnnxModel:
    """A graph without functions, whose nodes have distinct names and whose large tensors are in `weights`."""

    def __init__(self, path: Path, proto: ModelProto, weights: Weights, kernels: Kernels | None = None) -> None:
        self.path, self.proto, self.weights = path, proto, weights
        self.kernels = kernels or Kernels(proto, weights)

    @functools.cached_property
    def plan(self) -> GraphPlan:
        return GraphPlan(self.proto.graph, self.weights)


def load(path: str | os.PathLike[str], content: bytes | None = None) -> OnnxModel:
    """With `content`, the path only names the model and says where its external data lies."""
    path = Path(path)
    proto, weights = _parse(path) if content is None else ModelProto.FromString(content), Weights()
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
    return OnnxModel(path, proto, weights)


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
