"""The large chunks of a zarr array, decoded in pieces where TensorStore would decode each one whole."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from tensorsan._files import errors
from tensorsan._files.readers import arrays, compression
from tensorsan._views.piece import Index

# A chunk's offset and length, and a checksum.
_INDEX_BYTES = 20


def blocks_of(array: Any, name: str, chunk: Index, item: int, keys: set[str]) -> list[arrays.Block]:
    """Chunks as Orbax writes them by default, to be decoded in pieces. Return nothing for any others."""
    zarr = array.spec().to_json()["metadata"]
    if not _is_plain_zstd(zarr):
        return []
    start, separator = ("", zarr["dimension_separator"]) if zarr["zarr_format"] == 2 else ("c/", "/")
    blocks: list[arrays.Block] = []
    for origin in arrays.origins(array.shape, chunk):
        key = start + separator.join(str(at // side) for at, side in zip(origin, chunk, strict=True))
        if posixpath.join(name, key) not in keys or (
            zarr["zarr_format"] == 3 and not _starts_shard(array.kvstore, key)
        ):
            return []
        blocks.append(arrays.streamed(partial(_unzstd, array.kvstore, key), array.shape, chunk, origin, item))
    return blocks


def _is_plain_zstd(zarr: dict[str, Any]) -> bool:
    """Whether each key holds one zstd frame of little-endian values in row-major order."""
    if zarr["zarr_format"] == 2:
        return (zarr["compressor"] or {}).get("id") == "zstd" and zarr["order"] == "C" and zarr["dtype"][0] != ">"
    if _names(zarr["codecs"]) != ["sharding_indexed"] or zarr["chunk_key_encoding"] != {"name": "default"}:
        return False
    shard = zarr["codecs"][0]["configuration"]
    return (
        shard["chunk_shape"] == zarr["chunk_grid"]["configuration"]["chunk_shape"]
        and (_names(shard["codecs"]), _names(shard["index_codecs"])) == (["bytes", "zstd"], ["bytes", "crc32c"])
        and shard["codecs"][0].get("configuration", {}).get("endian") != "big"
        and shard.get("index_location") != "start"
    )


def _names(codecs: list[dict[str, Any]]) -> list[str]:
    return [codec["name"] for codec in codecs]


def _starts_shard(store: Any, key: str) -> bool:
    """Whether a shard of one chunk ends in an index that puts the chunk first. One that is cut short does not."""
    return bool(wait(store.read(key, byte_range=slice(-_INDEX_BYTES, None))).value[:8] == bytes(8))


def _unzstd(store: Any, key: str) -> Iterator[bytes]:
    return compression.unzstd(_Value(store, key), "orbax")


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
            data = wait(self._store.read(self._key, byte_range=slice(self._position, None))).value
        self._position += len(data)
        return data


def wait(future: Any) -> Any:
    """The result of one of TensorStore's futures."""
    try:
        return future.result()
    except ValueError as error:
        # TensorStore appends its whole spec, and the places in its source.
        raise errors.damaged(
            re.split(r" \[(?:source locations|tensorstore_spec|os_error)", str(error))[0][:400]
        ) from None
