"""Orbax: zarr arrays in a key-value store, which is a folder or an OCDBT database, read through TensorStore."""

from __future__ import annotations

import json
import math
import os
import posixpath
import re
import threading
from collections.abc import Container
from functools import partial
from typing import Any

from tensorsan import formats
from tensorsan._files import errors
from tensorsan._files.extents import as_index
from tensorsan._files.listing import Listing
from tensorsan._files.readers import arrays
from tensorsan._files.readers.json_object import load_json
from tensorsan._files.readers.zarr_chunks import blocks_of, wait

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_OWN = re.compile(r"_(\w*METADATA|sharding|strings\.json)|array_metadatas|d|manifest\.ocdbt|ocdbt\.process_\w+")
_ZARRS_OWN = re.compile(r"\.z\w+|zarr\.json|c|(c\.)?\d+(\.\d+)*")
# TensorStore decodes a chunk whole, and Orbax makes one of each shard.
_one_chunk_at_a_time = threading.Lock()


def read(listing: Listing) -> None:
    folder, tensorstore = listing.path, errors.require("tensorstore", "orbax")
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
    spec = _store_spec(listing, metadata)
    store = wait(tensorstore.KvStore.open(spec))
    keys = {key.decode() for key in wait(store.list())}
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
            if driver == "zarr3" and _is_group(store, key):
                continue
            options = {"driver": driver, "fill_missing_data_reads": not all_stored}
            array = wait(tensorstore.open(options, kvstore=store / f"{key}/" if key else store, read=True, open=True))
            format, shape = formats.get(array.dtype.name), as_index(array.shape)
            chunk, item = as_index(array.chunk_layout.read_chunk.shape or ()), arrays.item_bytes(format)
            listing.unpacks(math.prod(shape) * item, stored_bytes)
            large = math.prod(chunk) * item > arrays.LARGE_CHUNK_BYTES
            blocks = blocks_of(array, key, chunk, item, keys) if large else []
            blocks = blocks or arrays.boxes(shape, chunk, item, partial(_read_box, array))
            arrays.add_blocks(listing, name, blocks, format, shape)
    _note_missing(listing, metadata, found)


def _store_spec(listing: Listing, metadata: dict[str, Any]) -> dict[str, Any]:
    files = {"driver": "file", "path": os.path.join(os.path.abspath(listing.path), "")}
    if os.path.join(listing.path, "manifest.ocdbt") in listing.files:
        return {"driver": "ocdbt", "base": files}
    if metadata.get("use_ocdbt"):
        raise errors.UnreadableError("it has no manifest.ocdbt: the save did not finish, or the file is missing")
    return files


def _note_missing(listing: Listing, metadata: dict[str, Any], found: Container[str]) -> None:
    for entry in metadata.get("tree_metadata", {}).values():
        name, value = ".".join(str(part["key"]) for part in entry["key_metadata"]), entry["value_metadata"]
        if value.get("value_type") in _ARRAY_TYPES and name not in found:
            aggregated = "an old Orbax kept it in the msgpack file, which tensorsan does not read"
            missing = "_METADATA names this array, but it is missing"
            listing.fail(aggregated if value.get("skip_deserialize") else missing, name)


def others_among(folder: str, entries: list[str]) -> list[str]:
    """The entries that are no part of the checkpoint, such as a second one that was saved inside it."""
    own = _ZARRS_OWN if _DRIVERS.keys() & entries else _OWN
    return [entry for entry in entries if not own.fullmatch(entry) and not _has_only_arrays(f"{folder}/{entry}")]


def _has_only_arrays(folder: str) -> bool:
    """An array whose name has slashes lies some folders down."""
    files = {name for _, _, names in os.walk(folder) for name in names}
    return bool(_DRIVERS.keys() & files) and "_METADATA" not in files


def _read_box(array: Any, slices: tuple[slice, ...]) -> Any:
    with _one_chunk_at_a_time:
        return wait(array[slices].read())


def _is_group(store: Any, key: str) -> bool:
    """zarr 3 describes a group in a file of the same name as an array's."""
    return bool(json.loads(wait(store.read(posixpath.join(key, "zarr.json"))).value).get("node_type") == "group")
