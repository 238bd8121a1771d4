"""HDF5's datasets and attributes, through h5py. What is contiguous is read in place, and the rest a box at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tensorsan import formats
from tensorsan._files import errors, limits
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers import arrays, compression
from tensorsan._files.regions import Region, in_memory

h5py = errors.require("h5py", "hdf5")

_RAGGED = "its rows vary in length, which tensorsan does not read"


def read(region: Region, listing: Listing, name: str) -> None:
    with _opened(region) as file:
        if not len(file) and not len(file.attrs):
            raise errors.UnreadableError("it holds no tensors")
        waiting, seen = [("", file, 0)], {file.id}
        while waiting:
            folder, group, depth = waiting.pop()
            limits.within(limits.NESTING, depth, "levels of nesting")
            _add_attributes(group, listing, joined(name, folder.rstrip("/")))
            for key in group:
                path = f"{folder}{key}"
                with listing.reading(joined(name, path)):
                    link = group.get(key, getlink=True)
                    if isinstance(link, h5py.ExternalLink):
                        raise errors.UnreadableError(f"it is a link to {link.filename}, and links are not followed")
                    if isinstance(link, h5py.SoftLink):
                        continue
                    if isinstance(item := group[key], h5py.Dataset):
                        _add_attributes(item, listing, joined(name, path))
                        _add(item, region, listing, joined(name, path))
                    elif isinstance(item, h5py.Group) and item.id not in seen:
                        seen.add(item.id)
                        waiting.append((f"{path}/", item, depth + 1))


@contextmanager
def _opened(region: Region) -> Iterator[Any]:
    """Given a file object, HDF5 takes no lock, and cannot open any other file."""
    with region.open() as cursor:
        try:
            file = h5py.File(cursor, "r")
        except OSError as error:
            if match := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", str(error)):
                raise errors.cut_short(int(match[2]) - region.size, exact=True) from None
            raise
        with file:
            yield file


def _add(dataset: Any, region: Region, listing: Listing, name: str) -> None:
    dtype, shape = dataset.dtype, dataset.shape
    if shape is None or h5py.check_string_dtype(dtype) or h5py.check_ref_dtype(dtype):
        return
    if dataset.external or dataset.is_virtual:
        raise errors.UnreadableError("its values are in other files, which are not followed")
    if dtype.kind == "O":
        raise errors.UnreadableError(_RAGGED)
    described: arrays.Type = dtype
    # Keras stores the types that NumPy lacks as opaque bytes.
    if dtype.kind == "V" and not dtype.names and isinstance(named := dataset.attrs.get("dtype"), str):
        described = formats.get(named)
    if dtype.hasobject:  # a table
        for key in dtype.names:
            if dtype[key].hasobject and _holds_floats(dtype[key]):
                listing.fail(_RAGGED, joined(name, key))
        columns = [(key, dtype[key]) for key in dtype.names if not dtype[key].hasobject]
        described = dtype = np.dtype(columns)
    size, offset = math.prod(shape) * dtype.itemsize, dataset.id.get_offset()
    as_stored = dataset.id.get_type() == h5py.h5t.py_create(dtype)
    if as_stored and offset is not None and dataset.id.get_storage_size() == size:
        arrays.add_array(listing, name, region.part(offset, size), described, shape)
        return
    listing.unpacks(size)
    chunk = dataset.chunks or (1,) * len(shape)
    large = as_stored and math.prod(chunk) * dtype.itemsize > arrays.LARGE_CHUNK_BYTES
    blocks = _chunks(dataset, region) if large else []
    blocks = blocks or arrays.boxes(shape, chunk, dtype.itemsize, partial(_read_box, region, dataset.name, dtype))
    arrays.add_blocks(listing, name, blocks, described, shape)


def _chunks(dataset: Any, region: Region) -> list[arrays.Block]:
    """Chunks that are all written, and plain or only deflated, need no library. Return nothing for any others."""
    settings = dataset.id.get_create_plist()
    filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
    # After a user block, a chunk's offset counts from a place that differs between releases of HDF5.
    if dataset.file.userblock_size or not dataset.chunks or filters not in ([], [h5py.h5z.FILTER_DEFLATE]):
        return []
    blocks: list[arrays.Block] = []
    shape, chunk, item = dataset.shape, dataset.chunks, dataset.dtype.itemsize
    for origin in arrays.origins(shape, chunk):
        stored = dataset.id.get_chunk_info_by_coord(origin)
        if stored.byte_offset is None:
            return []
        data = region.part(stored.byte_offset, stored.size)
        if filters and not stored.filter_mask:
            inflate = partial(compression.inflate, data, math.prod(chunk) * item)
            blocks.append(arrays.streamed(inflate, shape, chunk, origin, item))
        else:
            blocks.append((data, chunk, origin))
    return blocks


def _add_attributes(owner: Any, listing: Listing, owner_name: str) -> None:
    """Only those that hold floats are read: the others cannot be NaN, and are mostly names and versions."""
    for key in owner.attrs:
        with listing.reading(name := f"{owner_name}@{key}"):
            attribute = owner.attrs.get_id(key)
            # Keras writes an empty list of names as floats, and HDF5 takes a size of 0 for an error.
            if attribute.shape is None or 0 in attribute.shape or not _holds_floats(attribute.dtype):
                continue
            if attribute.dtype.hasobject:
                raise errors.UnreadableError(_RAGGED)
            listing.unpacks(attribute.get_storage_size())
            values = np.asarray(owner.attrs[key])
            if values.size == 1 and not values.dtype.names:
                listing.add_number(name, values.item())
            else:
                arrays.add_array(listing, name, in_memory(values.tobytes()), values.dtype, values.shape)


def _holds_floats(dtype: Any) -> bool:
    if dtype.base.names:
        return any(_holds_floats(dtype.base[key]) for key in dtype.base.names)
    ragged = h5py.check_vlen_dtype(dtype.base)
    return _holds_floats(ragged) if isinstance(ragged, np.dtype) else dtype.base.kind in "fc"


def _read_box(region: Region, path: str, dtype: Any, slices: tuple[slice, ...]) -> Any:
    with _opened(region) as file:
        dataset = file[path]
        return (dataset if dataset.dtype == dtype else dataset.astype(dtype))[slices]
