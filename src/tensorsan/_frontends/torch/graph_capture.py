"""Records the ops of a CUDA graph while it is captured, in the ways of eager ops, but as a script for its replays."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tensorsan._census import cuda
from tensorsan._frontends.torch import private, ways
from tensorsan._frontends.torch.buffers import uncounted_writer
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.graph_counter import SMALL, GraphCounter
from tensorsan._frontends.torch.graph_memory import Input, Output, like, view_of
from tensorsan._frontends.torch.graph_replays import Event, Replay, Script
from tensorsan._frontends.torch.graph_training import CapturedTraining
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.pending import Pending
from tensorsan._frontends.torch.plans import Plan, Way, values_of
from tensorsan._frontends.torch.recorder import AroundOp, Recorder
from tensorsan._frontends.torch.special_ops import SpecialOps
from tensorsan._frontends.torch.storage_records import SeparateRecords
from tensorsan._frontends.torch.storages import Storages
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._trace.inspector import Inspector
from tensorsan._trace.ops import Role, Rule
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import UseKind
from tensorsan._views.pytrees import flatten

# A kernel that is given this many times more of a tensor than of all else only adds a little to it, as to a cache.
_OUT_OF_PROPORTION = 8


class _Entries(Pending):
    """Keeps what would be emitted, and waits for nothing."""

    def __init__(self, outer: Recorder, counter: GraphCounter) -> None:
        super().__init__(outer.session, counter, sync=False)
        self.sync = False
        self.entries: list[PendingOp | Event] = []
        self.training = CapturedTraining(self.entries)

    @property
    def idle(self) -> bool:
        return False

    def submit(self, op: PendingOp) -> None:
        op.when = self.training.now(op.when)
        if op.writer:
            op.writer = op.writer._replace(when=self.training.now(op.writer.when))
        self.entries.append(op)

    def use(
        self,
        kind: UseKind,
        values: Sequence[TensorValue],
        how: str,
        at: tuple[Place, When],
        symptom: str = "read",
        answer: bool | None = None,
        inspector: Inspector | None = None,
    ) -> None:
        when = self.training.now(at[1])

        def used(replay: Replay) -> None:
            replay.pending.use(kind, list(map(replay.value, values)), how, replay.at(at[0], when), symptom)

        self.entries.append(used)

    def settle(self, *, wait: bool = True) -> None:
        pass


class _Recorder(Recorder):
    counter: GraphCounter
    pending: _Entries

    def __init__(self, outer: Recorder, counter: GraphCounter, records: SeparateRecords) -> None:
        super().__init__(outer.session, outer.options, counter)
        self.op_context, self.pending = outer.op_context, _Entries(outer, counter)
        self.storages = Storages(self.pending)
        self.storages.records, self.owner = records, self.storages.owner
        self.special_ops = SpecialOps(self.storages, self.pending, poison=outer.options.poison)
        self.writing: set[int] = set()
        """The ids of the storages that the next kernel writes."""

    def begin(self, *args: Any, **kwargs: Any) -> PendingOp:
        op = super().begin(*args, **kwargs)
        self.counter.launch_before_writing(self.writing)
        return op

    def finish(self, plan: Plan, op: PendingOp, operands: Any, fresh: Any, written: Any, *args: Any) -> None:
        # A copy to the host cannot be waited for here. It is counted when it is read.
        if plan.copies and (fresh or written)[0].get_device() != self.counter.index:
            plan = dataclasses.replace(plan, copies=False)
        super().finish(plan, op, operands, fresh, written, *args)


class Capture:
    def __init__(self, outer: Recorder, counter: GraphCounter) -> None:
        self._outer, self._counter, self._records = outer, counter, SeparateRecords()
        self._recorder = _Recorder(outer, counter, self._records)
        self._training = self._recorder.pending.training
        self._inputs: list[Input] = []
        self._dtypes: weakref.WeakKeyDictionary[Any, torch.dtype] = weakref.WeakKeyDictionary()

    def record(self, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
        given = flatten((args, kwargs))
        if not self._is_captured(given):
            yield from ways.way_of(plan, args)(self._outer, plan, args, kwargs, frame)
            return
        # The schemas of collectives do not say what they write.
        written = given if plan.way is Way.COLLECTIVE else values_of(plan.writes, args, kwargs)
        operands = given if plan.way is Way.HIGHER_ORDER else values_of(plan.operands, args, kwargs)
        recorder = self.before(plan, operands, written)
        way = _copy_by_index if _copies_by_index(plan, args, kwargs) else ways.way_of(plan, args)
        yield from way(recorder, plan, args, kwargs, frame)

    def before(self, plan: Plan, operands: Sequence[Any], written: Sequence[Any]) -> Recorder:
        """Call it before a kernel is launched. The recorder that it returns is the one to give that kernel to."""
        counter = self._counter
        with self._outer.lock:
            reads, writes = self._parts(operands), self._parts(written)
            for part in (*reads, *(part for part in writes if part.nbytes < part.untyped_storage().nbytes())):
                self._meet(part)
            targets = self._recorder.writing = {id(part.untyped_storage()) for part in writes}
            storages = [(part.untyped_storage(), part) for part in reads]
            others = sum(p.nbytes for s, p in storages if id(s) not in targets or s not in counter.outside)
            may_add_little = plan.rule.role in (Role.MOVE, Role.OPAQUE) or plan.way is Way.INDEXED
            may_add_little &= plan.way is not Way.COLLECTIVE
            may_add_little &= all(math.isfinite(each) for each in operands if isinstance(each, float))
            for part in writes:
                self._dtypes[part.untyped_storage()] = part.dtype
                if part.nbytes > SMALL and not (may_add_little and part.nbytes > _OUT_OF_PROPORTION * others):
                    counter.spared.discard(part.untyped_storage())
            for part in _decisive(plan.rule, reads):
                counter.spared.discard(part.untyped_storage())
            counter.launch_before_writing(targets)
        return self._recorder

    def backward(self, roots: Sequence[Tensor], at: At, *, scaled: bool) -> None:
        parts = self._parts(roots)
        for part in parts:
            self._meet(part)
        self._training.backward([self._recorder.storages.recount(part, at) for part in parts], at, scaled=scaled)

    def stepped(self, optimizer: object, weights: Sequence[Tensor], at: tuple[Place, When]) -> None:
        models = self._outer.op_context.places.modules()
        self._training.stepped(optimizer, weights, models, lambda tensor: self._written_values(tensor, at), at)

    def scaler_stepped(self, optimizer: object, at: At) -> None:
        self._training.scaler_stepped(optimizer, at)

    def end(self, at: At) -> Script:
        """Launches the last censuses, and lets go of all memory."""
        counter, records = self._counter, self._records.all
        try:
            self._count_what_kernels_left(at)
        finally:
            counter.close()
        untouched = {each.value for each in self._inputs}
        outputs = [
            Output(storage, record, self._outer.owner) for storage, record in records.items() if record not in untouched
        ]
        written = {each.extent for each in outputs}
        for each in self._inputs:
            each.is_written = each.extent in written
        inputs = sorted(self._inputs, key=lambda each: not each.is_written)
        training, entries = self._training, self._recorder.pending.entries
        return Script(
            counter.index,
            counter.obstacle,
            entries,
            training.events,
            counter.pages,
            counter.rows,
            inputs,
            outputs,
            training.steps,
            training.passes,
        )

    def _is_captured(self, given: Sequence[Any]) -> bool:
        """An op on the CPU, or on another thread's stream, runs now and only once."""
        index = self._counter.index
        if self._counter.works and not cuda.device(index).gpu.is_capturing(private.raw_stream(index)):
            return False
        devices = (each.device if isinstance(each, Tensor) else each for each in given)
        return any(isinstance(each, torch.device) and is_gpu(each) for each in devices)

    def _parts(self, items: Sequence[Any]) -> list[Tensor]:
        tensors = (each for each in items if isinstance(each, Tensor) and each.dtype in FORMATS)
        return [part for each in tensors for part in self._recorder.storages.parts(each) if part.dtype in FORMATS]

    def _meet(self, part: Tensor) -> None:
        storage = part.untyped_storage()
        if storage not in self._records.all and part.numel():
            self._inputs.append(Input(part, self._recorder.owner))
            self._records.set(storage, self._inputs[-1].value)
            self._counter.outside.add(storage)
            if self._outer.storages.knows(storage):
                self._counter.spared.add(storage)

    def _written_values(self, tensor: Tensor, at: tuple[Place, When]) -> list[TensorValue]:
        storages = self._recorder.storages
        return [storages.read(part, at) for part in self._parts([tensor]) if storages.record_of(part)]

    def _count_what_kernels_left(self, at: At) -> None:
        """What a Triton kernel or a collective wrote last has not been read, and so not counted."""
        for storage, record in list(self._records.all.items()):
            writer = uncounted_writer(record)
            if writer and writer.cause != "unwritten_memory" and (dtype := self._dtypes.get(storage)):
                whole = view_of(storage, dtype, (storage.nbytes() // dtype.itemsize,), (1,))
                self._recorder.storages.recount(whole, at)


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _decisive(rule: Rule, operands: list[Tensor]) -> list[Tensor]:
    """The operands in which a NaN is a symptom. One elsewhere in their storage must not be taken for theirs."""
    if rule.drops_nan is not None:
        return operands[rule.drops_nan : rule.drops_nan + 1]
    return operands if rule.role in (Role.CHOOSE, Role.TEST) or rule.compares or rule.ranks or rule.validates else []


def _copies_by_index(plan: Plan, args: Any, kwargs: Any) -> bool:
    """Whether the op only puts a tensor's values into some places of a large one, as into a cache."""
    if plan.name == "aten.index_copy_":
        source = args[3]
    elif plan.name in ("aten.index_put_", "aten._index_put_impl_") and not any((*args[3:4], kwargs.get("accumulate"))):
        source = args[2]
    else:
        return False
    target = args[0]
    plain = private.dense_parts(target)
    is_cache = target.dtype in FORMATS and target.nbytes > SMALL and plain and plain[0] is target
    return bool(is_cache and source.dtype is target.dtype and source.nbytes * _OUT_OF_PROPORTION < target.nbytes)


def _copy_by_index(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    """The source's census serves. Picking the written elements out would add a kernel to each replay."""
    with recorder.lock:
        op = recorder.begin(plan, [args[3 if "copy" in plan.name else 2]], recorder.op_context.of(frame, plan.name))
    yield None
    with recorder.lock:
        recorder.outputs(plan, op, args, kwargs, args[0])
        value = like(op.inputs[0], recorder.owner)
        value.place, op.outputs = op.place, [value]
        recorder.pending.submit(op)
        recorder.storages.scatter(args[0], value, repeats=False)
