"""The `index.json` of a sharded checkpoint, and JSON of a bounded size."""

from __future__ import annotations

import json
from typing import Any

from tensorsan._files import limits, names
from tensorsan._files.listing import Listing
from tensorsan._files.sources import Region

_NO_MAP = 'its "weight_map" is missing, or does not name a file for each tensor'


def read(region: Region, listing: Listing) -> None:
    weight_map = load_json(region).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise limits.damaged(_NO_MAP)
    listing.expect(len(weight_map))
    shards: dict[str, list[str]] = {}
    for tensor, shard in weight_map.items():
        if type(shard) is str:
            shards.setdefault(shard, []).append(tensor)
        elif type(shard) is list and {*map(type, shard)} == {str}:  # Keras names a layer, and the files that it spans
            shards.update({each: [] for each in shard if each not in shards})
        else:
            raise limits.damaged(_NO_MAP)
    for shard, tensors in shards.items():
        with listing.reading(""):
            listing.shards[names.beside(listing.path, shard)] = tensors


def load_json(region: Region) -> dict[str, Any]:
    text = region.head(limits.within(limits.HEADER_BYTES, region.size, "bytes in a header"))
    # Parsed, a byte of JSON may take thirty. A tensor's entry has three containers, and rarely ten commas.
    containers, commas = text.count(b"{") + text.count(b"["), text.count(b",")
    limits.within(limits.TENSORS, max(containers // 3, commas // 10) - 1, "tensors in a file")
    try:
        content = json.loads(text)
    except RecursionError:
        raise limits.UnreadableError("its JSON is past the limit on nesting") from None
    except ValueError as error:
        raise limits.damaged(f"its JSON is cut short or wrong ({error})") from None
    if not isinstance(content, dict):
        raise limits.damaged("its JSON is not an object")
    return content
