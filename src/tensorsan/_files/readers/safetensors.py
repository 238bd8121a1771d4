"""safetensors: a length, a JSON header, and the tensors end to end."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

from tensorsan import formats
from tensorsan._files import errors, limits, names
from tensorsan._files.extents import as_index, dense, stored_as
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers.json_object import load_json
from tensorsan._files.regions import Region
from tensorsan._views.stored import Storage


def read(region: Region, listing: Listing, name: str) -> None:
    length = limits.within(limits.HEADER_BYTES, int.from_bytes(region.head(8), "little"), "bytes in a header")
    header = load_json(region.part(8, length))
    header.pop("__metadata__", None)
    listing.expect(len(header))
    if not header and listing.depth == 1 and not names.sibling_shards(listing.path):
        listing.fail("it holds no tensors")
    entries: list[tuple[Any, ...]]
    try:
        entries = [(*entry["data_offsets"], key, entry["dtype"], entry["shape"]) for key, entry in header.items()]
    except (KeyError, TypeError):
        raise errors.damaged("an entry of its header lacks a dtype, a shape or data_offsets") from None
    del header
    if any(len(entry) != 5 or type(entry[0]) is not int or type(entry[1]) is not int for entry in entries):
        raise errors.damaged("an entry of its header has data_offsets that are not two integers")
    entries.sort(key=itemgetter(0, 1))
    source, start, size = region.after(8 + length)
    storages = {dtype: _storage(dtype) for dtype in {str(entry[3]) for entry in entries}}
    position = 0
    for begin, end, key, dtype, shape in entries:
        if begin != position or end < begin:
            raise errors.damaged(
                f"{key} lies at bytes {begin:,} to {end:,}, but the tensor before it ends at {position:,}"
            )
        position = end
        if (stored := storages[str(dtype)]) is None:
            listing.fail(f"its type {str(dtype)[:40]} is unknown to tensorsan", joined(name, key))
        elif end <= size:
            extent = dense(Region(source, start + begin, end - begin), stored, as_index(shape))
            if extent.bytes != end - begin:
                raise errors.damaged(f"{key} has {end - begin:,} bytes, but its shape and type take {extent.bytes:,}")
            listing.add_parts(joined(name, key) if name else key, stored.format.name, extent.shape, (extent,))
    if position > size:
        raise errors.cut_short(position - size, exact=True)
    if position < size:
        raise errors.damaged(f"{size - position:,} bytes follow its last tensor, and safetensors refuses that")


def _storage(dtype: str) -> Storage | None:
    try:
        return stored_as(formats.get(dtype, "safetensors"))
    except ValueError:
        return None
