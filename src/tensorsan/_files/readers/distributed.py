"""torch.distributed.checkpoint: `.metadata` says where each chunk of each tensor lies, as a PyTorch file of its own."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from tensorsan import formats
from tensorsan._files import errors, kinds, limits, names
from tensorsan._files.checksums import Checksum
from tensorsan._files.extents import Deferred, Extent, as_index
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers import compression
from tensorsan._files.readers.pickled_values import Object
from tensorsan._files.readers.unpickling import load
from tensorsan._files.regions import Region, decoded
from tensorsan._views.piece import Index

# The metadata of a checkpoint from thousands of ranks is far larger than any other pickle.
_DATA_BYTES_PER_INSTRUCTION = 256
_Slice = tuple[Region, bool]
"""A chunk's bytes, and whether they are compressed."""
_Fields = dict[str, Any]


class _Copy(NamedTuple):
    """An entry's chunks by their origins. Ranks that save without collectives each write a copy of what they share."""

    description: _Fields
    chunks: dict[Index, _Slice | None]
    """None if the file is missing or short, which is noted once for the file."""


def read(listing: Listing) -> None:
    entries = sorted(os.listdir(listing.path))
    # Saved without collectives, each rank has metadata of its own.
    indexes = [entry for entry in entries if entry.endswith(".metadata")]
    if not indexes:
        raise errors.UnreadableError("it has no .metadata, which is written last: the save did not finish")
    stored = 0
    for entry in entries:
        if entry.endswith(".distcp") and os.path.isfile(path := os.path.join(listing.path, entry)):
            stored += os.path.getsize(path)
            rank = re.match(r"__\d+", entry)
            if rank and ".metadata" not in indexes and f"{rank[0]}.metadata" not in indexes:
                listing.fail("its rank wrote no metadata: the save did not finish", entry)
    copies: dict[str, list[_Copy]] = {}
    sizes: dict[str, dict[Index, int]] = {}
    for index in indexes:
        region = listing.file(os.path.join(listing.path, index)).whole()
        if kinds.reader_of(head := region.head(64)) != "pickled":
            raise errors.UnreadableError(f"{index}: {kinds.NotACheckpointError(head)}")
        with region.open() as cursor:
            metadata = load(cursor, lambda _: None, limits.PICKLE_INSTRUCTIONS + stored // _DATA_BYTES_PER_INSTRUCTION)
        fields = metadata.fields()
        chunks = _chunks(listing, [(key.fields(), place.fields()) for key, place in fields["storage_data"].entries()])
        for name, described in fields["state_dict_metadata"].fields().items():
            with listing.reading(name):
                _merge(copies.setdefault(name, []), _Copy(description := described.fields(), chunks.get(name, {})))
                for chunk in map(Object.fields, description.get("chunks", ())):
                    if size := math.prod(_size(chunk["sizes"])):  # an empty shard may share another's origin
                        sizes.setdefault(name, {})[_size(chunk["offsets"])] = size
    for name, held in copies.items():
        for number, copy in enumerate(held):
            with listing.reading(name):
                _add(listing, joined(name, f"copy{number + 1}") if number else name, copy)
                if not number and "size" in copy.description:
                    covered = sum(sizes.get(name, {}).get(origin, 0) for origin in copy.chunks)
                    if covered < math.prod(_size(copy.description["size"])):
                        listing.fail("its chunks do not cover all of its shape", name)


def others_among(_folder: str, entries: list[str]) -> list[str]:
    """The entries that are no part of the checkpoint."""
    return [entry for entry in entries if not entry.endswith((".distcp", ".metadata"))]


def _merge(copies: list[_Copy], new: _Copy) -> None:
    for copy in copies:
        if copy.chunks.keys().isdisjoint(new.chunks):
            copy.chunks.update(new.chunks)
            return
    copies.append(new)


def _chunks(listing: Listing, places: list[tuple[_Fields, _Fields]]) -> dict[str, dict[Index, _Slice | None]]:
    """By tensor and origin."""
    ends: dict[str, int] = {}
    for key, place in places:
        if type(place["relative_path"]) is not str or type(key["fqn"]) is not str:
            raise errors.damaged("its .metadata names a chunk or a file with something that is no name")
        ends[place["relative_path"]] = max(ends.get(place["relative_path"], 0), sum(_range(place)))
    files: dict[str, Region] = {}
    for name, end in ends.items():
        with listing.reading(name):
            path = names.beside(os.path.join(listing.path, ".metadata"), name)
            if not os.path.lexists(path):
                raise errors.UnreadableError("a missing shard")
            region = listing.file(path).whole()
            if end > region.size:
                kinds.refuse_stand_in(region)
            if kinds.reader_of(region.head(64)) == "safetensors":
                raise errors.UnreadableError("it holds safetensors, not the chunks of .metadata; scan a copy by itself")
            files[name] = region
            if end > region.size:
                raise errors.cut_short(end - region.size, exact=True)
    chunks: dict[str, dict[Index, _Slice | None]] = {}
    for key, place in places:
        file, (offset, length) = files.get(place["relative_path"]), _range(place)
        transforms = place.get("transform_descriptors") or []
        if any(type(each) is not str or not each.startswith("stream.zstd/") for each in transforms):
            raise errors.UnreadableError("its chunks are encoded by an extension that is unknown to tensorsan")
        found = (file.part(offset, length), bool(transforms)) if file and offset + length <= file.size else None
        chunks.setdefault(key["fqn"], {})[_size(key.get("offset"))] = found
    return chunks


def _add(listing: Listing, name: str, copy: _Copy) -> None:
    description, chunks = copy
    present = {origin: chunk for origin, chunk in chunks.items() if chunk}
    if "size" not in description:
        if not chunks:
            raise errors.damaged("no file holds it")
        for chunk in present.values():
            kinds.read(_unpacked(*chunk), listing, name)
        return
    shape, properties = _size(description["size"]), description["properties"].state
    dtype = (properties[0] if type(properties) is tuple else properties.fields()["dtype"]).name
    # A part of no bytes would never be looked at.
    parts = [
        Deferred(chunk[0].size or 1, partial(_extents, listing, chunk, origin, shape))
        for origin, chunk in present.items()
    ]
    if len(present) < len(chunks):
        parts.append(Deferred(1, _absent))
    listing.add_parts(name, formats.get(dtype, "torch").name, shape, parts)


def _absent() -> list[Extent]:
    raise errors.UnreadableError("a chunk lies in a shard that is missing or cut short")


def _extents(owner: Listing, chunk: _Slice, origin: Index, shape: Index) -> list[Extent | Checksum]:
    listing = Listing(owner.path)
    kinds.read(_unpacked(*chunk), listing, "")
    if listing.unchecked:
        raise errors.UnreadableError(listing.unchecked[0].why)
    extents = [part for tensor in listing.tensors for part in tensor.parts if isinstance(part, Extent)]
    if len(extents) != 1 or len(origin) != len(shape):
        raise errors.damaged("a chunk is not the one tensor that .metadata says")
    return [extents[0]._replace(origin=origin + (0,) * (len(extents[0].shape) - len(origin))), *listing.checksums]


def _unpacked(region: Region, compressed: bool) -> Region:
    if not compressed:
        return region

    def blocks() -> Iterator[bytes]:
        with region.open() as cursor:
            yield from compression.unzstd(cursor, "zstd")

    size = 0
    for block in blocks():
        size += len(block)
        limits.unpacked(size, region.size)
    return decoded(blocks, size)


def _range(place: _Fields) -> Index:
    return as_index((place["offset"], place["length"]), "place")


def _size(made: Any) -> Index:
    """A torch.Size, or None."""
    return as_index(made.arguments[0] if type(made) is Object else made or ())
