"""GGML's tensor types. In a quantized one only the scales of the blocks can be NaN or Inf."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorsan import formats
from tensorsan._files.extents import Extent, dense, stored_as, strided
from tensorsan._files.regions import Region, decoded
from tensorsan._views.piece import Index
from tensorsan._views.strided import dense_strides


class Type(NamedTuple):
    name: str
    values: int
    """In a block."""
    bytes: int
    offset: int = 0
    """Of the block's first scale."""
    scales: int = 1
    format: str = "float16"


def _plain(format: str) -> Type:
    return Type(format, 1, formats.get(format).bits // 8, format=format)


_IQ1_M = Type("IQ1_M", 256, 56, 48)
TYPES = {
    0: _plain("float32"),
    1: _plain("float16"),
    2: Type("Q4_0", 32, 18),
    3: Type("Q4_1", 32, 20, scales=2),
    6: Type("Q5_0", 32, 22),
    7: Type("Q5_1", 32, 24, scales=2),
    8: Type("Q8_0", 32, 34),
    9: Type("Q8_1", 32, 36, scales=2),
    10: Type("Q2_K", 256, 84, 80, scales=2),
    11: Type("Q3_K", 256, 110, 108),
    12: Type("Q4_K", 256, 144, scales=2),
    13: Type("Q5_K", 256, 176, scales=2),
    14: Type("Q6_K", 256, 210, 208),
    15: Type("Q8_K", 256, 292, format="float32"),
    16: Type("IQ2_XXS", 256, 66),
    17: Type("IQ2_XS", 256, 74),
    18: Type("IQ3_XXS", 256, 98),
    19: Type("IQ1_S", 256, 50),
    20: Type("IQ4_NL", 32, 18),
    21: Type("IQ3_S", 256, 110),
    22: Type("IQ2_S", 256, 82),
    23: Type("IQ4_XS", 256, 136),
    24: _plain("int8"),
    25: _plain("int16"),
    26: _plain("int32"),
    27: _plain("int64"),
    28: _plain("float64"),
    29: _IQ1_M,
    30: _plain("bfloat16"),
    34: Type("TQ1_0", 256, 54, 52),
    35: Type("TQ2_0", 256, 66, 64),
    39: Type("MXFP4", 32, 17, format="float8_e8m0fnu"),
    # GGML reads every scale byte as a finite number.
    40: Type("NVFP4", 64, 36, scales=4, format="uint8"),
    41: Type("Q1_0", 128, 18),
    42: Type("Q2_0", 64, 18),
}


def scales_of(region: Region, kind: Type, blocks: Index, big_endian: bool) -> Extent:
    """The extent has one more axis than `blocks`, for the scales of a block."""
    shape = (*blocks, kind.scales)
    if kind is _IQ1_M:
        gathered = decoded(lambda: _spread_scales(region, big_endian), region.size // kind.bytes * 2)
        return dense(gathered, stored_as(formats.get(kind.format)), shape)
    stored = stored_as(formats.get(kind.format), big_endian)
    return strided(region, stored, shape, (*dense_strides(blocks, 8 * kind.bytes), stored.value_bits), 8 * kind.offset)


def _spread_scales(region: Region, big_endian: bool) -> Iterator[bytes]:
    """IQ1_M keeps its float16 in the top four bits of each of the block's last four words."""
    import numpy as np

    for data in region.blocks(_IQ1_M.bytes << 14):
        words = np.frombuffer(data, ">u2" if big_endian else "<u2").reshape(-1, _IQ1_M.bytes // 2)
        nibbles = words[:, _IQ1_M.offset // 2 :] >> 12
        yield (nibbles[:, 0] | nibbles[:, 1] << 4 | nibbles[:, 2] << 8 | nibbles[:, 3] << 12).astype("<u2").tobytes()
