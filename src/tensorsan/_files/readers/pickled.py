"""Files made of pickles: plain ones, PyTorch's legacy format, and the pickle of a PyTorch zip."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from tensorsan import formats
from tensorsan._files import errors, limits
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers.objects import StorageRef, Walk
from tensorsan._files.readers.pickled_values import Global, Object
from tensorsan._files.readers.unpickling import load
from tensorsan._files.regions import Cursor, Region
from tensorsan.formats import Format

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num", "num_updates")
# PyTorch's storage classes, where their names are not those of its dtypes.
_STORAGE_FORMATS = {
    "Untyped": "uint8",
    "Byte": "uint8",
    "Char": "int8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QInt32": "int32",
    "QUInt8": "uint8",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}


def read(region: Region, listing: Listing, name: str) -> None:
    with region.open() as cursor:
        first = load(cursor, _no_storages)
        if type(first) is int and first == _LEGACY_MAGIC:
            _read_legacy(cursor, listing, name)
            return
        _list(first, Walk(listing, _no_storages), name)
        # pickle.dump may be called several times on one open file.
        for number in range(1, limits.TENSORS):
            if cursor.tell() == region.size:
                return
            Walk(listing, _no_storages).visit(load(cursor, _no_storages), joined(name, number))
        listing.expect(limits.TENSORS + 1)


def read_with_storages(
    region: Region, listing: Listing, name: str, storage: Callable[[str], Region], big_endian: bool
) -> None:
    with region.open() as cursor:
        _list(load(cursor, _reference), Walk(listing, storage, big_endian), name)


def storage_sizes(cursor: Cursor) -> list[int]:
    """Read a pickle just for the bytes of each storage that it names."""
    return [reference.bytes for reference in _load_with_references(cursor)[1].values()]


def _list(content: Any, walk: Walk, name: str) -> None:
    if type(content) is Object and not name:
        fields = content.fields()
        steps = (fields[key] for key in _STEP_KEYS if type(fields.get(key)) is int and 0 <= fields[key] < 1 << 63)
        walk.listing.step = next(steps, None)
    walk.visit(content, name)


def _read_legacy(cursor: Cursor, listing: Listing, name: str) -> None:
    """After the magic number: a version, the writer's system, the content, the storages' keys, and the storages."""
    load(cursor, _no_storages)
    load(cursor, _no_storages)
    content, references = _load_with_references(cursor)
    keys = load(cursor, _no_storages)
    if type(keys) is not list or any(type(key) is not str for key in keys) or sorted(keys) != sorted(references):
        raise errors.damaged("its list of storages is not that of its tensors")
    missing = cursor.tell() + sum(8 + references[key].bytes for key in keys) - cursor.region.size
    if missing > 0:
        raise errors.cut_short(missing, exact=True)
    storages = {}
    for key in keys:
        if cursor.unpack("<q") != (references[key].length,):
            raise errors.damaged(f"the storage {key} has another length than its tensors say")
        storages[key] = cursor.skip(references[key].bytes)
    _list(content, Walk(listing, storages.__getitem__), name)
    # torch.save may be called several times on one open file.
    if rest := cursor.region.size - cursor.tell():
        raise errors.UnreadableError(f"{rest:,} bytes follow its last storage, and were not read")


def _load_with_references(cursor: Cursor) -> tuple[Any, dict[str, StorageRef]]:
    references: dict[str, StorageRef] = {}

    def note(identity: Any) -> Any:
        if type(found := _reference(identity)) is StorageRef:
            references.setdefault(found.key, found)
        return found

    return load(cursor, note), references


def _reference(identity: Any) -> Any:
    match identity:
        case ("storage", kind, key, _, length, *view) if (
            type(kind) is Global and type(key) is str and type(length) is int and 0 <= length < 1 << 62
        ):
            # Before PyTorch 0.4, a storage could be a view of another.
            start = view[0][1] if view and view[0] else 0
            return StorageRef(key, _storage_format(kind.name), length, start)
        case ("module", maker, *_):
            return maker
    return _no_storages(identity)


@cache
def _storage_format(kind: str) -> Format:
    stem = kind.removesuffix("Storage")
    try:
        return formats.get(_STORAGE_FORMATS.get(stem, stem.lower()), "torch")
    except ValueError:
        raise errors.UnreadableError(f"its type of storage, {kind}, is unknown to tensorsan") from None


def _no_storages(_: Any) -> Any:
    raise errors.UnreadableError("its pickle refers to data that is kept somewhere else")
