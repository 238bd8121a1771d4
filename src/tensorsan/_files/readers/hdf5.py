"""HDF5, through h5py. A contiguous dataset is read in place; a chunked one is decoded a box at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tensorsan import formats
from tensorsan._files import limits
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers import arrays
from tensorsan._files.sources import Region


def read(region: Region, listing: Listing, name: str) -> None:
    h5py = limits.require("h5py", "hdf5")
    with _opened(region) as file:
        waiting, seen = [("", file, 0)], {file.id}
        while waiting:
            folder, group, depth = waiting.pop()
            limits.within(limits.NESTING, depth, "levels of nesting")
            for key in group:
                path = f"{folder}{key}"
                with listing.reading(joined(name, path)):
                    link = group.get(key, getlink=True)
                    if isinstance(link, h5py.ExternalLink):
                        raise limits.UnreadableError(f"it is a link to {link.filename}, and links are not followed")
                    if isinstance(link, h5py.SoftLink):
                        continue
                    if isinstance(item := group[key], h5py.Dataset):
                        _add(item, region, listing, joined(name, path))
                    elif isinstance(item, h5py.Group) and item.id not in seen:
                        seen.add(item.id)
                        waiting.append((f"{path}/", item, depth + 1))


@contextmanager
def _opened(region: Region) -> Iterator[Any]:
    """Given a file object, HDF5 takes no lock, and cannot open any other file."""
    with region.open() as cursor:
        try:
            file = limits.require("h5py", "hdf5").File(cursor, "r")
        except OSError as error:
            if match := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", str(error)):
                raise limits.cut_short(int(match[2]) - region.size, exact=True) from None
            raise
        with file:
            yield file


def _add(dataset: Any, region: Region, listing: Listing, name: str) -> None:
    h5py, dtype, shape = limits.require("h5py", "hdf5"), dataset.dtype, dataset.shape
    if shape is None or h5py.check_string_dtype(dtype) or h5py.check_ref_dtype(dtype):
        return
    if dataset.external or dataset.is_virtual:
        raise limits.UnreadableError("its values are in other files, which are not followed")
    if dtype.kind == "O":
        raise limits.UnreadableError("its rows vary in length, which tensorsan does not read")
    described: arrays.Type = dtype
    # Keras stores the types that NumPy lacks as opaque bytes.
    if dtype.kind == "V" and not dtype.names and isinstance(named := dataset.attrs.get("dtype"), str):
        described = formats.get(named)
    if dtype.hasobject:  # a table with a column of strings
        columns = [(key, dtype[key]) for key in dtype.names if not dtype[key].hasobject]
        described = dtype = np.dtype(columns)
    size, offset = math.prod(shape) * dtype.itemsize, dataset.id.get_offset()
    if (
        offset is not None
        and dataset.id.get_storage_size() == size
        and dataset.id.get_type() == h5py.h5t.py_create(dtype)
    ):
        arrays.add_array(listing, name, region.part(offset, size), described, shape)
        return
    listing.unpacks(size)
    chunk = dataset.chunks or (1,) * len(shape)
    blocks = arrays.boxes(shape, chunk, dtype.itemsize, partial(_read_box, region, dataset.name, dtype))
    arrays.add_blocks(listing, name, blocks, described, shape)


def _read_box(region: Region, path: str, dtype: Any, slices: tuple[slice, ...]) -> Any:
    with _opened(region) as file:
        dataset = file[path]
        return (dataset if dataset.dtype == dtype else dataset.astype(dtype))[slices]
