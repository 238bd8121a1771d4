"""torch.export's .pt2: a zip of raw storages, with JSON that says which tensors lie in them."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from tensorsan import formats
from tensorsan._files import errors, kinds
from tensorsan._files.extents import as_index, stored_as, strided
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers.json_object import load_json
from tensorsan._files.regions import Region

if TYPE_CHECKING:
    from tensorsan._files.readers.zips import Archive

# ScalarType and Layout in torch._export.serde.schema.
_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
_STRIDED = 7
_PROGRAM = re.compile(r"models/(.+)\.json")
_STORAGE = re.compile(r"data/(weights/weight|constants/tensor)_\d+")
# The inputs that the model was traced with are no weights, and may be uninitialised memory.
_SAMPLE_INPUTS = "data/sample_inputs/"
_DEFAULT_MODEL = "model"


def read(archive: Archive, root: str, listing: Listing, name: str) -> None:
    """`root` is the folder in the zip that holds everything, with its slash."""
    package = _Package(archive, root, listing)
    members = [member.removeprefix(root) for member in archive.members]
    models = [match[1] for match in map(_PROGRAM.fullmatch, members) if match]
    if not models and not any(member.startswith("data/") for member in members):
        raise errors.UnreadableError("it holds no model")
    for model in models:
        for kind in ("weights", "constants"):
            prefix = joined(name, "" if model == _DEFAULT_MODEL else model)
            with listing.reading(joined(prefix, kind)):
                package.read_tensors(model, kind, prefix)
    for full, member in zip(archive.members, members, strict=True):
        if member not in package.claimed and not member.startswith(_SAMPLE_INPUTS):
            with listing.reading(label := joined(name, member)):
                data = archive.member(full)
                if _STORAGE.fullmatch(member) and kinds.reader_of(data.head(64)) != "zips":
                    raise errors.damaged("nothing in the archive says which tensors it holds")
                kinds.read_member(data, listing, label, member)


class _Package:
    def __init__(self, archive: Archive, root: str, listing: Listing) -> None:
        self._archive, self._root, self._listing = archive, root, listing
        self.claimed: set[str] = set()
        self._big_endian = root + "byteorder" in archive.members and self._claim("byteorder").head(8) == b"big"

    def _claim(self, member: str) -> Region:
        self.claimed.add(member)
        return self._archive.member(self._root + member)

    def read_tensors(self, model: str, kind: str, prefix: str) -> None:
        folder = f"data/{kind}/"
        # PyTorch 2.8 saves them all with one torch.save.
        if f"{self._root}{folder}{model}.pt" in self._archive.members:
            kinds.read(self._claim(f"{folder}{model}.pt"), self._listing, prefix)
            return
        payloads = load_json(self._claim(f"{folder}{model}_{kind}_config.json"))["config"]
        self._listing.expect(len(payloads))
        for key, payload in payloads.items():
            with self._listing.reading(name := joined(prefix, key)):
                is_new = folder + payload["path_name"] not in self.claimed
                data = self._claim(folder + payload["path_name"])
                if not payload["use_pickle"]:
                    self._add(name, data, payload["tensor_meta"])
                elif is_new:
                    kinds.read(data, self._listing, name)

    def _add(self, name: str, data: Region, meta: dict[str, Any]) -> None:
        if meta["dtype"] not in _DTYPES or meta["layout"] != _STRIDED:
            raise errors.UnreadableError("its type or its layout is unknown to tensorsan")
        format = formats.get(_DTYPES[meta["dtype"]], "torch")
        shape, strides, (offset,) = (
            as_index([number.get("as_int") for number in numbers], what)
            for what, numbers in (
                ("shape", meta["sizes"]),
                ("strides", meta["strides"]),
                ("offset", [meta["storage_offset"]]),
            )
        )
        if all(shape) and not data.size:
            raise errors.UnreadableError("it was exported as a fake or meta tensor, and has no values")
        bits = max(format.bits, 8)
        stored = stored_as(format, self._big_endian)
        self._listing.add(name, strided(data, stored, shape, tuple(bits * each for each in strides), bits * offset))
