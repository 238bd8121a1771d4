"""The Python side of the native hook: what it calls for an op that is not plain and healthy, and what it is asked."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from tensorsan._census import Counts, cpu
from tensorsan._frontends.torch import counter, failures, hook_errors, private, storages
from tensorsan._frontends.torch.buffers import Buffer
from tensorsan._frontends.torch.call_sites import Site
from tensorsan._frontends.torch.dtypes import CODES, FORMATS, PROVABLE
from tensorsan._frontends.torch.hook_errors import Resumption
from tensorsan._frontends.torch.hook_host import BoundHook, HookHost
from tensorsan._frontends.torch.hook_plans import HookPlan, as_call, hook_plan_of
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.pending import Backlog
from tensorsan._frontends.torch.plans import Plan, Way, values_of
from tensorsan._frontends.torch.private import no_torch_function, uncompiled
from tensorsan._frontends.torch.recorder import NARROWING, AroundOp, Recorder
from tensorsan._frontends.torch.special_ops import allocation
from tensorsan._frontends.torch.storage_records import Records
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._frontends.torch.ways import steps_for
from tensorsan._trace import bounds
from tensorsan._trace.ops import RECOUNT
from tensorsan._trace.places import When
from tensorsan._trace.thresholds import LEAST_POWER_OF_TWO_LOSS_SCALE, VARIANCE_OVERFLOW
from tensorsan._trace.values import NARROW, UNCOUNTED

_KEEPS_DEAD_STORAGES = torch.__version__ < "2.10"
"""There a weak reference of the hook's keeps a freed storage's Python object alive, though not its data."""

Stamp = tuple[Site, When, int]
"""A place, its phase as it was first seen, and the step."""


class NativeHook(HookHost):
    """Installs itself in a recorder."""

    counts_type, integers, booleans = Counts, storages.INTEGERS, storages.BOOLEANS
    count_on_cpu, rounding, variance_overflow = cpu.COUNT_ADDRESS, bounds.ROUNDING, VARIANCE_OVERFLOW
    far_below_the_limit = counter.FAR_BELOW_THE_LIMIT
    least_scale = LEAST_POWER_OF_TWO_LOSS_SCALE
    formats = tuple(
        (dtype, CODES[f.name], f.is_complex, f.name in NARROW, f.name in PROVABLE, f.max, f.bits)
        for dtype, f in FORMATS.items()
    )

    def __init__(self, recorder: Recorder, module: Any) -> None:
        super().__init__(recorder.session, module)
        self.recorder = recorder
        self.raw_stream, self.worth_a_launch = private.raw_stream, counter.WORTH_A_PROOF
        self.interests_in_recounts = recorder.session.interests_in(RECOUNT)
        self._undo = contextlib.ExitStack()
        self._open(module, module.open(self), recorder.op_context)
        recorder.pending.backlog = _Backlog(self.native)
        recorder.storages.records = _Records(self.native, recorder.storages)

    def leave(self) -> None:
        self.native.leave()
        # What runs unseen may write to a tensor that is still to be counted.
        with self._session.record_tracer_errors("the last ops"):
            self.native.flush()
            if _KEEPS_DEAD_STORAGES:
                self.native.sweep()

    def close(self) -> None:
        self.native.close()
        self._undo.close()

    @uncompiled
    def plan_of(self, name: str, overload: str) -> HookPlan:
        with no_torch_function():
            found = hook_plan_of(name, overload)
        return found._replace(interests=self._session.interests_in(found.plan.rule))

    @uncompiled
    def place(self) -> At:
        self.recorder.traced = True
        with no_torch_function():
            return self.recorder.op_context.of(sys._getframe().f_back)

    @uncompiled
    def queue_of(self, index: int) -> Any:
        queue = self.recorder.counter.new_queue(index)
        if queue is not None:
            self._undo.callback(hook_errors.raise_before_assertions(self._deliver_if_entered))
        return queue

    @uncompiled
    def bound_of(self, plan: Plan, tensors: int, scalars: Sequence[float]) -> bounds.Bound | None:
        return bounds.bound_of(plan.rule.name, tensors, scalars)

    @uncompiled
    def new_value(
        self, dtype: torch.dtype | None, shape: Sequence[int], size: int, basis: int, site: Site, counts: Counts | None
    ) -> TensorValue:
        value = TensorValue(self.recorder.owner, FORMATS.get(dtype), shape, size, basis, dtype, site)
        return value if counts is None else value.settle(UNCOUNTED if counts == UNCOUNTED else counts)

    @uncompiled
    def before(self, plan: Plan, values: Sequence[Any], frame: FrameType | None) -> AroundOp:
        """The hook leaves this op to Python. If the op writes to no operand, it may have run already."""
        self.native.flush()
        with no_torch_function():
            frame = frame or sys._getframe().f_back
            steps = steps_for(self.recorder, plan, *as_call(plan, values, self._dtypes), frame)
            self.recorder.advance(steps, plan)
        return steps

    @uncompiled
    def after(self, plan: Plan, steps: AroundOp, returned: tuple[Any, ...]) -> None:
        with no_torch_function():
            self.recorder.advance(steps, plan, returned[0] if len(returned) == 1 else returned or None)

    @uncompiled
    def shown(self, plan: Plan, values: Sequence[Any], frame: FrameType | None, results: Sequence[Any]) -> None:
        """Autograd is using some of an op's results before the op has returned. Nothing says which they are."""
        recorder = self.recorder
        if recorder.capture is None and plan.way is not Way.FOREACH:
            with recorder.lock, no_torch_function():
                operands = values_of(plan.operands, *as_call(plan, values, self._dtypes))
                op = recorder.begin(plan, operands, recorder.op_context.of(frame, plan.name))
                # What is not like the first operand is scratch, such as attention's statistics.
                fresh = []
                for each in results:
                    if plan.scratch and (each.dtype, each.dim()) != (operands[0].dtype, operands[0].dim()):
                        recorder.assume_finite(each)
                    else:
                        fresh.append(each)
                recorder.finish(plan, op, operands, fresh, ())

    @uncompiled
    def subclass_runs_op(self, values: Sequence[Any]) -> None:
        self.recorder.subclass_runs_op(values)

    @uncompiled
    def emit(
        self,
        plan: Plan | None,
        stamp: Stamp,
        inputs: Sequence[TensorValue],
        outputs: Sequence[TensorValue],
        scalars: Sequence[float],
        basis: int,
        learned: bool,
        differentiated: bool,
        narrows: bool,
        allocated: tuple[Plan, Site, When, int] | None,
    ) -> None:
        """Emit an op that the hook held back and found not finite, or of interest. A recount has no plan."""
        name, rule, at = plan.name if plan else "", plan.rule if plan else RECOUNT, _at(*stamp)
        op = PendingOp(name, NARROWING if narrows else rule, *at, inputs, outputs, scalars, basis, learned)
        op.differentiated = differentiated
        if allocated:
            op.writer = allocation(allocated[0].name, allocated[0].rule, _at(*allocated[1:]))
        elif not (plan or inputs):
            op.writer = storages.first_use(at)
        with self._session.record_tracer_errors(name or "a recount"):
            self.recorder.pending.emit(op)

    @uncompiled
    def poll(self) -> None:
        with self.recorder.lock, no_torch_function():
            self.recorder.pending.settle(wait=False)

    @uncompiled
    def deliver(self) -> None:
        """Without a frame, as in the autograd engine's threads, the news waits for the next op or patch."""
        if frame := sys._getframe().f_back:
            Resumption.of(frame).deliver(self._session)

    @uncompiled
    def raised(self, plan: Plan, values: Sequence[Any], has_hooks: bool) -> None:
        """The op has failed, with an error that is not yet Python's."""
        recorder, frame = self.recorder, sys._getframe().f_back
        # A checkpoint's hook for saved tensors raises in every healthy pass, and catching an error is slow.
        if has_hooks and not plan.rule.validates:
            return
        with no_torch_function():
            at = recorder.op_context.of(frame)

        def on_error(error: BaseException) -> None:
            with self._session.record_tracer_errors(plan.name), recorder.paused():
                failures.op_raised(at, plan.name, error)
                if plan.way is Way.RECORD and recorder.records():
                    recorder.op_raised(plan, *as_call(plan, values, self._dtypes), at, error)
            self._session.deliver_news()

        if frame is not None:
            Resumption.of(frame).on_error = on_error

    def _deliver_if_entered(self) -> None:
        if self.native.has_entered():
            self._session.deliver_news()


