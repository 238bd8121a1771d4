"""NumPy's and JAX's arrays and scalars, whose data lies inside the pickle."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsan import formats
from tensorsan._files import errors, limits
from tensorsan._files.extents import as_index
from tensorsan._files.listing import Listing
from tensorsan._files.readers import arrays
from tensorsan._files.readers.pickled_values import Global, Object, bytes_in
from tensorsan._files.regions import Cursor, Region, in_memory
from tensorsan._views.stored import decode

_MOST_FIELDS = 10_000


def add(listing: Listing, made: Object, name: str, visit: Callable[[Any, str], None]) -> None:
    """List an array or a scalar. `visit` is given whatever else it holds, such as the items of an array of objects."""
    if not made.maker.module.startswith(("numpy", "jax")):
        visit((made.arguments, made.state, made.items, made.pairs), name)
        return
    if made.name == "scalar":
        _add_scalar(listing, name, *made.arguments)
        return
    if made.name == "_frombuffer":
        data, dtype, shape, order, *axes = made.arguments
        if axes and axes[0] is not None:
            raise errors.UnreadableError("its axes are stored in an order that tensorsan does not read")
        fortran = order == "F"
    else:
        _, shape, dtype, fortran, data, *_ = made.arguments[2] if made.name == "_reconstruct_array" else made.state
    if type(data) is list:
        visit(data, name)
    else:
        arrays.add_array(listing, name, _data(data), _dtype(dtype, [0]), as_index(shape), fortran is True)


def from_joblib(wrapper: dict[str, Any], cursor: Cursor, load_pickle: Callable[[], Any]) -> Any:
    """Pass the data that follows a NumpyArrayWrapper, and return the array as a plain pickle would have it."""
    described, shape = wrapper["dtype"], as_index(wrapper["shape"])
    # NumPy's strings of varying length have another maker, and are stored as objects are.
    dtype = _dtype(described, [0]) if described.name == "dtype" else np.dtype(object)
    if isinstance(dtype, np.dtype) and dtype.hasobject:
        return load_pickle()
    # joblib 1.2 began to align the data.
    if wrapper.get("numpy_array_alignment_bytes") is not None:
        cursor.skip(cursor.take(1)[0])
    data = cursor.skip(math.prod(shape) * arrays.item_bytes(dtype))
    return Object(Global("numpy", "_frombuffer"), (data, described, shape, wrapper["order"]))


def _add_scalar(listing: Listing, name: str, described: Any, data: Any) -> None:
    dtype = _dtype(described, [0])
    raw = _data(data).head(arrays.item_bytes(dtype))
    if isinstance(dtype, formats.Format):
        listing.add_number(name, decode(dtype, [np.array(int.from_bytes(raw, "little"))]).item())
    elif dtype.kind in "fc":
        listing.add_number(name, np.frombuffer(raw, dtype)[0].item())


def _data(data: Any) -> Region:
    region = in_memory(data.encode("latin-1")) if type(data) is str else bytes_in(data)
    if region is None:
        raise errors.damaged("an array has no data")
    return region


def _dtype(made: Object, visits: list[int]) -> Any:
    """Build the type from its description, with nothing but NumPy's own constructor."""
    visits[0] = limits.within(_MOST_FIELDS, visits[0] + 1, "fields in a type")
    code = made.arguments[0]
    if type(code) is Global:
        return formats.get(code.name)
    _, order, subarray, names, fields, size, *_ = made.state
    if type(code) is not str or type(order) is not str:
        raise errors.damaged("an array has no type")
    if subarray:
        return np.dtype((_dtype(subarray[0], visits), as_index(subarray[1])))
    if not names:
        return np.dtype(order + code)
    described = fields.fields()
    if any(type(name) is not str for name in names):
        raise errors.damaged("a field of an array has no name")
    types = [_dtype(described[name][0], visits) for name in names]
    return np.dtype(
        {"names": names, "formats": types, "offsets": [described[name][1] for name in names], "itemsize": size}
    )
