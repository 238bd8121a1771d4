"""Quantized checkpoints whose tensors are not what their types say, known by the names of their neighbours."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from tensorsan import formats
from tensorsan._files import errors, limits
from tensorsan._files.extents import Extent, dense, stored_as
from tensorsan._files.listing import Listing, Tensor
from tensorsan._files.readers.json_object import load_json
from tensorsan._files.regions import Region, in_memory
from tensorsan._views.strided import dense_strides

_BITSANDBYTES = ".quant_state.bitsandbytes__"
_PICKLED_SCALES = ".quant_state.absmax"
_STATE_BYTES = 1 << 16
# The ending of a tensor of scales, those that its values may have, and whether the name is proof without them.
_SCALES = (
    ("_scales", ("_blocks",), True),
    ("weight_scale_inv", ("weight",), True),
    ("weight_scale", ("weight_packed", "weight"), True),
    (".scales", (".blocks", ".weight"), False),
    (".scale", (".weight",), False),
)
# NVFP4 has a float8_e4m3fn scale for 16 values of 4 bits. The MX formats have a float8_e8m0fnu for 32 values.
_NVFP4_BYTES_PER_SCALE = 8


def retype(tensors: Sequence[Tensor]) -> None:
    """`tensors` are those of one folder, since a tensor's scales may be in another shard."""
    suspects = [tensor for tensor in tensors if tensor.dtype == "uint8" or tensor.name.endswith(_PICKLED_SCALES)]
    by_name: dict[str, list[Tensor]] = {}
    for tensor in tensors if suspects else ():
        by_name.setdefault(tensor.name, []).append(tensor)

    def neighbour(tensor: Tensor, name: str) -> Tensor | None:
        return min(by_name.get(name, ()), key=lambda other: other.file != tensor.file, default=None)

    for tensor in suspects:
        if _BITSANDBYTES in tensor.name or tensor.name.endswith(_PICKLED_SCALES):
            stem = tensor.name.rpartition(".quant_state.")[0]
            # A pickled parameter has its codes twice.
            for packed in filter(None, (neighbour(tensor, stem), neighbour(tensor, f"{stem}.data"))):
                _as_bytes(packed)
            continue
        for ending, others, proof in _SCALES:
            if tensor.name.endswith(ending):
                stem = tensor.name.removesuffix(ending)
                values = next(filter(None, (neighbour(tensor, stem + other) for other in others)), None)
                if values or proof:
                    nvfp4 = values and _bytes(values) == _NVFP4_BYTES_PER_SCALE * _bytes(tensor)
                    _as_scales(tensor, "float8_e4m3fn" if nvfp4 else "float8_e8m0fnu")
                break


def add_offsets(listing: Listing) -> None:
    """With double quantization, bitsandbytes adds one number to all scales, and keeps it in JSON typed as a tensor."""
    for tensor in [tensor for tensor in listing.tensors if _BITSANDBYTES in tensor.name and tensor.dtype == "uint8"]:
        part, *others = tensor.parts or (None,)
        if isinstance(part, Extent) and not others:
            try:
                size = limits.within(_STATE_BYTES, part.bytes, "bytes in a quant_state")
                offset = load_json(Region(part.source, part.start // 8, size)).get("nested_offset")
                if offset is not None:
                    value = dense(in_memory(struct.pack("<d", float(offset))), stored_as(formats.get("float64")), ())
                    listing.add(tensor.name.partition(_BITSANDBYTES)[0] + ".nested_offset", value)
            except Exception as error:
                listing.fail(errors.cause_of(error), tensor.name)


def _bytes(tensor: Tensor) -> int:
    return sum(part.bytes for part in tensor.parts)


def _as_scales(tensor: Tensor, format: str) -> None:
    if all(isinstance(part, Extent) for part in tensor.parts):
        stored = stored_as(formats.get(format))
        tensor.dtype, tensor.parts = format, [part._replace(storage=stored) for part in tensor.parts]  # type: ignore[call-arg]


def _as_bytes(tensor: Tensor) -> None:
    """bitsandbytes may give its packed 4-bit codes a float's type, so that they shard along with the rest."""
    part, *others = tensor.parts or (None,)
    if isinstance(part, Extent) and not others and part.shape and part.storage.format.is_float:
        shape = (*part.shape[:-1], part.shape[-1] * part.storage.value_bits // 8)
        if 8 * math.prod(shape) == part.span:
            stored = stored_as(formats.get("uint8"))
            tensor.parts = [part._replace(storage=stored, shape=shape, strides=dense_strides(shape, 8))]
            tensor.dtype, tensor.shape = "uint8", shape