class _Backlog(Backlog):
    def __init__(self, native: BoundHook) -> None:
        self._native = native

    def length(self) -> int:
        return self._native.length() or 0

    def end(self) -> int:
        return self._native.end() or 0

    def flush(self) -> None:
        self._native.flush()

    def collect(self, wait: bool) -> None:
        self._native.collect(wait)

    def emit_before(self, number: int) -> bool:
        return self._native.emit_before(number) is not False

    def forget(self) -> None:
        self._native.forked()


class _Records(Records):
    """The hook keeps the records that it writes, and is told where Python has written a later one."""

    def __init__(self, native: BoundHook, owner: storages.Storages) -> None:
        self._native, self._storages = native, owner

    def get(self, storage: Any) -> TensorValue | Buffer | None:
        found = self._native.get(private.address_of(storage))
        if type(found) is tuple:
            self.set(storage, self._storages.allocated(allocation(found[0].name, found[0].rule, _at(*found[1:]))))
        elif found is not None:
            return found  # type: ignore[no-any-return]
        return super().get(storage)

    def set(self, storage: Any, record: TensorValue | Buffer) -> None:
        is_value = isinstance(record, TensorValue)
        if not is_value:
            # A kernel that is no op may be about to write to it.
            self._native.flush()
        super().set(storage, record)
        self._native.set(private.address_of(storage), weakref.ref(record) if is_value else None)

    def serials(self, tensors: Sequence[torch.Tensor | None]) -> Sequence[int | None]:
        return self._native.serials(tensors) or super().serials(tensors)

    def snapshot(self, tensors: Sequence[torch.Tensor | None]) -> Callable[[], Sequence[float | TensorValue | None]]:
        held = self._native.snapshot(tensors)
        return functools.partial(self._native.peaks, held) if held else super().snapshot(tensors)

    def overridden(self, storage: Any) -> None:
        self._native.set(private.address_of(storage), None)

    def drop_dead(self) -> None:
        self._native.sweep()


def _at(site: Site, when: When, step: int) -> At:
    return site, when if when.step == step else when._replace(step=step)
