"""Runs each op and puts it on the tape: the hot path."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Generator, Iterator, Sequence
from types import FrameType
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.buffers import Buffer
from tensorsan._frontends.torch.call_sites import Places, Site
from tensorsan._frontends.torch.counter import Counter
from tensorsan._frontends.torch.dtypes import FORMATS, REALS, keeps_values
from tensorsan._frontends.torch.graph_memory import Graphs
from tensorsan._frontends.torch.inspector import Call, TensorInspector, copies_before
from tensorsan._frontends.torch.op_context import At, OpContext
from tensorsan._frontends.torch.pending import Pending
from tensorsan._frontends.torch.plans import Plan, Way, values_of
from tensorsan._frontends.torch.special_ops import SpecialOps
from tensorsan._frontends.torch.storages import DATA_SET, Storages
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._trace.bounds import may_overflow_variance
from tensorsan._trace.ops import OPAQUE, Role, Rule
from tensorsan._trace.options import TraceOptions
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import ExternalWrite, UseKind
from tensorsan._trace.session import Session
from tensorsan._trace.values import DATA, MASKS, NUMBERS, UNCOUNTED
from tensorsan._views.pytrees import flatten
from tensorsan.formats import Format

_NOT_ABOUT_VALUES = re.compile(r"size|shape|dimension|type|device|memory|index|implement|CUDA error", re.IGNORECASE)
_OP_ERRORS = RuntimeError, torch.linalg.LinAlgError  # type: ignore[attr-defined]
NARROWING = Rule("_to_copy", Role.MOVE, elementwise=True, keeps_sign=True, casts=True)

AroundOp = Generator[bool | None, Any, None]
"""Runs up to its one `yield` before an op, is sent the op's result, and runs on. It yields True for a complex op."""


