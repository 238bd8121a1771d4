"""Made-up inputs, the same for every run, for a model that was given none."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import TypeProto, helper

from tensorsan._frontends.onnx import ops
from tensorsan._frontends.onnx.errors import FeedError
from tensorsan._frontends.onnx.model import OnnxModel
from tensorsan._frontends.onnx.weights import Array

Shapes = Mapping[str, tuple[int, ...]]
"""By name: an input's whole shape, or the one length of a dynamic axis."""

_SHAPE = re.compile(r"(.+)[=:]\[?(\d{1,12}(?: *[x,] *\d{1,12})*)\]?")
_BATCH, _OTHER_AXES = 1, 32
_MOST_VALUES = 1 << 31


def parse_shapes(texts: Iterable[str]) -> Shapes:
    shapes = {}
    for text in texts:
        match = _SHAPE.fullmatch(text.strip())
        if not match:
            raise FeedError(f"--shape {text!r} is neither an input's shape (pixels=1x3x224x224) nor an axis (batch=8)")
        shapes[match[1]] = tuple(map(int, re.split("[x,]", match[2])))
    return shapes


def seeded_feed(model: OnnxModel, inputs: Mapping[str, TypeProto], shapes: Shapes) -> dict[str, Array]:
    axes = _named_axes(inputs, shapes)
    random, feed = np.random.default_rng(0), {}
    for name, type in inputs.items():
        if type.HasField("optional_type"):
            continue
        if not type.tensor_type.elem_type or not (type.tensor_type.HasField("shape") or name in shapes):
            raise FeedError(f"cannot make up the input {name!r}, which is no tensor of a known rank; give the inputs")
        shape = shapes.get(name) or tuple(
            dim.dim_value if dim.dim_value > 0 else axes.get(dim.dim_param, _OTHER_AXES if index else _BATCH)
            for index, dim in enumerate(type.tensor_type.shape.dim)
        )
        if math.prod(shape) > _MOST_VALUES:
            raise FeedError(f"will not make up {math.prod(shape):,} values for {name!r}; the most is {_MOST_VALUES:,}")
        dtype = helper.tensor_dtype_to_np_dtype(type.tensor_type.elem_type)
        feed[name] = np.asarray(_values(model, name, dtype, shape, random)).astype(dtype, copy=False)
    return feed


def _named_axes(inputs: Mapping[str, TypeProto], shapes: Shapes) -> dict[str, int]:
    """An axis has one length in all the inputs that name it."""
    axes: dict[str, int] = {}
    for type in inputs.values():
        for index, dim in enumerate(type.tensor_type.shape.dim):
            axes.setdefault(dim.dim_param, _OTHER_AXES if index else _BATCH)
    for name, shape in shapes.items():
        if name in inputs:
            axes.update(zip((dim.dim_param for dim in inputs[name].tensor_type.shape.dim), shape, strict=False))
        elif name in axes and len(shape) == 1:
            axes[name] = shape[0]
        else:
            raise FeedError(f"--shape names {name!r}, which is neither an input nor a dynamic axis with one length")
    axes.pop("", None)
    return axes


def _values(
    model: OnnxModel, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], random: np.random.Generator
) -> Any:
    if dtype.kind == "O":
        return random.integers(1000, size=shape).astype(str)
    if dtype.kind == "b" and shape:
        # True may mean "attend" or "leave out". With both in each row, no row is masked entirely either way.
        return np.broadcast_to(np.arange(shape[-1]) < max(1, shape[-1] * 3 // 4), shape).copy()
    if "mask" in name.lower() or dtype.kind == "b":
        return np.ones(shape)
    if dtype.kind not in "iu":
        return random.standard_normal(shape, np.float32)
    if "position" in name.lower() and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).copy()
    # Bytes are pixels. Other integers are safe only as an index into a table, or as 1.
    rows = _rows_indexed_by(model, name) or (np.iinfo(dtype).max + 1 if dtype.itemsize == 1 else 0)
    return random.integers(rows, size=shape) if rows else np.ones(shape)


def _rows_indexed_by(model: OnnxModel, name: str) -> int:
    plan, aliases, rows = model.plan, {name}, []
    for step in plan.steps:
        if step.op == "Gather" and step.inputs[1] in aliases and step.inputs[0] in plan.constants:
            rows.append(plan.constants[step.inputs[0]].dims[step.attributes.get("axis", 0)])
        elif step.inputs and step.inputs[0] in aliases and ops.RULE_NAMES.get(step.op) in ("clone", "_to_copy"):
            aliases.update(step.outputs)
    return int(min(rows, default=0))
