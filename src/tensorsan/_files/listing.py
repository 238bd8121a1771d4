"""What the readers make of one file: its tensors, and whatever they could not read."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tensorsan._files import errors, limits
from tensorsan._files.extents import Deferred, Extent
from tensorsan._files.regions import File
from tensorsan._report import Note, Unchecked
from tensorsan._views.piece import Index

_MOST_NOTES = 1000

Parts = Sequence[Extent | Deferred]
IndexMap = Callable[[Index], Index]


class Tensor:
    __slots__ = ("dtype", "file", "first_of_block", "name", "parts", "shape")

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


class Listing:
    def __init__(self, path: str, shown: str | None = None) -> None:
        self.path = path
        self.shown = shown or path
        """The name in the report."""
        self.tensors: list[Tensor] = []
        self.unchecked: list[Unchecked] = []
        self.warnings: list[Note] = []
        self.files: dict[str, File] = {}
        """The file itself, and those that hold its data."""
        self.shards: dict[str, list[str]] = {}
        """Files to be read in their own right, each with the tensors that it must hold."""
        self.step: int | None = None
        """The training step, if the file records it."""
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
        if not (math.isfinite(number.real) and math.isfinite(number.imag)):
            self.warn(f"a number outside the tensors is {number}", name)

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


def joined(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix and name != "" else f"{prefix}{name}"
