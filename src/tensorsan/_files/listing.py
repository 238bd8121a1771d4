"""What the readers make of one file: its tensors, and whatever they could not read."""

from __future__ import annotations

import math
import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tensorsan._files import errors, limits, roles
from tensorsan._files.checksums import Checksum
from tensorsan._files.extents import Deferred, Extent
from tensorsan._files.regions import File, Source
from tensorsan._report import Note, StoredTensor, Unchecked
from tensorsan._views.piece import Index

_MOST_NOTES = 1000

Parts = Sequence[Extent | Deferred]
IndexMap = Callable[[Index], Index]


class Tensor:
    __slots__ = ("dtype", "file", "first_of_block", "name", "parts", "purpose", "shape")

    def __init__(
        self, file: str, name: str, dtype: str, shape: Index, parts: Parts, first_of_block: IndexMap | None
    ) -> None:
        self.file = file
        self.name = name
        self.dtype = dtype
        self.shape = shape
        self.parts = parts
        self.first_of_block = first_of_block
        """If the parts hold only the scales of blocks: from a scale's index to that of its block's first value."""
        self.purpose: Callable[[StoredTensor], str | None] | None = None
        """If the file says how the tensor is used: tells what its Inf is for, such as "a mask", or None if nothing."""


class Listing:
    def __init__(self, path: str, shown: str | None = None) -> None:
        self.path = path
        self.shown = shown or path
        """The name in the report."""
        self.tensors: list[Tensor] = []
        self.unchecked: list[Unchecked] = []
        self.warnings: list[Note] = []
        self.bad_settings: list[tuple[str, complex]] = []
        self.checksums: list[Checksum] = []
        self.files: dict[str, File] = {}
        """The file itself, and those that hold its data."""
        self.shards: dict[str, list[str]] = {}
        """Files to be read in their own right, each with the tensors that it must hold."""
        self.step: int | None = None
        """The training step, if the file records it."""
        self.ranks: int | None = None
        """How many ranks saved a file like it, if it records that."""
        self.depth = 0
        """How many archives are around what is being read."""
        self._unpacked = 0

    def file(self, path: str) -> File:
        if path not in self.files:
            self.files[path] = File(path)
        return self.files[path]

    def add(self, name: str, extent: Extent) -> None:
        self.add_parts(name, extent.storage.format.name, extent.shape, (extent,))

    def add_parts(
        self, name: str, dtype: str, shape: Index, parts: Parts, first_of_block: IndexMap | None = None
    ) -> None:
        if len(self.tensors) >= limits.TENSORS or len(name) > limits.NAME_LENGTH:
            self.expect(len(self.tensors) + 1)
            limits.within(limits.NAME_LENGTH, len(name), "characters in a name")
        name = name or os.path.splitext(os.path.basename(self.path))[0]
        self.tensors.append(Tensor(self.shown, name, dtype, shape, parts, first_of_block))

    def expect(self, tensors: int) -> None:
        """Refuse a file that announces too many, before any is listed."""
        limits.within(limits.TENSORS, tensors, "tensors in a file")

    def add_number(self, name: str, number: complex) -> None:
        """A number that is no tensor, such as a setting or a best score so far."""
        if math.isfinite(number.real) and math.isfinite(number.imag):
            return
        if not roles.is_bad_setting(name, number):
            self.warn(f"a number outside the tensors is {number}", name)
        elif len(self.bad_settings) < _MOST_NOTES:
            self.bad_settings.append((name, number))

    def warn(self, what: str, name: str | None = None) -> None:
        if len(self.warnings) < _MOST_NOTES:
            self.warnings.append(Note(what, self.shown, tensor=name))

    def fail(self, why: str, name: str | None = None) -> None:
        self.unchecked.append(Unchecked(f"{self.shown}, {name}" if name else self.shown, why))

    @contextmanager
    def reading(self, name: str | None = None) -> Iterator[None]:
        """Note an error as unchecked, so that what lies beside the fault is still read."""
        try:
            yield
        except Exception as error:
            self.survive(error, name)

    def survive(self, error: Exception, name: str | None) -> None:
        """Note the error of one part, unless the file has so many that it is better given up."""
        if name is not None and (len(self.unchecked) >= _MOST_NOTES or len(self.tensors) >= limits.TENSORS):
            raise error
        self.fail(errors.cause_of(error), name)

    def unpacks(self, size: int, stored: int | None = None) -> None:
        """Account for bytes that a decoder will make, before it makes any."""
        self._unpacked += size
        limits.unpacked(self._unpacked, stored or sum(file.size for file in self.files.values()))


class Places:
    """Finds the tensors that lie in a member of an archive."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._starts: dict[Source, list[tuple[int, str]]] = {}
        for tensor in tensors:
            for part in (part for part in tensor.parts if isinstance(part, Extent)):
                self._starts.setdefault(part.source, []).append((part.start // 8, tensor.name))
        for starts in self._starts.values():
            starts.sort()

    def first_in(self, checksum: Checksum) -> str | None:
        source, start, size = checksum.region
        starts = self._starts.get(source, [])
        # A compressed member is a source of its own.
        at = 0 if checksum.crc is None else bisect_left(starts, (start,))
        return starts[at][1] if at < len(starts) and starts[at][0] < start + size else None


def joined(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix and name != "" else f"{prefix}{name}"
