"""NumPy's .npy. Its own loader cannot read back float8_e5m2, nor an object array without running the pickle."""

from __future__ import annotations

import ast
import math

import numpy as np

from tensorsan import formats
from tensorsan._files import errors, limits
from tensorsan._files.extents import as_index
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers import arrays
from tensorsan._files.regions import Region

_HEADER_BYTES = 1 << 18


def read(region: Region, listing: Listing, name: str) -> None:
    # np.save may be called several times on one open file.
    for number in range(limits.TENSORS):
        region = _read_array(region, listing, joined(name, number) if number else name)
        if not region.size:
            return
        if region.head(6) != b"\x93NUMPY":
            raise errors.damaged(f"{region.size:,} bytes follow its array")
    listing.expect(limits.TENSORS + 1)


def _read_array(region: Region, listing: Listing, name: str) -> Region:
    """Return what follows it."""
    with region.open() as cursor:
        (version,) = cursor.unpack("6xBx")
        (length,) = cursor.unpack("<H" if version == 1 else "<I")
        text = cursor.take(limits.within(_HEADER_BYTES, length, "bytes in a header"))
        data = region.after(cursor.tell())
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

        pickled.read(data, listing, name)
        return data.after(data.size)
    size = math.prod(shape) * arrays.item_bytes(dtype)
    if size > data.size:
        raise errors.cut_short(size - data.size, exact=True)
    arrays.add_array(listing, name, data.part(0, size), dtype, shape, fortran)
    return data.after(size)
