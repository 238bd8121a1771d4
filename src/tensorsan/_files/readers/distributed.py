"""torch.distributed.checkpoint: `.metadata` says where each chunk of each tensor lies, as a PyTorch file of its own."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from tensorsan import formats
from tensorsan._files import kinds, limits, names
from tensorsan._files.extents import Deferred, Extent, as_index
from tensorsan._files.listing import Listing
from tensorsan._files.readers.unpickling import Object, load
from tensorsan._files.sources import Region, decoded
from tensorsan._views.piece import Index

# The metadata of a checkpoint from thousands of ranks is far larger than any other pickle.
_DATA_BYTES_PER_INSTRUCTION = 256
_Slice = tuple[Region, bool]
"""A chunk's bytes, and whether they are compressed."""


def read(listing: Listing) -> None:
    entries = sorted(os.listdir(listing.path))
    # Saved without collectives, each rank has metadata of its own.
    indexes = [entry for entry in entries if entry.endswith(".metadata")]
    if not indexes:
        raise limits.UnreadableError("it has no .metadata, which is written last: the save did not finish")
    stored = 0
    for entry in entries:
        if entry.endswith(".distcp") and os.path.isfile(path := os.path.join(listing.path, entry)):
            stored += os.path.getsize(path)
    described: dict[str, Object] = {}
    places: list[tuple[dict[str, Any], dict[str, Any]]] = []
    for index in indexes:
        region = listing.file(os.path.join(listing.path, index)).whole()
        if kinds.reader_of(head := region.head(64)) != "pickled":
            raise limits.UnreadableError(f"{index}: {kinds.NotACheckpointError(head)}")
        with region.open() as cursor:
            metadata = load(cursor, lambda _: None, limits.PICKLE_INSTRUCTIONS + stored // _DATA_BYTES_PER_INSTRUCTION)
        fields = metadata.fields()
        described |= fields["state_dict_metadata"].fields()
        places += [(key.fields(), place.fields()) for key, place in fields["storage_data"].entries()]
    chunks = _chunks(listing, places)
    for name, description in described.items():
        with listing.reading(name):
            _add(listing, name, description.fields(), chunks.get(name, {}))


def _chunks(
    listing: Listing, places: list[tuple[dict[str, Any], dict[str, Any]]]
) -> dict[str, dict[Index, _Slice | None]]:
    """By tensor and origin. A chunk is None if its file is missing or short, which is noted once for the file."""
    ends: dict[str, int] = {}
    for key, place in places:
        if type(place["relative_path"]) is not str or type(key["fqn"]) is not str:
            raise limits.damaged("its .metadata names a chunk or a file with something that is no name")
        ends[place["relative_path"]] = max(ends.get(place["relative_path"], 0), sum(_range(place)))
    files: dict[str, Region] = {}
    for name, end in ends.items():
        with listing.reading(name):
            path = names.beside(os.path.join(listing.path, ".metadata"), name)
            if not os.path.lexists(path):
                raise limits.UnreadableError("a missing shard")
            region = listing.file(path).whole()
            if end > region.size and (impostor := kinds.NotACheckpointError(region.head(64))).is_stand_in:
                raise impostor
            files[name] = region
            if end > region.size:
                raise limits.cut_short(end - region.size, exact=True)
    chunks: dict[str, dict[Index, _Slice | None]] = {}
    for key, place in places:
        file, (offset, length) = files.get(place["relative_path"]), _range(place)
        transforms = place.get("transform_descriptors") or []
        if any(type(each) is not str or not each.startswith("stream.zstd/") for each in transforms):
            raise limits.UnreadableError("its chunks are encoded by an extension that is unknown to tensorsan")
        found = (file.part(offset, length), bool(transforms)) if file and offset + length <= file.size else None
        chunks.setdefault(key["fqn"], {})[_size(key.get("offset"))] = found
    return chunks


def _add(listing: Listing, name: str, description: dict[str, Any], chunks: dict[Index, _Slice | None]) -> None:
    present = {origin: chunk for origin, chunk in chunks.items() if chunk}
    if "size" not in description:
        if not chunks:
            raise limits.damaged("no file holds it")
        for region, compressed in present.values():
            kinds.read(_unpacked(region) if compressed else region, listing, name)
        return
    shape, properties = _size(description["size"]), description["properties"].state
    dtype = (properties[0] if type(properties) is tuple else properties.fields()["dtype"]).name
    parts = [
        Deferred(chunk[0].size, partial(_extents, listing, chunk, origin, shape)) for origin, chunk in present.items()
    ]
    if len(present) < len(chunks):
        parts.append(Deferred(1, _absent))
    listed = [chunk.fields() for chunk in description["chunks"]]
    sizes = {_size(chunk["offsets"]): math.prod(_size(chunk["sizes"])) for chunk in listed}
    # With metadata for each rank, the description is that of only one of them.
    if len(chunks) <= len(sizes) and sum(sizes.get(origin, 0) for origin in chunks) < math.prod(shape):
        listing.fail("its chunks do not cover all of its shape", name)
    listing.add_parts(name, formats.get(dtype, "torch").name, shape, parts)


def _absent() -> list[Extent]:
    raise limits.UnreadableError("a chunk lies in a shard that is missing or cut short")


def _extents(owner: Listing, chunk: _Slice, origin: Index, shape: Index) -> list[Extent]:
    region, compressed = chunk
    listing = Listing(owner.path)
    kinds.read(_unpacked(region) if compressed else region, listing, "")
    if listing.unchecked:
        raise limits.UnreadableError(listing.unchecked[0].why)
    extents = [part for tensor in listing.tensors for part in tensor.parts if isinstance(part, Extent)]
    if len(extents) != 1 or len(origin) != len(shape):
        raise limits.damaged("a chunk is not the one tensor that .metadata says")
    return [extents[0]._replace(origin=origin + (0,) * (len(extents[0].shape) - len(origin)))]


def _unpacked(region: Region) -> Region:
    zstandard = limits.require("zstandard", "zstd")

    def blocks() -> Iterator[bytes]:
        with region.open() as cursor:
            yield from zstandard.ZstdDecompressor().read_to_iter(cursor, write_size=1 << 20)

    size = 0
    for block in blocks():
        size += len(block)
        limits.within(limits.UNPACKED_BYTES + limits.UNPACKED_RATIO * region.size, size, "bytes once unpacked")
    return decoded(blocks, size)


def _range(place: dict[str, Any]) -> Index:
    return as_index((place["offset"], place["length"]), "place")


def _size(made: Any) -> Index:
    """A torch.Size, or None."""
    return as_index(made.arguments[0] if type(made) is Object else made or ())
