"""One call of a compiled graph: counts what each kernel writes, and is judged whole once the counts have arrived."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from tensorsan._frontends.torch.compiled_code import describe
from tensorsan._frontends.torch.dtypes import FORMATS, REALS
from tensorsan._frontends.torch.inductor import products
from tensorsan._frontends.torch.inductor.compiled_graph import CompiledGraph
from tensorsan._frontends.torch.inductor.wrapper import Kernel
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.pending import resolved
from tensorsan._frontends.torch.plans import Plan, Way
from tensorsan._frontends.torch.recorder import Recorder
from tensorsan._frontends.torch.storages import INTEGERS, NO_DATA
from tensorsan._frontends.torch.tensor_values import TensorValue
from tensorsan._trace.ops import OPAQUE, Rule
from tensorsan._trace.values import DATA, MASKS, NUMBERS, UNCOUNTED, derive_counts
from tensorsan._views.pytrees import flatten

NAME = "compiled code"
# A launch costs more than counting this many bytes, so such buffers wait to be counted together.
_SMALL_BYTES = 1 << 20
_MOST_PUT_OFF = 16
_LEAVES = {Tensor, Parameter, int, type(None)}
_TOO_LARGE = "its operands were so large that it may have overflowed; it was counted in later calls"
# A kernel may add only a little to an input, as to a cache. A buffer that it takes over, it writes whole.
_UPDATE = Plan(None, NAME, OPAQUE, Way.RECORD, print, basis=DATA)
_REWRITE = Plan(None, NAME, Rule(NAME), Way.RECORD, print, basis=DATA)


class Launch(NamedTuple):
    kernel: Kernel
    reads: list[TensorValue]
    writes: list[TensorValue]


class Result(NamedTuple):
    """A tensor that the graph returns, or an input that it writes."""

    position: int
    value: TensorValue
    sources: list[TensorValue]
    """What the kernels wrote to its memory, newest first."""
    tensor: Callable[[], Tensor | None]


class CompiledCall:
    """It keeps no buffer alive beyond the call, and writes no record for one that stays inside."""

    def __init__(self, recorder: Recorder, compiled: CompiledGraph, at: At, inputs: Sequence[Any]) -> None:
        self.recorder, self.compiled, self.wrappers = recorder, compiled, compiled.wrappers
        (self.site, self.when), artifacts = at, compiled.artifacts
        if artifacts.backward:
            self.when = self.when._replace(phase="backward", derivative=True)
        elif not artifacts.differentiated and any(type(inputs[at]) is Parameter for at in artifacts.mutated):
            self.when = self.when._replace(phase="optimizer")
        self.launches: list[Launch] = []
        self.results: list[Result] = []
        self.counted: list[TensorValue] = []
        """Every value whose census it waits for."""
        self.can_be_replayed = self._was_graphed = self.was_seen = False
        self.learned = [at for at, each in enumerate(inputs) if getattr(each, "requires_grad", False)]
        self._contents: dict[int, tuple[weakref.ref[Any], list[TensorValue], bool]] = {}
        """By storage: its values, newest first, and whether this call has written it."""
        self._products: dict[TensorValue, list[TensorValue]] = {}
        """The operands of each matrix product that is left to a proof."""
        self._may_prove = compiled.has_one_stream and not (compiled.counts_products or recorder.pending.sync)
        self._put_off: dict[int, tuple[TensorValue, Tensor]] = {}
        self._mutated = {id(inputs[position].untyped_storage()) for position in artifacts.mutated}
        inputs, read = inputs if recorder.capture is None else (), recorder.storages.read
        with recorder.counter.batch():
            self.inputs = [read(each, at) if isinstance(each, Tensor) else None for each in inputs]
        for tensor, value in zip(inputs, self.inputs, strict=True):
            if value is not None:
                self._note(tensor, value, written=False)

    def launching(self, reads: Sequence[Any], overwritten: Sequence[Any]) -> None:
        recorder = self.recorder
        try:
            if recorder.capture is not None:
                written = _tensors(overwritten)
                updates = all(id(each.untyped_storage()) in self._mutated for each in written)
                with recorder.lock:
                    recorder.capture.before(_UPDATE if updates else _REWRITE, reads, written)
            elif self._put_off and any(id(each.untyped_storage()) in self._put_off for each in _tensors(overwritten)):
                self.launch_censuses()
        except Exception as error:
            recorder.session.give_up(NAME, error)

    def launched(self, kernel: Kernel, reads: Sequence[Any], writes: Sequence[Any]) -> None:
        recorder = self.recorder
        try:
            with recorder.lock:
                operands, written = [each for each in reads if isinstance(each, Tensor)], _tensors(writes)
                scratch = [] if kernel.results is None else written[kernel.results :]
                if scratch:
                    del written[kernel.results :]
                if recorder.capture is not None:
                    self._capture(kernel, operands, written, scratch)
                    return
                inputs: list[TensorValue] = []
                for tensor in operands:
                    inputs += self._values_in(tensor)
                outputs = []
                for tensor in written:
                    outputs.append(value := self._new_value(tensor))
                    self._note(tensor, value)
                    if value.format and not (kernel.name in products.KERNELS and self._prove(value, tensor, inputs)):
                        self._start_census(value, tensor)
                self.launches.append(Launch(kernel, inputs, outputs))
                for tensor in scratch:
                    self._note(tensor, self._new_value(tensor).settle(UNCOUNTED))
        except Exception as error:
            recorder.session.give_up(kernel.name, error)

    def returning(self) -> None:
        self.was_seen = True
        self.launch_censuses()

    def launch_censuses(self) -> None:
        if self._put_off:
            put_off, self._put_off, counter = self._put_off, {}, self.recorder.counter
            with self.recorder.session.record_tracer_errors(NAME), self.recorder.lock, counter.batch():
                for value, tensor in put_off.values():
                    counter.count(value, tensor)

    def value_of(self, tensor: Tensor) -> TensorValue:
        """Of an input, or of a buffer that a kernel has written."""
        return next((value for value in self._values_in(tensor) if value.suspect), self._values_in(tensor)[0])

    def graph_wrote(self, tensors: Sequence[Tensor], *, mutated: bool = False) -> None:
        """A CUDA graph has run, whose kernels are on the tape already. A replay needs its results' counts too."""
        storages = self.recorder.storages
        self._was_graphed = self.was_seen = True
        with self.recorder.counter.batch():
            for tensor in tensors:
                known = self._contents.get(id(storage := tensor.untyped_storage()))
                if known and known[0]() is storage and not (known[2] or mutated):
                    continue
                if self.can_be_replayed and tensor.dtype in FORMATS:
                    self._note(tensor, storages.recount(tensor, (self.site, self.when)))
                else:
                    values = storages.recorded(tensor) or [INTEGERS]
                    self._contents[id(storage)] = weakref.ref(storage), values, self.can_be_replayed

    @property
    def is_suspect(self) -> bool:
        """Whether it may have read or written something that is not finite."""
        sources = (value for result in self.results if result.value.format for value in result.sources)
        return any(value.suspect for value in (*filter(None, self.inputs), *self.counted, *sources))

    def settle(self) -> None:
        """The censuses have arrived, and all earlier ops are on the tape."""
        for product, operands in self._products.items():
            if not products.settle(product, operands):
                self.compiled.counts_products = True
                if product.finite:
                    self.recorder.session.leave_unchecked(describe("a compiled matrix product", self.site), _TOO_LARGE)
        self.inputs = [value and resolved([value])[0] for value in self.inputs]
        for result in self.results:
            if (value := result.value).source and not value.counted:
                value.settle(derive_counts(value, result.sources)).source = None

    def finish(self, returned: Any, mutated: Sequence[Any]) -> None:
        """Give each result a value. It takes its counts from a kernel's, if that wrote all of it and no more."""
        results = _flat(returned)
        if self._was_graphed:
            self.graph_wrote(mutated, mutated=True)
            mutated = mutated if self.can_be_replayed else ()
        for position, tensor in enumerate((*results, *mutated)):
            if not (isinstance(tensor, Tensor) and tensor.layout is torch.strided):
                continue
            storage, fresh = tensor.untyped_storage(), position < len(results)
            reference, sources, written = self._contents.get(id(storage), (None, [], True))
            if reference is None or reference() is not storage:
                sources = []
            elif not written and fresh and self.was_seen:
                continue
            value, sources = self._new_value(tensor), sources if written else []
            if value.format is None:
                if tensor.dtype is torch.uint8 and self.recorder.storages.record_of(tensor):
                    continue
                self.recorder.storages.keep(tensor, value)
            else:
                fills = tensor.nbytes == storage.nbytes()
                if sources and sources[0].counts is UNCOUNTED and sources[0].counted:
                    value.settle(UNCOUNTED)
                elif sources and sources[0] in self._products:
                    # It may be a weight's gradient, whose exact size goes into the report. One launch counts all.
                    self.counted.append(value)
                    self._put_off[id(value)] = value, tensor
                elif sources and sources[0].size == value.size and sources[0].format is value.format and fills:
                    value.source, sources = sources[0], sources[:1]
                else:
                    self._start_census(value, tensor)
                if fresh and fills and sources:
                    self.recorder.storages.records.set(storage, value)
                else:
                    self.recorder.storages.write(tensor, value, fresh=fresh)
            self.results.append(Result(position, value, sources, weakref.ref(tensor)))
        self.launch_censuses()

    def _capture(self, kernel: Kernel, operands: list[Tensor], written: list[Tensor], scratch: list[Tensor]) -> None:
        assert self.recorder.capture is not None
        plan = Plan(None, kernel.name, kernel.rule, Way.RECORD, print, basis=DATA)
        target = self.recorder.capture.before(plan, operands, written)
        op = target.begin(plan, operands, (self.site, self.when))
        self.compiled.locate(op, kernel, self.site)
        op.basis, op.rerun = DATA, "--eager" if op.kernel else None
        target.finish(plan, op, (), (), written)
        for tensor in scratch:
            target.storages.keep(tensor, self._new_value(tensor).settle(UNCOUNTED))

    def _values_in(self, tensor: Tensor) -> list[TensorValue]:
        storage = tensor.untyped_storage()
        found = self._contents.get(id(storage))
        return found[1] if found and found[0]() is storage else [NO_DATA if tensor.dtype in FORMATS else INTEGERS]

    def _note(self, tensor: Tensor, value: TensorValue, *, written: bool = True) -> None:
        storage, values = tensor.untyped_storage(), [value]
        found = self._contents.get(key := id(storage))
        if found and found[0]() is storage and tensor.nbytes < storage.nbytes():
            values += found[1]
        self._contents[key] = weakref.ref(storage), values, written

    def _new_value(self, tensor: Tensor) -> TensorValue:
        dtype, owner = tensor.dtype, self.recorder.owner
        if (format := FORMATS.get(dtype)) is None:
            return TensorValue(owner, None, (), 1, MASKS if dtype is torch.bool else NUMBERS, None, self.site)
        return TensorValue(
            owner, format, tensor.shape, tensor.numel(), DATA, dtype if dtype in REALS else None, self.site
        )

    def _prove(self, value: TensorValue, tensor: Tensor, operands: list[TensorValue]) -> bool:
        """Leave a large product on a GPU to a proof, if its operands allow one."""
        if not self._may_prove or tensor.nbytes <= _SMALL_BYTES or not self.recorder.counter.is_late(tensor):
            return False
        # The bound of a product of products would soon prove nothing.
        if provable := products.is_provable(value, operands) and self._products.keys().isdisjoint(operands):
            self._products[value] = operands
            self.counted.append(value)
        return provable

    def _start_census(self, value: TensorValue, tensor: Tensor) -> None:
        self.counted.append(value)
        counter, storage = self.recorder.counter, tensor.untyped_storage()
        small = storage.nbytes() <= _SMALL_BYTES and self.compiled.has_one_stream
        if small and counter.devices.get(tensor.get_device()) and id(storage) not in self._put_off:
            self._put_off[id(storage)] = value, tensor
            if len(self._put_off) >= _MOST_PUT_OFF:
                self.launch_censuses()
        else:
            counter.count(value, tensor)


def _tensors(items: Sequence[Any]) -> list[Tensor]:
    return [each for each in _flat(items) if isinstance(each, Tensor) and each.layout is torch.strided]


def _flat(items: Any) -> Sequence[Any]:
    """Nearly always they are flat already, and walking them would cost more than a kernel's launch."""
    return items if type(items) in (tuple, list) and _LEAVES.issuperset(map(type, items)) else flatten(items)
