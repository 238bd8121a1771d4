"""Finds the tensors in an inert pickle, however deep in whatever classes, and names them by their paths."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from tensorsan import formats
from tensorsan._files import errors, kinds, limits
from tensorsan._files.extents import as_index, dense, stored_as, strided
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers.pickled_values import Global, Object, Text, bytes_in
from tensorsan._files.regions import Region, in_memory
from tensorsan._views.piece import Index
from tensorsan._views.stored import Storage
from tensorsan.formats import Format

# Left out of names, so that those of a pickled module are those of its state_dict.
_SILENT_KEYS = ("_modules", "_parameters", "_buffers")
_LONGEST_KEY = 400
_MOST_ARGUMENTS = 16
_BYTES_WORTH_A_WARNING = 1 << 16
_MOST_ALIASES = 100_000
# Their signatures are too long for other bytes to have by chance. A plain pickle is known by its last byte as well.
_INNER_FILES = ("zips", "npy", "hdf5", "gguf", "safetensors")
_LEGACY_START = b"\x80\x02\x8a\x0a\x6c"
_INERT = frozenset({int, bool, str, type(None), Global, Text})


class StorageRef(NamedTuple):
    """One of PyTorch's storages. `length` and `start` count values."""

    key: str
    format: Format
    length: int
    start: int = 0

    @property
    def bytes(self) -> int:
        return self.length * self.format.bits // 8


