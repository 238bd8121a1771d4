"""Which value each tensor holds. The record hangs on the storage: views share it, and it goes when the memory does."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from tensorsan._frontends.numpy.frontend import source_of
from tensorsan._frontends.torch.buffers import Buffer, Region, uncounted_writer
from tensorsan._frontends.torch.counter import EMPTY
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.inspector import RecountInspector, values_in_numpy
from tensorsan._frontends.torch.pending import Pending
from tensorsan._frontends.torch.private import dense_parts, no_dispatch, to_numpy, unobserved, view_base
from tensorsan._frontends.torch.storage_records import Records
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue, Writer
from tensorsan._trace.inspector import Layout
from tensorsan._trace.ops import RECOUNT
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.values import DATA, MASKS, NUMBERS, UNCOUNTED, finite_up_to

DATA_SET = 1 << 24
"""Elements from which a tensor is too large to count for the sake of a few rows."""

_NUMPYS = torch.float16, torch.float32, torch.float64

FIRST_USE = "first use"
_MADE_OUTSIDE = "it was made out of the tracer's sight; this is where it was first used"


def _stand_in(basis: int, max_abs: float) -> TensorValue:
    return TensorValue(None, None, (), 1, basis).settle(finite_up_to(max_abs))


INTEGERS, BOOLEANS = _stand_in(NUMBERS, 2.0**31), _stand_in(MASKS, 1.0)
NO_DATA = _stand_in(DATA, 0.0)


class Storages:
    def __init__(self, pending: Pending) -> None:
        self.records = Records()
        self.owner = object()
        """Marks this trace's records: a storage outlives a trace, and what it holds then is not known."""
        self.saw_kernels = False
        """Whether a kernel that is no op has been given a tensor."""
        self._pending = pending
        self._copies: Any = WeakIdKeyDictionary()
        self._copied: weakref.WeakSet[Any] = weakref.WeakSet()
        """The dense copy of each MKL-DNN tensor, and the storages of those copies."""

    def read(self, tensor: Tensor, at: tuple[Place, When], picks: bool = False) -> TensorValue:
        """The value of an operand: from the record if that is exact or finite, else from a census.

        An op that only `picks` values produces no non-finite one, so it may get the value of more than it reads. It
        may also take a few rows of a whole data set, which is then not counted unless they are bad.
        """
        format = FORMATS.get(tensor.dtype)
        try:
            record = self.records.get(tensor.untyped_storage())
        except RuntimeError:  # a sparse tensor has no storage to ask
            record = None
        if type(record) is TensorValue and record.format is format and record.owner is self.owner:
            if format is None or record.size == tensor.numel() == 0:
                return record
            if tensor.numel() and (record.finite or (picks and not record.bad)):
                return record
            if tensor.numel() and not tensor.is_nested and _distinct(tensor) == record.size:
                return record
        if format is None:
            return BOOLEANS if tensor.dtype is torch.bool else INTEGERS
        if not tensor.numel():
            return TensorValue(self.owner, format, (0,), 0, DATA, None).settle(EMPTY)
        parts = self.parts(tensor)
        return self._read_part(parts[0], at, picks) if parts else NO_DATA

    def parts(self, tensor: Tensor) -> list[Tensor]:
        """The plain tensors inside any tensor."""
        parts = [] if is_lazy(tensor) else dense_parts(tensor)
        if parts is None and tensor.dtype in FORMATS:
            kind = type(tensor).__name__
            self._pending.session.leave_unchecked(f"tensors of type {kind}", "they do not expose their data")
        return [self._dense_copy(tensor, parts[0])] if parts and tensor.is_mkldnn else parts or []

    def _dense_copy(self, tensor: Tensor, values: Tensor) -> Tensor:
        """An MKL-DNN tensor has no storage to keep a record by, so one copy stands for it as long as it lives."""
        copy: Tensor = self._copies.setdefault(tensor, values)
        if copy.shape != values.shape:
            copy = self._copies[tensor] = values
        with no_dispatch(), torch.inference_mode():
            copy.copy_(values)
        self._copied.add(copy.untyped_storage())
        return copy

    def _unrecorded(self, tensor: Tensor, at: tuple[Place, When]) -> Writer:
        if tensor.untyped_storage() in self._copied:
            return ExternalWrite("an MKL-DNN kernel", *at, "unseen_kernel", (), _MADE_OUTSIDE)
        return first_use(at)

    def record_of(self, tensor: Tensor) -> TensorValue | Buffer | None:
        record = self.records.get(tensor.untyped_storage())
        if record is None or record.owner is not self.owner:
            return None
        # A file is read as bytes, which say nothing of the floats that they turn out to be.
        return None if type(record) is TensorValue and record.format is None and tensor.dtype in FORMATS else record

    def knows(self, storage: Any) -> bool:
        return getattr(self.records.get(storage), "owner", None) is self.owner

    def keep(self, tensor: Tensor, record: TensorValue | Buffer) -> None:
        self.records.set(tensor.untyped_storage(), record)

    def values_in(self, storage: Any) -> list[TensorValue]:
        record = self.records.get(storage)
        return record.under(None) if isinstance(record, Buffer) else [record] if record else []

    def never_written(self, tensor: Tensor) -> bool:
        record = self.record_of(tensor)
        return isinstance(record, Buffer) and record.never_written

    def given_to_kernel(self, tensor: Tensor) -> bool:
        """Whether a kernel that is no op may have written a plain tensor since it was last counted."""
        writer = uncounted_writer(self.record_of(tensor))
        return writer is not None and writer.cause == "unseen_kernel"

    def recorded(self, tensor: Tensor) -> list[TensorValue]:
        """What the tape has seen written to a plain tensor, newest first."""
        record = self.record_of(tensor)
        return record.under(_region(tensor)) if isinstance(record, Buffer) else [record] if record else []

    def recount(self, tensor: Tensor, at: tuple[Place, When], made_at: Place | None = None) -> TensorValue:
        """Count a plain tensor now, and emit that together with what the tape last saw written there."""
        tensor = _unexpanded(tensor)
        record = self.record_of(tensor)
        if record is None:
            record = self.expose(tensor, self._unrecorded(tensor, at))
        pending, values = self._pending, self.recorded(tensor)
        if isinstance(record, Buffer) and len(replaced := [each for each in values if each in record.replaced]) > 1:
            values = [*(each for each in values if each not in record.replaced), self._merged(replaced)]
        value = self.count(tensor, record.basis, made_at or at[0])
        if type(record) is TensorValue and _is_the_same(record, value) and not pending.session.inspects_every_op:
            return record
        op = PendingOp("", RECOUNT, *at, values, [value])
        op.writer = _unseen_writer(record, at)
        if op.writer and value.counted and value.bad > sum(each.bad for each in values if each.counted):
            op.writer = _with_source(op.writer, tensor, shared=isinstance(record, Buffer) and record.shared)
        if _is_whole(tensor):
            self.write(tensor, value)
            if isinstance(record, Buffer) and all(each.finite or each is record.from_outside for each in values):
                record.from_outside = value
        if pending.idle and (not value.finite or pending.session.inspects_every_op or any_followed(values)):
            op.inspector = RecountInspector(tensor, _layouts(record, values, tensor.itemsize))
        pending.submit(op)
        return value

    def count(self, tensor: Tensor, basis: int, place: Place) -> TensorValue:
        dtype = None if tensor.is_complex() else tensor.dtype
        value = TensorValue(self.owner, FORMATS[tensor.dtype], tensor.shape, tensor.numel(), basis, dtype, place)
        self._pending.counter.count(value, tensor)
        self._pending.settle_if_sync()
        return value

    def counts_at_once(self, tensor: Tensor) -> bool:
        """Whether the census of such a tensor is there as soon as it is asked for."""
        return self._pending.sync or not self._pending.counter.is_late(tensor)

    def count_if_stale(self, tensor: Tensor, at: tuple[Place, When]) -> None:
        """Count a plain tensor if that makes its record good from now on."""
        record = self.record_of(tensor)
        stale = record is None or (isinstance(record, Buffer) and record.stale and not record.shared)
        if stale and _is_whole(tensor):
            self.recount(tensor, at)

    def is_current(self, tensor: Tensor) -> bool:
        return _is_current(self.record_of(tensor))

    def is_finite(self, tensor: Tensor) -> bool:
        """Whether the record shows that a plain tensor is finite."""
        return self.is_current(tensor) and all(value.finite for value in self.recorded(tensor))

    def finite_part(self, tensor: Tensor) -> TensorValue:
        """A value for those elements of a plain tensor that are known to be finite."""
        record = self.record_of(tensor)
        largest = max((value.max_abs for value in self.recorded(tensor) if value.counted), default=0.0)
        if isinstance(record, Buffer):
            largest = max(largest, record.max_abs)
        basis = record.basis if record else DATA
        value = TensorValue(self.owner, FORMATS[tensor.dtype], tensor.shape, tensor.numel(), basis)
        return value.settle(finite_up_to(largest))

    def at_most(self, tensor: Tensor) -> TensorValue:
        """A value with all that the tape has seen written to a plain tensor. Some of it may be gone."""
        suspects = [value for value in self.recorded(tensor) if not value.finite]
        if len(suspects) == 1 and suspects[0].counted:
            return suspects[0]
        return self._merged([*suspects, self.finite_part(tensor)]) if suspects else self.finite_part(tensor)

    def read_some(
        self, tensor: Tensor, result: Tensor, at: tuple[Place, When], *, as_they_are: bool
    ) -> TensorValue | None:
        """The value of a large operand of which an op has taken a few elements. None if it must be read whole.

        The op has run. Its result may hold those elements `as_they_are`, or something computed from them.
        """
        self.count_if_stale(tensor, at)
        record = self.record_of(tensor)
        if self.is_finite(tensor):
            return self.finite_part(tensor)
        if self.counts_at_once(result):
            taken = self.count(result, DATA, at[0])
            suspects = [value for value in self.recorded(tensor) if not value.finite]
            if taken.finite:
                return self.at_most(tensor) if suspects else taken
            if as_they_are and len(suspects) == 1 and suspects[0].size >= tensor.numel():
                (only,) = suspects
                explains = _is_current(record) or (isinstance(record, Buffer) and only is record.from_outside)
                if explains and not taken.kinds & ~only.kinds:
                    return only
            return self.recount(tensor, at)
        if _is_current(record):
            return self.at_most(tensor)
        return self.recount_some(tensor, result, at) if as_they_are else None

    def recount_some(self, tensor: Tensor, picked: Tensor, at: tuple[Place, When]) -> TensorValue | None:
        """Count a copy of some of a plain tensor's elements. None if it takes all of them to tell whose they are."""
        record = self.record_of(tensor) or self.expose(tensor, first_use(at))
        value = self.count(picked, record.basis, at[0])
        if value.finite:
            return value
        writer = _unseen_writer(record, at)
        if value.counted or (writer and any(each.bad for each in self.recorded(tensor))):
            return None
        op = PendingOp("", RECOUNT, *at, [self.at_most(tensor)], [value])
        op.writer = writer
        self._pending.submit(op)
        return value

    def scatter(self, tensor: Tensor, value: TensorValue, *, repeats: bool) -> None:
        """Note that some elements of a plain tensor now hold the value, which with `repeats` counts some twice."""
        buffer = self._buffer_of(tensor, self.record_of(tensor))
        self._mark(buffer, _region(tensor)._replace(scattered=True), value)
        if repeats and not value.finite:
            buffer.replaced.add(value)

    def write(self, tensor: Tensor, value: TensorValue, *, fresh: bool = False) -> None:
        """Note that a plain tensor now holds the value. A `fresh` one is all that its storage was allocated for."""
        record = self.record_of(tensor)
        whole = (fresh and record is None) or _is_whole(tensor)
        if whole and not (isinstance(record, Buffer) and record.shared):
            self.keep(tensor, value)
            return
        self._mark(self._buffer_of(tensor, record), None if whole else _region(tensor), value)

    def _mark(self, buffer: Buffer, region: Region | None, value: TensorValue) -> None:
        buffer.write(region, value)
        if region is None:
            buffer.stale = False
        elif oldest := buffer.take_oldest():
            buffer.marks.insert(0, (None, self._merged(oldest)))

    def expose(self, tensor: Tensor, writer: Writer, basis: int = DATA) -> Buffer:
        """Note that the writer may have written anywhere in a plain tensor's storage."""
        return self.expose_storage(tensor.untyped_storage(), writer, basis)

    def allocated(self, writer: Writer) -> Buffer:
        """The record of what `empty` or `zeros` has made."""
        buffer, is_zeros = Buffer(self.owner), writer.cause != "unwritten_memory"
        buffer.writer, buffer.stale, buffer.written, buffer.basis = writer, True, is_zeros, MASKS if is_zeros else DATA
        return buffer

    def expose_storage(self, storage: Any, writer: Writer, basis: int = DATA) -> Buffer:
        buffer = self.as_buffer(self.records.get(storage) if self.knows(storage) else None)
        self.records.set(storage, buffer)
        self.saw_kernels |= writer.cause == "unseen_kernel" and writer.uncertain is None
        buffer.writer, buffer.stale, buffer.basis = writer, True, basis
        return buffer

    def _merged(self, values: list[TensorValue]) -> TensorValue:
        """One value for many non-finite writes, so that a buffer's record stays small."""
        place, size = values[0].place or Place(), sum(value.size for value in values)
        merged = TensorValue(self.owner, values[0].format, (size,), size, DATA, None, place)
        self._pending.submit(PendingOp("", RECOUNT, place, When("forward", 0), values, [merged]))
        return merged

    def _buffer_of(self, tensor: Tensor, record: TensorValue | Buffer | None) -> Buffer:
        buffer = self.as_buffer(record)
        self.keep(tensor, buffer)
        if record is None:
            buffer.stale, buffer.basis = True, DATA
        return buffer

    def as_buffer(self, record: TensorValue | Buffer | None) -> Buffer:
        if isinstance(record, Buffer):
            return record
        buffer = Buffer(self.owner)
        if record is not None:
            buffer.write(None, record)
        return buffer

    def _read_part(self, tensor: Tensor, at: tuple[Place, When], picks: bool) -> TensorValue:
        record = self.record_of(tensor)
        if record is None:
            return self.recount(tensor, at)
        if isinstance(record, Buffer) and not _is_current(record):
            if not (picks and record.shared and tensor.is_cpu and tensor.numel() > DATA_SET):
                return self.recount(tensor, at)
            if record.stale:
                return TensorValue(self.owner, FORMATS[tensor.dtype], tensor.shape, tensor.numel(), DATA).settle(
                    UNCOUNTED
                )
        format, values = FORMATS[tensor.dtype], self.recorded(tensor)
        if any(value.format is not format for value in values):
            return self.recount(tensor, at)
        everything = isinstance(record, TensorValue) or record.whole
        if everything and values[0].size == _distinct(tensor):
            return values[0]
        plain = all(value.finite for value in values) and not any_followed(values)
        return self.finite_part(tensor) if plain else self.recount(tensor, at)


