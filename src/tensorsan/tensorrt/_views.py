"""A plugin's tensor, as something that `ts.check` can read."""

import functools
from typing import Any, NamedTuple

from tensorsan import formats
from tensorsan._views import Index, Part, View, Whole, as_view, pieces_of
from tensorsan._views.strided import dense_strides
from tensorsan.layout import align_up
from tensorsan.tensorrt._logging import LOG


class _Layout(NamedTuple):
    spatial: int
    """The axes after that of the channels."""
    vector: int
    channels_last: bool
    """Whether all channels lie together, padded to whole vectors. If not, each vector of channels has a plane."""


_LAYOUTS = {
    "HWC": _Layout(2, 1, True),
    "HWC8": _Layout(2, 8, True),
    "HWC16": _Layout(2, 16, True),
    "DHWC": _Layout(3, 1, True),
    "DHWC8": _Layout(3, 8, True),
    "CHW2": _Layout(2, 2, False),
    "CHW4": _Layout(2, 4, False),
    "CHW16": _Layout(2, 16, False),
    "CHW32": _Layout(2, 32, False),
    "CDHW32": _Layout(3, 32, False),
}


def view(descriptor: Any, address: int, stream: object = None, *, device: str = "cuda", layout: Any = None) -> View:
    """Describe the tensor at `address` by its PluginTensorDesc. Indices are logical ones, and padding is not read.

    `layout` is a TensorFormat or its name, for the lean and dispatch flavours, whose descriptors cannot tell theirs.
    """
    format, shape = formats.get(int(descriptor.type), "tensorrt"), tuple(descriptor.dims)
    name = _layout_of(descriptor) if layout is None else str(getattr(layout, "name", layout)).upper()
    if name == "LINEAR":
        return View(address, format, shape, device=device, stream=stream)
    if name not in _LAYOUTS:
        raise ValueError(f"the layout {name} cannot be read; the choices are LINEAR, {', '.join(_LAYOUTS)}")
    spatial, vector, channels_last = _LAYOUTS[name]
    if len(shape) <= spatial or format.bits < 8:
        raise ValueError(f"a tensor of {format} with the shape {shape} cannot have the layout {name}")
    axis = len(shape) - spatial - 1
    batch, channels, space, size = shape[:axis], shape[axis], shape[axis + 1 :], format.bits // 8
    padded = align_up(channels, vector)
    stored = (*batch, *space, padded) if channels_last else (*batch, padded // vector, *space, vector)
    *outer, lane = dense_strides(stored, size)
    if channels_last:
        strides = (*outer[:axis], lane, *outer[axis:])
        return View(address, format, shape, byte_strides=strides, device=device, stream=stream)
    strides = (*outer[: axis + 1], lane, *outer[axis + 1 :])
    full, rest = divmod(channels, vector)
    parts = []
    for first, planes, lanes in ((0, full, vector), (full, 1, rest)):
        start, lengths = address + first * outer[axis], (*batch, planes, lanes, *space)
        (piece,) = pieces_of(View(start, format, lengths, byte_strides=strides, device=device, stream=stream)._array)
        parts.append(Part(piece, functools.partial(_logical, axis, vector, first)))
    return as_view(Whole(tuple(parts), shape))


def _logical(axis: int, vector: int, first_plane: int, index: Index) -> Index:
    return (*index[:axis], (first_plane + index[axis]) * vector + index[axis + 1], *index[axis + 2 :])


def _layout_of(descriptor: Any) -> str:
    try:
        return str(descriptor.format.name)
    except TypeError:
        _warn_of_unknown_layout()
        return "LINEAR"


@functools.cache
def _warn_of_unknown_layout() -> None:
    LOG.warning("this flavour of TensorRT cannot tell a descriptor's layout, so it is taken as LINEAR; pass layout=")
