"""Orbax: zarr arrays in a key-value store, which is a folder or an OCDBT database, read through TensorStore."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from tensorsan import formats
from tensorsan._files import limits
from tensorsan._files.extents import Extent, as_index, dense, stored_as
from tensorsan._files.listing import Listing
from tensorsan._files.readers import arrays
from tensorsan._files.readers.index import load_json
from tensorsan._files.sources import decoded
from tensorsan._views.piece import Index

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_OWN = re.compile(r"_(\w*METADATA|sharding|strings\.json)|array_metadatas|d|manifest\.ocdbt|ocdbt\.process_\w+")
_RANGE_BYTES = 4 << 20
# TensorStore decodes a chunk whole, and Orbax makes one of each shard.
_LARGE_CHUNK_BYTES = 8 << 20
_one_chunk_at_a_time = threading.Lock()


def read(listing: Listing) -> None:
    folder, tensorstore = listing.path, limits.require("tensorstore", "orbax")
    if ".orbax-checkpoint-tmp" in os.path.abspath(folder):
        listing.fail("Orbax has not committed it: the save did not finish")
    others = set(others_among(folder, os.listdir(folder)))
    for parent, folders, files in os.walk(folder):
        if parent == folder:
            folders[:], files = set(folders) - others, [name for name in files if name not in others]
        for name in files:
            listing.file(os.path.join(parent, name))
    index = listing.files.get(os.path.join(folder, "_METADATA"))
    metadata = load_json(index.whole()) if index else {}
    spec: dict[str, Any] = {"driver": "file", "path": os.path.join(os.path.abspath(folder), "")}
    if metadata.get("use_ocdbt") or os.path.join(folder, "manifest.ocdbt") in listing.files:
        if os.path.join(folder, "manifest.ocdbt") not in listing.files:
            raise limits.UnreadableError("it has no manifest.ocdbt: the save did not finish, or the file is missing")
        spec = {"driver": "ocdbt", "base": spec}
    store = _wait(tensorstore.KvStore.open(spec))
    keys = {key.decode() for key in _wait(store.list())}
    if spec["driver"] == "file":
        keys = {key for key in keys if key.partition("/")[0] not in others}
    found = {
        name: _DRIVERS[leaf] for name, _, leaf in (key.rpartition("/") for key in sorted(keys)) if leaf in _DRIVERS
    }
    listing.expect(len(found))
    # Unless Orbax says that it stored them, chunks of zeros are left out.
    all_stored = bool(metadata.get("store_array_data_equal_to_fill_value"))
    stored_bytes = sum(file.size for file in listing.files.values())
    for key, driver in found.items():
        name = key or os.path.basename(os.path.abspath(folder))
        with listing.reading(name):
            options = {"driver": driver, "fill_missing_data_reads": not all_stored}
            array = _wait(tensorstore.open(options, kvstore=store / f"{key}/" if key else store, read=True, open=True))
            format, shape = formats.get(array.dtype.name), as_index(array.shape)
            chunk, item = as_index(array.chunk_layout.read_chunk.shape or ()), arrays.item_bytes(format)
            listing.unpacks(math.prod(shape) * item, stored_bytes)
            large = driver == "zarr" and math.prod(chunk) * item > _LARGE_CHUNK_BYTES
            if large and (parts := _streamed(key, array, format, chunk, keys)):
                listing.add_parts(name, format.name, shape, parts)
            else:
                arrays.add_blocks(
                    listing, name, arrays.boxes(shape, chunk, item, partial(_read_box, array)), format, shape
                )
    for entry in metadata.get("tree_metadata", {}).values():
        name, value = ".".join(str(part["key"]) for part in entry["key_metadata"]), entry["value_metadata"]
        if value.get("value_type") in _ARRAY_TYPES and name not in found:
            aggregated = "an old Orbax kept it in the msgpack file, which tensorsan does not read"
            missing = "_METADATA names this array, but it is missing"
            listing.fail(aggregated if value.get("skip_deserialize") else missing, name)


def others_among(folder: str, entries: list[str]) -> list[str]:
    """The entries that are no part of the checkpoint, such as a second one that was saved inside it."""
    if _DRIVERS.keys() & entries:
        return []
    return [entry for entry in entries if not _OWN.fullmatch(entry) and not _has_only_arrays(f"{folder}/{entry}")]


def _has_only_arrays(folder: str) -> bool:
    """An array whose name has slashes lies some folders down."""
    files = {name for _, _, names in os.walk(folder) for name in names}
    return bool(_DRIVERS.keys() & files) and "_METADATA" not in files


def _read_box(array: Any, slices: tuple[slice, ...]) -> Any:
    with _one_chunk_at_a_time:
        return _wait(array[slices].read())


def _streamed(name: str, array: Any, format: formats.Format, chunk: Index, keys: set[str]) -> list[Extent]:
    """Large chunks as Orbax writes them by default are decoded in pieces. Return nothing for any others."""
    zarr = json.loads(_wait(array.kvstore.read(".zarray")).value)
    if (zarr["compressor"] or {}).get("id") != "zstd" or zarr["order"] != "C" or zarr["dtype"].startswith(">"):
        return []
    parts = []
    for place in itertools.product(
        *(range(-(-length // side)) for length, side in zip(array.shape, chunk, strict=True))
    ):
        key = zarr.get("dimension_separator", ".").join(map(str, place))
        origin = tuple(at * side for at, side in zip(place, chunk, strict=True))
        if f"{name}/{key}" not in keys or any(length % side for length, side in zip(array.shape, chunk, strict=True)):
            return []
        region = decoded(partial(_unzstd, array.kvstore, key), math.prod(chunk) * arrays.item_bytes(format))
        parts.append(dense(region, stored_as(format, packed=False), chunk, origin))
    return parts


def _unzstd(store: Any, key: str) -> Iterator[bytes]:
    zstandard = limits.require("zstandard", "orbax")
    yield from zstandard.ZstdDecompressor().read_to_iter(_Value(store, key), _RANGE_BYTES, _RANGE_BYTES)


class _Value:
    """A value of the store as a file."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key, self._position = store, key, 0

    def read(self, size: int) -> bytes:
        try:
            data: bytes = (
                self._store.read(self._key, byte_range=slice(self._position, self._position + size)).result().value
            )
        except ValueError:  # the store does not tell a value's length, and refuses a range past its end
            data = _wait(self._store.read(self._key, byte_range=slice(self._position, None))).value
        self._position += len(data)
        return data


def _wait(future: Any) -> Any:
    try:
        return future.result()
    except ValueError as error:
        # TensorStore appends its whole spec, and the places in its source.
        raise limits.damaged(
            re.split(r" \[(?:source locations|tensorstore_spec|os_error)", str(error))[0][:400]
        ) from None
