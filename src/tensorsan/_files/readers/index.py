"""The `index.json` of a sharded checkpoint."""

from __future__ import annotations

from tensorsan._files import errors, names
from tensorsan._files.listing import Listing
from tensorsan._files.readers.json_object import load_json
from tensorsan._files.regions import Region

_NO_MAP = 'its "weight_map" is missing, or does not name a file for each tensor'


def read(region: Region, listing: Listing) -> None:
    weight_map = load_json(region).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise errors.damaged(_NO_MAP)
    listing.expect(len(weight_map))
    shards: dict[str, list[str]] = {}
    for tensor, shard in weight_map.items():
        if type(shard) is str:
            shards.setdefault(shard, []).append(tensor)
        elif type(shard) is list and {*map(type, shard)} == {str}:  # Keras names a layer, and the files that it spans
            shards.update({each: [] for each in shard if each not in shards})
        else:
            raise errors.damaged(_NO_MAP)
    for shard, tensors in shards.items():
        with listing.reading(""):
            listing.shards[names.beside(listing.path, shard)] = tensors