class Capturing(Protocol):
    """A CUDA graph that is being captured."""

    def record(self, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp: ...

    def before(self, plan: Plan, operands: Sequence[Any], written: Sequence[Any]) -> Recorder: ...

    def backward(self, roots: Sequence[Tensor], at: At, *, scaled: bool) -> None: ...

    def stepped(self, optimizer: object, weights: Sequence[Tensor], at: tuple[Place, When]) -> None: ...

    def scaler_stepped(self, optimizer: object, at: At) -> None: ...


class Interceptor(Protocol):
    """Shows a recorder the ops of the threads that it has entered: a dispatch mode, or the native hook."""

    @property
    def is_active(self) -> bool:
        """Whether it would see an op that this thread ran now."""

    def enter(self) -> None: ...

    def leave(self) -> None: ...

    def close(self) -> None: ...


class Recorder:
    interceptor: Interceptor

    def __init__(self, session: Session, options: TraceOptions, counter: Counter) -> None:
        self.session, self.options, self.counter = session, options, counter
        self.lock = session.lock
        self.pending = Pending(session, counter, sync=options.sync)
        self.storages = Storages(self.pending)
        self.op_context = OpContext(Places(self.storages.values_in))
        self.watching = self.traced = self.stopped = False
        self.thread: int | None = None
        """The one in which it began to watch."""
        self.capture: Capturing | None = None
        self.graphs = Graphs(self.storages)
        self.elements: dict[int, list[TensorValue]] = {}
        """By thread: the non-finite tensors in the list of which a new tensor is being made."""
        self.setting: tuple[str, Place] | None = None
        """A setting of the running optimizer that is not finite, and where it comes from."""
        self.gave_to_numpy = False
        """Whether NumPy has been handed a non-finite value, which may come back."""
        self.in_numpy: collections.deque[TensorValue] = collections.deque(maxlen=64)
        """The last non-finite values that ops wrote to memory which NumPy shares."""
        self.owner = self.storages.owner
        self.special_ops = SpecialOps(self.storages, self.pending, poison=options.poison)

    def records(self) -> bool:
        return not self.stopped and self.capture is None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        active = self.interceptor.is_active
        if active:
            self.interceptor.leave()
        try:
            yield
        finally:
            if active and not self.stopped:
                self.interceptor.enter()

    def record(self, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
        """The usual way to record an op."""
        operands = values_of(plan.operands, args, kwargs)
        if kwargs and plan.rule is not OPAQUE and kwargs.get("beta") == 0:
            del operands[0]
        with self.lock:
            op = self.begin(plan, operands, self.op_context.of(frame, plan.name))
            if plan.prepares:
                self.special_ops.prepare(plan, op, operands)
        before = self.before(plan, op, args, kwargs) if plan.writes else None
        result = yield op.complex
        with self.lock:
            fresh, written = self.outputs(plan, op, args, kwargs, result)
            if not (plan.concludes and self.special_ops.conclude(plan, op, operands, fresh, written, result)):
                self.finish(plan, op, operands, fresh, written, before, (args, kwargs))
            self.pending.poll()

    def advance(self, steps: AroundOp, plan: Plan, result: Any = None) -> bool:
        """Run the steps before an op, or after it. A fault in them goes into the report, and not to the program."""
        try:
            return bool(steps.send(result))
        except StopIteration:
            pass
        except Exception as error:
            self.session.give_up(plan.name, error)
        return False

    def begin(self, plan: Plan, operands: Sequence[Any], at: At, first: TensorValue | None = None) -> PendingOp:
        """An op with its operands' values, of which the first may be given, and no outputs yet. Hold the lock."""
        inputs: list[TensorValue] = []
        op = PendingOp(plan.name, plan.rule, at[0], at[1], inputs)
        basis = plan.basis
        for operand in operands:
            if not isinstance(operand, Tensor):
                if type(operand) in (float, int, bool):
                    op.scalars = (*op.scalars, operand)
                continue
            value = first if first and not inputs else self.storages.read(operand, at, plan.picks)
            op.complex |= operand.is_complex()
            inputs.append(value)
            if operand.requires_grad:
                op.learned, basis = True, DATA
            elif value.basis < basis:
                basis = value.basis
        op.basis = basis
        if op.learned:
            op.differentiated = torch.is_grad_enabled()
        if self.setting and at[1].phase == "optimizer":
            op.setting = self.setting
        return op

    def before(self, plan: Plan, op: PendingOp, args: Any, kwargs: Any) -> dict[int, Tensor] | None:
        """Copies of what an op will overwrite, if its elements may have to be followed."""
        if self.session.inspects_every_op:
            # An op on lists may overwrite all of a model's gradients at once.
            return copies_before(plan, args, kwargs, any_size=plan.way is not Way.FOREACH)
        for value in op.inputs:
            if value.counted and (value.followed or not value.finite) and (self.pending.sync or self.pending.idle):
                return copies_before(plan, args, kwargs)
        return None

    def finish(
        self,
        plan: Plan,
        op: PendingOp,
        operands: Sequence[Any],
        fresh: Sequence[Any],
        written: Sequence[Any],
        before: dict[int, Tensor] | None = None,
        call: tuple[Any, Any] | None = None,
    ) -> None:
        """Count what an op returned and wrote, and submit it."""
        outputs: list[TensorValue] = []
        if plan.copies and operands:
            _wait_if_copied_to_host(operands[0], (fresh or written)[0])
        for tensor in fresh:
            if isinstance(tensor, Tensor):
                self._produce(plan, op, tensor, outputs, True)
        for tensor in written:
            if isinstance(tensor, Tensor):
                self._produce(plan, op, tensor, outputs, False)
        if not outputs and op.rule.role is not Role.CHOOSE:
            return
        op.outputs = outputs
        pending = self.pending
        if pending.sync:
            pending.settle_if_sync()
        if not pending.idle:
            pending.submit(op)
            return
        for value in outputs:
            if value.counted and not value.finite:
                self._recount_operands(op, operands, fresh, written)
                break
        else:
            for value in op.inputs:
                if value.followed or not value.finite:
                    break
            else:
                if not (
                    self.session.inspects_every_op or (op.rule.takes_variance and may_overflow_variance(op.inputs[0]))
                ):
                    pending.emit(op)
                    return
        overwritten = {id(tensor): (before or {}).get(id(tensor)) for tensor in written}
        results = self._tensors_of(outputs, (*fresh, *written))
        if len(op.inputs) == sum(isinstance(operand, Tensor) for operand in operands):
            op.inspector = TensorInspector(op.rule, operands, results, overwritten, call and Call(plan, *call))
        pending.emit(op)

    def subclass_runs_op(self, arguments: Any) -> None:
        """List a subclass that holds its own data as unchecked: it turns dispatch off to run an op, which hides it."""
        for each in flatten(arguments):
            if isinstance(each, Tensor) and private.dispatches_on_own_data(each):
                with self.lock:
                    self.session.leave_unchecked(
                        f"ops on tensors of type {type(each).__name__}", "its __torch_dispatch__ hides them"
                    )

    def op_raised(self, plan: Plan, args: Any, kwargs: Any, at: At, error: BaseException) -> None:
        """An op that fails on an accidental value is a symptom, unless its error is about something else."""
        if type(error) in _OP_ERRORS and not _NOT_ABOUT_VALUES.search(str(error)):
            with self.session.record_tracer_errors(plan.name), self.lock, private.no_torch_function():
                op = self.begin(plan, values_of(plan.operands, args, kwargs), at)
                self.pending.settle()
                self.pending.use(UseKind.RAISED, [value for value in op.inputs if value.suspect], plan.name, at)

    def forked(self) -> None:
        """The parent's GPU is out of a child's reach."""
        self.pending.ops.clear()
        self.pending.backlog.forget()
        self.counter.devices.clear()
        self.counter.busy = self.traced = False
        self.session.forked()
        self.lock = self.session.lock

    def outputs(self, plan: Plan, op: PendingOp, args: Any, kwargs: Any, result: Any) -> tuple[Any, Any]:
        """The tensors that an op has made, and those that it has written to."""
        fresh, written = plan.outputs(args, kwargs, result)
        for index in plan.scratch:
            self.assume_finite(result[index])
        if written and op.learned and torch.is_grad_enabled() and private.is_view(written[0]):
            # Autograd makes the node for a write through a view only after the op.
            self.op_context.nodes.claim(cast(Site, op.place), plan.name, ahead=1)
        return fresh, written

    def _produce(self, plan: Plan, op: PendingOp, tensor: Tensor, outputs: list[TensorValue], fresh: bool) -> None:
        if tensor.dtype not in FORMATS:
            self._produce_integers(op, tensor, outputs, fresh=fresh)
            return
        for part in self.storages.parts(tensor):
            if part.dtype in FORMATS:
                value = self._value_of(plan, op, part, FORMATS[part.dtype], part.dtype)
                self.storages.write(part, value, fresh=fresh and part is tensor)
                outputs.append(value)
                if not value.finite:
                    self.note_if_in_numpy(part, value)

    def note_if_in_numpy(self, tensor: Tensor, value: TensorValue) -> None:
        if tensor.is_cpu and not value.finite and getattr(self.storages.record_of(tensor), "shared", False):
            self.in_numpy.append(value)

    def _value_of(self, plan: Plan, op: PendingOp, tensor: Tensor, format: Format, dtype: torch.dtype) -> TensorValue:
        real = dtype if dtype in REALS else None
        value = TensorValue(self.owner, format, tensor.shape, tensor.numel(), op.basis, real, op.place)
        if not (plan.copies and is_copy(op, value)):
            self.counter.count(value, tensor, op if plan.bounded else None)
        return value

    def _produce_integers(self, op: PendingOp, tensor: Tensor, outputs: list[TensorValue], *, fresh: bool) -> None:
        """Integers and booleans are recorded only if they were worked out from something that may not be finite."""
        if op.rule.role is Role.CHOOSE or tensor.layout is not torch.strided:
            return
        flagged = False
        if not fresh and (parts := self.storages.parts(tensor)):
            record = self.storages.record_of(parts[0])
            if isinstance(record, Buffer) or (record and record.format):
                self.storages.expose(parts[0], ExternalWrite(op.name, op.place, op.when, "bad_input"))
                return
            flagged = record is not None
        basis = MASKS if tensor.dtype is torch.bool else NUMBERS
        if not flagged and not any(value.suspect for value in op.inputs):
            return
        value = TensorValue(self.storages.owner, None, (), 1, basis, None, op.place)
        self.storages.keep(tensor, value)
        outputs.append(value)

    def assume_finite(self, scratch: Any) -> None:
        if isinstance(scratch, Tensor) and scratch.dtype in FORMATS and not scratch.is_nested:
            value = TensorValue(self.storages.owner, FORMATS[scratch.dtype], scratch.shape, scratch.numel(), DATA)
            self.storages.keep(scratch, value.settle(UNCOUNTED))

    def _tensors_of(self, outputs: Sequence[TensorValue], tensors: Sequence[Any]) -> list[Tensor | None]:
        """The tensor of each output that holds floats."""
        floats = [each for each in tensors if isinstance(each, Tensor) and each.dtype in FORMATS]
        parts = [part for each in floats for part in self.storages.parts(each) if part.dtype in FORMATS]
        if len(parts) != sum(value.format is not None for value in outputs):
            return [None] * len(outputs)
        return [parts.pop(0) if value.format else None for value in outputs]

    def _recount_operands(
        self, op: PendingOp, operands: Sequence[Any], fresh: Sequence[Any], written: Sequence[Any]
    ) -> None:
        """The operands are still at hand: make sure that nothing has changed them unseen."""
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        # A new sparse tensor shares its operand's memory, so even a fresh result may have replaced a record.
        outputs = [tensor for tensor in (*fresh, *written) if isinstance(tensor, Tensor)]
        changed = {id(part.untyped_storage()) for tensor in outputs for part in self.storages.parts(tensor)}
        inputs = list(op.inputs)
        for position, tensor in enumerate(tensors):
            parts = self.storages.parts(tensor) if tensor.dtype in FORMATS else []
            value = inputs[position]
            # What is wrong in a kernel's scratch has shown in its result, and is no new birth.
            scratch = (
                value.finite and value.counts is UNCOUNTED and parts and self.storages.record_of(parts[0]) is value
            )
            known = scratch or value is op.checked or (value.bad and tensor.numel() > DATA_SET)
            if parts and tensor.numel() and not known and id(parts[0].untyped_storage()) not in changed:
                inputs[position] = self.storages.recount(parts[0], (op.place, op.when), value.place)
        self.pending.settle()
        op.inputs = inputs


watching: list[Recorder] = []
"""Those that have begun to watch and have not stopped, oldest first."""


def current_recorder() -> Recorder | None:
    """The one that watches this thread."""
    return next((recorder for recorder in watching[::-1] if recorder.interceptor.is_active), None)


def _wait_if_copied_to_host(source: Any, target: Any) -> None:
    """A `non_blocking` copy has not landed when its op returns, and the census would read what was there before."""
    if target.is_cpu and isinstance(source, Tensor) and not source.is_cpu and target.dtype in FORMATS:
        torch.accelerator.current_stream(source.device).synchronize()


def is_copy(op: PendingOp, output: TensorValue) -> bool:
    """Whether the census of a copy follows from its operands': not if it is narrower, or holds only part of them."""
    inputs = op.inputs
    if len(inputs) == 1:
        (source,) = inputs
        if keeps_values(source.format, output.format):
            if source.size > output.size and not source.finite:
                return False
            output.source = source.source or source
            return True
    elif all(keeps_values(source.format, output.format) for source in inputs):
        return sum(source.size for source in inputs) == output.size or all(source.finite for source in inputs)
    op.rule = NARROWING
    return False