def any_followed(values: Sequence[TensorValue]) -> bool:
    return any(value.followed for value in values)


def first_use(at: tuple[Place, When]) -> Writer:
    return ExternalWrite(FIRST_USE, at[0], When("input", at[1].step), "bad_input", (), _MADE_OUTSIDE)


def _layouts(record: TensorValue | Buffer, values: Sequence[TensorValue], itemsize: int) -> list[Layout | None]:
    """Where each value was written, if that may have been over a followed one."""
    if not (isinstance(record, Buffer) and any_followed(values)):
        return []
    layouts = {value: region.layout(itemsize) for region, value in record.marks if region}
    return [layouts.get(value) for value in values]


def _is_current(record: TensorValue | Buffer | None) -> bool:
    """Whether the tape has seen every write."""
    return record is not None and not (isinstance(record, Buffer) and (record.stale or record.shared))


def _unseen_writer(record: TensorValue | Buffer, at: tuple[Place, When]) -> Writer | None:
    return (record.writer or first_use(at)) if isinstance(record, Buffer) and not _is_current(record) else None


def _with_source(writer: Writer, tensor: Tensor, *, shared: bool) -> Writer:
    """Ask NumPy's frontend where the new bad values of an input, or of shared memory, came from."""
    entering = writer.of_nan or writer
    from_outside = entering.cause == "bad_input" or (shared and tensor.is_cpu)
    if not from_outside or entering.remote or entering.inputs or tensor.numel() > 4 * DATA_SET:
        return writer
    # A layer may first read it with its leading axes flattened.
    if (base := view_base(tensor)) is not None and (base.numel(), base.dtype) == (tensor.numel(), tensor.dtype):
        tensor = base
    if shared and tensor.is_cpu and tensor.dtype in _NUMPYS and not tensor.untyped_storage().resizable():
        with unobserved():
            array = to_numpy(tensor)
    else:
        # A view for NumPy would keep the storage from ever being resized.
        array = values_in_numpy(tensor)
    entering = entering._replace(source=None if array is None else source_of(array, entering.place))
    return writer._replace(of_nan=entering) if writer.of_nan else entering


def _is_the_same(old: TensorValue, new: TensorValue) -> bool:
    return old.finite and new.finite and (old.counts, old.shape, old.format) == (new.counts, new.shape, new.format)


def _is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _region(tensor: Tensor) -> Region:
    return Region.of(int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.element_size())


def _distinct(tensor: Tensor) -> int:
    return math.prod([length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride])


def _unexpanded(tensor: Tensor) -> Tensor:
    """Each value once: a scalar broadcast over a batch is one value to count."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    shape = [length if stride else min(length, 1) for length, stride in zip(tensor.shape, strides, strict=True)]
    if math.prod(shape) == tensor.numel():
        return tensor
    with no_dispatch(), torch.no_grad():
        return tensor.as_strided(shape, strides)