class Walk:
    def __init__(self, listing: Listing, storage: Callable[[str], Region], big_endian: bool = False) -> None:
        self.listing = listing
        self._storage = storage
        self._big_endian = big_endian
        # The values are kept so that their ids stay theirs.
        self._seen: dict[int, Any] = {}
        self._held: dict[int, tuple[str, int, int]] = {}
        """By a container's id: its first name, and where its tensors start and end in the listing."""
        self._depth = self._arrays = self._aliases = 0

    def visit(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind in _INERT:
            return
        self._depth = limits.within(limits.NESTING, self._depth + 1, "levels of nesting")
        try:
            if kind is float:
                self.listing.add_number(name, value)
            elif kind is StorageRef:
                self._tensor(name, value, 0, (value.length - value.start,), (1,))
            elif kind is Object and (known := _MAKERS.get(value.name)):
                # A tensor is listed under each of its names, so only a count stops a pickle from doubling them.
                self._arrays = limits.within(2 * limits.TENSORS, self._arrays + 1, "arrays in a pickle")
                try:
                    known(self, value, name)
                except Exception as error:
                    self.listing.survive(error, name)
            elif id(value) not in self._seen:
                self._seen[id(value)], start = value, len(self.listing.tensors)
                for inner, path in self._inside(value, name):
                    self.visit(inner, path)
                if len(self.listing.tensors) > start:
                    self._held[id(value)] = name, start, len(self.listing.tensors)
            elif id(value) in self._held:
                self._alias(name, *self._held[id(value)])
        finally:
            self._depth -= 1

    def _alias(self, name: str, first: str, start: int, end: int) -> None:
        """A shared module's tensors go by each of its names, or a filter on one would miss them."""
        self._aliases += end - start
        if first and name != first and self._aliases <= _MOST_ALIASES:
            for tensor in self.listing.tensors[start:end]:
                alias = joined(name, tensor.name[len(first) + 1 :])
                self.listing.add_parts(alias, tensor.dtype, tensor.shape, tensor.parts, tensor.first_of_block)

    def _inside(self, value: Any, name: str) -> Iterator[tuple[Any, str]]:
        limits.within(limits.NAME_LENGTH, len(name), "characters in a name")
        if type(value) is list and value and all(map(_is_named, value)):  # as Python 2 pickles an OrderedDict
            yield from ((item, joined(name, key[:_LONGEST_KEY])) for key, item in value)
        elif type(value) in (list, tuple):
            yield from _numbered(value, name)
        elif (data := bytes_in(value)) is not None:
            self._bytes(data, name)
        elif type(value) is Object:
            for number, (key, item) in enumerate(value.entries()):
                label = key[:_LONGEST_KEY] if type(key) is str else key if type(key) is int else number
                if label == "partition_count":
                    self._note_ranks(item)
                yield item, name if label in _SILENT_KEYS else joined(name, label)
                if type(key) not in _INERT:
                    yield key, joined(name, f"keys.{number}")
            yield from _numbered(value.items or (), name)
            arguments = value.arguments if type(value.arguments) is tuple else (value.arguments,)
            if value.name.startswith("_rebuild") or len(arguments) == 1:
                yield from ((argument, name) for argument in arguments[:_MOST_ARGUMENTS])
            else:
                yield arguments, name
            yield value.state, name
            yield value.maker, name

    def _note_ranks(self, count: Any) -> None:
        """DeepSpeed's ZeRO records among how many ranks it shared the optimizer, or each of its groups."""
        counts = count if type(count) is list else [count]
        self.listing.ranks = max((each for each in counts if type(each) is int and 0 < each < 10**6), default=None)

    def _bytes(self, data: Region, name: str) -> None:
        """Some classes keep their state as a whole file, such as one that torch.save or pickle wrote."""
        if data.size > 64 and _is_file(data):
            with self.listing.reading(name):
                kinds.read(data, self.listing, name)
        elif data.size >= _BYTES_WORTH_A_WARNING:
            self.listing.warn(f"{data.size:,} bytes of no known type were passed over", name)

    def _tensor(
        self, name: str, storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any = None, flags: Any = None
    ) -> None:
        region, format = self._storage_of(storage)
        if dtype is not None:
            format = _format_of(dtype.name)
        shape, strides = as_index(shape), as_index(strides, "strides")
        stored, shape, strides = _layout(format, shape, strides, self._big_endian, _negated(flags))
        if type(offset) is not int:
            raise errors.damaged("a tensor's offset is no number")
        self.listing.add(name, strided(region, stored, shape, strides, offset * max(format.bits, 8)))

    def _storage_of(self, storage: Any) -> tuple[Region, Format]:
        if type(storage) is StorageRef:
            region = self._storage(storage.key)
            if region.size < storage.bytes:
                raise errors.cut_short(storage.bytes - region.size, exact=True)
            return region.after(storage.start * storage.format.bits // 8) if storage.start else region, storage.format
        # Outside torch.save, a storage is pickled as a legacy file of its own.
        if type(storage) is Object and storage.name == "_load_from_bytes" and (data := bytes_in(storage.arguments[0])):
            inner = Listing(self.listing.path)
            inner.depth = self.listing.depth
            kinds.read(data, inner, "")
            ((source, start, stored, _, _, span, _),) = inner.tensors[0].parts  # type: ignore[misc]
            return Region(source, start // 8, span // 8), stored.format
        raise errors.damaged("a tensor has no storage")

    def _plain(self, made: Object, name: str) -> None:
        storage, offset, shape, strides, *rest = made.arguments
        self._tensor(name, storage, offset, shape, strides, None, *rest[2:3])

    def _typed(self, made: Object, name: str) -> None:
        self._tensor(name, *made.arguments[:4], *made.arguments[6:8])

    def _quantized(self, made: Object, name: str) -> None:
        """Only its scales can be NaN."""
        storage, offset, shape, strides, (_, scale, zero_point, *_), *_ = made.arguments
        codes, format = self._storage_of(storage)
        if math.prod(as_index(shape)) * format.bits > 8 * codes.size:  # several codes to a byte
            self._tensor(name, storage, 0, (codes.size,), (1,))
        else:
            self._tensor(name, storage, offset, shape, strides)
        if type(scale) in (float, list):
            scales = scale if type(scale) is list else [scale]
            data = in_memory(struct.pack(f"<{len(scales)}d", *scales))
            self.listing.add(joined(name, "scale"), dense(data, stored_as(formats.get("float64")), (len(scales),)))
        else:
            self.visit(scale, joined(name, "scale"))
        self.visit(zero_point, joined(name, "zero_point"))

    def _sparse(self, made: Object, name: str) -> None:
        tensors = [part for part in made.arguments[1] if type(part) is Object and part.name.startswith("_rebuild")]
        labels = ("indices", "values") if len(tensors) == 2 else ("compressed_indices", "plain_indices", "values")
        for label, tensor in zip(labels, tensors, strict=True):
            self.visit(tensor, joined(name, label))

    def _subclass(self, made: Object, name: str) -> None:
        maker, _, arguments, state = made.arguments
        self.visit(Object(maker, arguments), name)
        self.visit(state, name)

    def _meta(self, _: Object, name: str) -> None:
        self.listing.fail("it was saved from the meta device, and has no values", name)

    def _numpy(self, made: Object, name: str) -> None:
        from tensorsan._files.readers import pickled_arrays

        pickled_arrays.add(self.listing, made, name, self.visit)


_MAKERS: dict[str, Callable[[Walk, Object, str], None]] = {
    "_rebuild_tensor": Walk._plain,
    "_rebuild_tensor_v2": Walk._plain,
    "_rebuild_tensor_v3": Walk._typed,
    "_rebuild_qtensor": Walk._quantized,
    "_rebuild_sparse_tensor": Walk._sparse,
    "_rebuild_from_type_v2": Walk._subclass,
    "_rebuild_from_type": Walk._subclass,
    "_rebuild_meta_tensor_no_storage": Walk._meta,
    **dict.fromkeys(("_reconstruct", "_mareconstruct", "_frombuffer", "_reconstruct_array", "scalar"), Walk._numpy),
}


@lru_cache(1024)
def _layout(
    format: Format, shape: Index, strides: Index, big_endian: bool, negated: tuple[bool, bool]
) -> tuple[Storage, Index, Index]:
    """From PyTorch's strides to those in bits."""
    bits = max(format.bits, 8)
    strides = tuple(stride * bits for stride in strides)
    if format.bits < 8:  # PyTorch's shape counts the bytes of float4_e2m1fn_x2
        side_by_side = strides[-1:] == (bits,)
        shape = (*shape[:-1], 2 * shape[-1]) if side_by_side else (*shape, 2)
        strides = (*strides[: len(shape) - 1], format.bits)
    return stored_as(format, big_endian, negated=negated), shape, strides


def _negated(flags: Any) -> tuple[bool, bool]:
    """Whether the real and the imaginary part are stored with the opposite sign."""
    if type(flags) is not Object:
        return False, False
    negative, conjugate = (bool(flags.fields().get(flag)) for flag in ("neg", "conj"))
    return negative, negative != conjugate


def _format_of(dtype: str) -> Format:
    """PyTorch's narrow integers and raw bits take whole bytes."""
    if re.fullmatch(r"u?int[1-7]|bits\w+", dtype):
        return formats.get("uint16" if dtype == "bits16" else "uint8")
    try:
        return formats.get(dtype, "torch")
    except ValueError:
        raise errors.UnreadableError(f"its type {dtype[:40]} is unknown to tensorsan") from None


def _is_file(data: Region) -> bool:
    if (reader := kinds.reader_of(head := data.head(16))) == "pickled":
        return head.startswith(_LEGACY_START) or data.after(data.size - 1).head(1) == b"."
    return reader in _INNER_FILES


def _is_named(pair: Any) -> bool:
    return type(pair) is list and len(pair) == 2 and type(pair[0]) is str


def _numbered(values: Any, name: str) -> Iterator[tuple[Any, str]]:
    for number, value in enumerate(values):
        if type(value) not in _INERT and not (type(value) is float and math.isfinite(value)):
            yield value, joined(name, number)
