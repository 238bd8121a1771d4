"""The memory that CUDA graphs share with other code: what a replay finds there, and what it leaves.

A replay is judged some time after it was launched. What it leaves is therefore recorded as a stand-in: a value that is
never counted, and whose `source` is what the last replay on the tape left there. `Pending` emits that in its place.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorsan._census import Counts
from tensorsan._frontends.torch.buffers import Buffer, uncounted_writer
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.private import unobserved
from tensorsan._frontends.torch.storages import DATA_SET, Storages
from tensorsan._frontends.torch.tensor_values import TensorValue, Writer
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.values import DATA, UNCOUNTED

At = tuple[Place, When]
_Extent = tuple[int, int]


def like(value: TensorValue, owner: object) -> TensorValue:
    """A value of the same kind that has no counts yet."""
    return TensorValue(owner, value.format, value.shape, value.size, value.basis, value.dtype, value.place)


class Output:
    """A storage that a graph writes, and that outlives its capture."""

    def __init__(self, storage: Any, record: TensorValue | Buffer, owner: object) -> None:
        self.storage, self.extent = weakref.ref(storage), _extent(storage)
        marks = record.marks if isinstance(record, Buffer) else [(None, record)]
        self.marks = [(region, value, like(value, owner)) for region, value in marks]
        """Each write, oldest first, with its value in the capture and its stand-in."""
        self.stand_ins = [stand_in for _, _, stand_in in self.marks]
        writer = uncounted_writer(record)
        self.unwritten = writer if writer and writer.cause == "unwritten_memory" else None
        """For memory that the graph allocated, and that no op wrote whole."""
        self.counts_of: Callable[[TensorValue], Counts] = lambda value: UNCOUNTED
        """Gives the counts in the last replay."""
        self.state: object = ()
        self.record: object = None
        for stand_in in self.stand_ins:
            leave(stand_in, None)

    def install(self, storage: Any, storages: Storages, at: At) -> None:
        """Floats are also counted again when they are read, which finds what a kernel that is no op wrote."""
        if self.stand_ins and self.stand_ins[-1].format is None:
            storages.records.set(storage, self.stand_ins[-1])
        else:
            writer: Writer = self.unwritten or ExternalWrite("CUDA graph", *at, "unseen_kernel")
            buffer = storages.expose_storage(storage, writer)
            buffer.marks = []
            for region, _, stand_in in self.marks:
                buffer.write(region, stand_in)
        self.record = storages.records.get(storage)
        self.state = _state(self.record)

    def values(self) -> list[TensorValue]:
        """What the last replay on the tape left, newest first."""
        return [
            stand_in.source
            if stand_in.source and stand_in.source.suspect
            else like(value, stand_in.owner).settle(self.counts_of(value))
            for _, value, stand_in in reversed(self.marks)
        ]


def leave(stand_in: TensorValue, value: TensorValue | None) -> None:
    """None stands for a finite value."""
    stand_in.source = value or like(stand_in, stand_in.owner).settle(UNCOUNTED)
    # `Leftovers` reads these counts to find a NaN that no op has used.
    stand_in.counts = stand_in.source.counts


Source = Output | Sequence[TensorValue]
"""What an input held when a replay was launched."""


class Input:
    """A storage that a graph reads, or writes a part of. One value stands for all of it in the capture."""

    def __init__(self, tensor: Tensor, owner: object) -> None:
        storage = tensor.untyped_storage()
        self.storage, self.extent, self.dtype = weakref.ref(storage), _extent(storage), tensor.dtype
        whole = tensor.nbytes == storage.nbytes() and not tensor.storage_offset() and 0 not in tensor.stride()
        shape = tensor.shape if whole else torch.Size([storage.nbytes() // tensor.itemsize])
        self.strides = tensor.stride() if whole else (1,)
        dtype = None if tensor.is_complex() else tensor.dtype
        self.value = TensorValue(owner, FORMATS[tensor.dtype], shape, shape.numel(), DATA, dtype)
        self.is_written = False
        self.state: object = ()
        self.source: Source = ()

    def view_of(self, storage: Any) -> Tensor:
        return view_of(storage, self.dtype, self.value.shape, self.strides)


class Graphs:
    """All the graphs of a trace."""

    def __init__(self, storages: Storages) -> None:
        self.captured: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        self._storages = storages
        self._written: weakref.WeakValueDictionary[_Extent, Output] = weakref.WeakValueDictionary()
        """The last graph's write to each piece of memory."""
        self._adopted: weakref.WeakValueDictionary[_Extent, Any] = weakref.WeakValueDictionary()
        self._last: tuple[weakref.ref[Any], At] | None = None

    def find(self, inputs: Iterable[Input], at: At) -> list[Source]:
        """What the inputs hold now. One whose record has not changed since the last replay is not looked at again."""
        get, found = self._storages.records.get, []
        for each in inputs:
            storage = each.storage()
            if storage is None:
                storage = self._adopted.get(each.extent)
            if storage is None:
                each.source, each.state = self._written.get(each.extent, ()), ()
            elif (record := get(storage)) is not each.state and _state(record) != each.state:
                each.source = self._source(each, storage, at)
                record = get(storage)
                # Code outside PyTorch may write shared memory at any time.
                each.state = () if record is None or getattr(record, "shared", False) else _state(record)
            found.append(each.source)
        return found

    def wrote(self, graph: Any, outputs: Sequence[Output], at: At) -> None:
        storages = self._storages
        if self._last is None or self._last[0]() is not graph:
            self._written.update({each.extent: each for each in outputs})
        self._last = weakref.ref(graph), at
        for each in outputs:
            if (storage := each.storage()) is not None and _state(storages.records.get(storage)) != each.state:
                each.install(storage, storages, at)

    def adopt_inputs(self, tensors: Iterable[object]) -> None:
        """Inductor's cudagraph trees make new storages over the memory that a graph was captured with."""
        self._adopted.update({_extent(storage): storage for storage in self._storages_of(tensors)})

    def adopt_outputs(self, tensors: Iterable[object]) -> None:
        for storage in self._storages_of(tensors):
            if self._last and (output := self._written.get(_extent(storage))):
                output.install(storage, self._storages, self._last[1])

    def _storages_of(self, items: Iterable[object]) -> list[Any]:
        tensors = (item for item in items if isinstance(item, Tensor))
        return [part.untyped_storage() for tensor in tensors for part in self._storages.parts(tensor)]

    def _source(self, input: Input, storage: Any, at: At) -> Source:
        storages = self._storages
        if _extent(storage) != input.extent:
            return ()
        output, record = self._written.get(input.extent), storages.records.get(storage)
        if output and not output.unwritten:
            if not storages.knows(storage) or _state(record) == output.state:
                return output
            # A cache that other code has added to is too large to count at each turn.
            if record is output.record and input.value.size > DATA_SET:
                return storages.values_in(storage)
        return [storages.read(input.view_of(storage), at)]


def view_of(storage: Any, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    with unobserved():
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, shape, strides)


def _extent(storage: Any) -> _Extent:
    return storage.data_ptr(), storage.nbytes()


def _state(record: object) -> object:
    """Changes with each write that the tape sees."""
    return (record, record.latest, record.writer) if isinstance(record, Buffer) else record
