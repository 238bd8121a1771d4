"""Feeds a model the arrays that the other side of a comparison takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from tensorsan import formats
from tensorsan._frontends.host_results.arrays import at_least, format_of
from tensorsan._frontends.host_results.recorder import HostRecorder
from tensorsan._frontends.host_results.values import HostOp, Operand, WideResults
from tensorsan._frontends.onnx import feeds
from tensorsan._frontends.onnx.model import OnnxModel
from tensorsan._frontends.onnx.results.recorder import FORWARD
from tensorsan._frontends.onnx.tensors import GraphTensor, Item, wrap
from tensorsan._trace.places import SavedPlace
from tensorsan._trace.results import Array, Kind

Feed = Mapping[str, Any] | Sequence[Any]


def fitted_feed(host: HostRecorder, model: OnnxModel, feed: Feed | None) -> dict[str, Item]:
    """An array in another format is cast, and the cast is recorded."""
    given = _by_name(model, feed)
    checked, _ = feeds.prepare(model, converted_feed(model, feed))
    items = {name: wrap(value) for name, value in checked.items()}
    for name, item in items.items():
        source: Any = given.get(name)
        is_float = isinstance(source, np.ndarray) and format_of(source.dtype)
        if is_float and isinstance(item, GraphTensor) and source.dtype != item.array.dtype:
            _record_cast(host, name, source, item)
    return items


def converted_feed(model: OnnxModel, feed: Feed | None) -> Feed | None:
    """As NumPy's arrays, in the formats that the model declares."""
    types = {each.name: each.type.tensor_type.elem_type for each in model.proto.graph.input}
    return {name: _cast(value, types.get(name, 0)) for name, value in _by_name(model, feed).items()} or feed


def _by_name(model: OnnxModel, feed: Feed | None) -> dict[str, Any]:
    """Empty if they are too many or too few to be named, which `feeds.prepare` puts in words."""
    if not isinstance(feed, Mapping):
        required = feeds.required_inputs(model)
        feed = dict(zip(required, feed, strict=True)) if feed and len(feed) == len(required) else {}
    return {name: _to_numpy(value) for name, value in feed.items()}


def _record_cast(host: HostRecorder, name: str, source: Array, tensor: GraphTensor) -> None:
    def run_wide(shadows: Sequence[Array]) -> WideResults:
        assert host.wide is not None
        return WideResults([shadows[0].astype(at_least(tensor.array.dtype, host.wide))])

    at = SavedPlace((), node=name), FORWARD
    operand = Operand(source, host.add_input("input", source, at))
    (tensor.known,) = host.add_op(HostOp("Cast", Kind.MOVE, at, [operand], [tensor.array], (), run_wide, casts=True))


def _to_numpy(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return np.asarray(value) if hasattr(value, "__array__") else value
    tensor = value.detach().cpu()
    try:
        return tensor.numpy()
    except TypeError:  # PyTorch does not know NumPy's names for bfloat16 and the like
        name = formats.get(tensor.dtype).name_in("numpy")
        return tensor.float().numpy().astype(name)


def _cast(value: Any, element_type: int) -> Any:
    """Floats become other floats, and integers other integers if they fit, since JAX has no int64."""
    if not isinstance(value, np.ndarray) or not element_type:
        return value
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    if format_of(value.dtype) and format_of(dtype) and (value.dtype.kind == "c") == (dtype.kind == "c"):
        with np.errstate(over="ignore"):
            return value.astype(dtype, copy=False)
    fits = value.dtype.kind in "iu" and dtype.kind in "iu" and (value.astype(dtype) == value).all()
    return value.astype(dtype) if fits else value
