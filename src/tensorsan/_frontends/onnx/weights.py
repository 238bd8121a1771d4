"""A model's large tensors, kept apart from its graph, so that the graph is cheap to copy and of any size."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from tensorsan import formats
from tensorsan._frontends.onnx.errors import ModelError

Array = np.ndarray[Any, Any]

# Shape inference reads the values of small tensors, so those stay in the graph.
_SMALL = 256


class Weights:
    """In the graph, such a tensor is marked as external, and its location is its number here."""

    def __init__(self) -> None:
        self._loaders: list[Callable[[], Array]] = []
        self.files: set[Path] = set()
        """The external files that the model refers to."""

    def take(self, tensor: TensorProto, model_path: Path) -> None:
        """Move a tensor's data out of the graph. External data is only mapped, and only while it is in use."""
        if tensor.data_location == TensorProto.EXTERNAL:
            loader = self._external(tensor, model_path)
        elif math.prod(tensor.dims) > _SMALL and tensor.data_type != TensorProto.STRING:
            loader = numpy_helper.to_array(tensor).view
        else:
            return
        tensor.CopyFrom(self.tensor(tensor.name, tensor.data_type, tuple(tensor.dims), loader))

    def tensor(self, name: str, data_type: int, shape: tuple[int, ...], loader: Callable[[], Array]) -> TensorProto:
        if math.prod(shape) <= _SMALL:
            return numpy_helper.from_array(loader(), name)
        tensor = TensorProto(name=name, data_type=data_type, dims=shape, data_location=TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value=str(len(self._loaders)))
        self._loaders.append(loader)
        return tensor

    def array(self, tensor: TensorProto) -> Array:
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._loaders[int(tensor.external_data[0].value)]()
        return numpy_helper.to_array(tensor)

    def dense(self, sparse: SparseTensorProto) -> TensorProto:
        def scatter() -> Array:
            values, indices = self.array(sparse.values), self.array(sparse.indices)
            whole = np.zeros(tuple(sparse.dims), values.dtype)
            whole.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), whole.shape), values)
            return whole

        return self.tensor(sparse.values.name, sparse.values.data_type, tuple(sparse.dims), scatter)

    def put_back(self, tensor: TensorProto) -> None:
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(self.array(tensor), tensor.name))

    def _external(self, tensor: TensorProto, model_path: Path) -> Callable[[], Array]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset") or 0)
        keeps = f"{model_path} keeps the tensor {tensor.name!r} in"
        if os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir:
            raise ModelError(f"{keeps} {location}, outside its own folder, which ONNX forbids")
        path = model_path.parent / location
        if not path.is_file():
            raise ModelError(f"{keeps} the external file {path}, which is missing; put it beside the model")
        length = byte_size(tensor.data_type, tuple(tensor.dims))
        if offset < 0 or path.stat().st_size < offset + length:
            has = f"it has {path.stat().st_size:,} bytes, and needs {offset + length:,}"
            raise ModelError(f"{keeps} the external file {path}, which is cut short: {has}")
        self.files.add(path.resolve())
        return functools.partial(_mapped, path.absolute(), offset, length, tensor.data_type, tuple(tensor.dims))


def byte_size(data_type: int, shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) * formats.get(data_type, "onnx").bits // 8)


def from_bytes(raw: Array, data_type: int, shape: tuple[int, ...]) -> Array:
    """The array that ONNX stores as these bytes. NumPy gives a packed value a byte to itself."""
    if formats.get(data_type, "onnx").bits < 8:
        return numpy_helper.to_array(TensorProto(data_type=data_type, dims=shape, raw_data=raw.tobytes()))
    return np.require(raw.view(helper.tensor_dtype_to_np_dtype(data_type)), requirements="A").reshape(shape)


def to_bytes(array: Array) -> Array:
    if formats.get(array.dtype.name, "numpy").bits < 8:
        return np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _mapped(path: Path, offset: int, length: int, data_type: int, shape: tuple[int, ...]) -> Array:
    raw = np.asarray(np.memmap(path, np.uint8, "r", offset, (length,))) if length else np.empty(0, np.uint8)
    return from_bytes(raw, data_type, shape)
