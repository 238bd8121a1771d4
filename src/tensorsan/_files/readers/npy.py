"""NumPy's .npy, and Equinox's files, which are .npy files end to end after an optional line of JSON.

NumPy's own loader cannot read back float8_e5m2, nor an object array without running the pickle.
"""

from __future__ import annotations

import ast
import json
import math

import numpy as np

from tensorsan import formats
from tensorsan._files import errors, limits
from tensorsan._files.extents import as_index
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers import arrays
from tensorsan._files.regions import Cursor, Region

_MAGIC = b"\x93NUMPY"
_HEADER_BYTES = 1 << 18


def read(region: Region, listing: Listing, name: str) -> None:
    start = 0 if region.head(6) == _MAGIC else _after_json(region)
    with region.open() as cursor:
        cursor.seek(start)
        for number in range(limits.TENSORS):
            rest = region.size - cursor.tell()
            if cursor.read(6) != _MAGIC:
                raise errors.damaged(f"{rest:,} bytes follow its array")
            _read_array(cursor, listing, name, number)
            if cursor.tell() == region.size:
                return
    listing.expect(limits.TENSORS + 1)


def _after_json(region: Region) -> int:
    """Equinox's manual puts the model's hyperparameters before its arrays."""
    text = region.head(limits.FIRST_LINE_BYTES + 7).partition(b"\n" + _MAGIC)[0]
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        raise errors.damaged("the line before its arrays is not JSON") from None
    return len(text) + 1


def _read_array(cursor: Cursor, listing: Listing, name: str, number: int) -> None:
    """Several arrays in one file have no names, and go by their numbers."""
    (version,) = cursor.unpack("Bx")
    (length,) = cursor.unpack("<H" if version == 1 else "<I")
    text = cursor.take(limits.within(_HEADER_BYTES, length, "bytes in a header"))
    data = cursor.region.after(cursor.tell())
    try:
        header = ast.literal_eval(
            text.decode("utf-8" if version > 2 else "latin-1").replace("L,", ",").replace("L)", ")")
        )
        shape, fortran, descr = as_index(header["shape"]), bool(header["fortran_order"]), header["descr"]
        dtype: arrays.Type = formats.get("float8_e5m2") if descr == "<f1" else np.lib.format.descr_to_dtype(descr)
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
        raise errors.damaged("its header does not describe an array") from None
    if isinstance(dtype, np.dtype) and dtype.hasobject:
        from tensorsan._files.readers import pickled

        pickled.read(cursor.skip(data.size), listing, joined(name, number) if number else name)
        return
    size = math.prod(shape) * arrays.item_bytes(dtype)
    if size > data.size:
        raise errors.cut_short(size - data.size, exact=True)
    label = joined(name, number) if number or size < data.size else name
    arrays.add_array(listing, label, cursor.skip(size), dtype, shape, fortran)
