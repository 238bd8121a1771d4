"""What some ops need beyond a census of their outputs: allocations, reads, norms, and ops that leave the floats."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensorsan._trace.bounds import may_overflow_variance
from tensorsan._frontends.torch.buffers import Buffer
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.plans import Plan
from tensorsan._frontends.torch.storages import NO_DATA, Storages
from tensorsan._trace.ops import CAST_TO_INTEGER, UNDEFINED_LOGDET, Role
from tensorsan._trace.values import MASKS
from tensorsan._trace.values import Event
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.values import Value

if TYPE_CHECKING:
    from tensorsan._frontends.torch.recorder import Recorder

_MAYBE_UNSEEN = "it was allocated here, and no op that the tracer saw wrote it; an extension or a kernel may have"


def prepare(recorder: Recorder, plan: Plan, event: Event, operands: Sequence[Any]) -> None:
    """Runs before the op."""
    rule = plan.rule
    if rule.role is Role.CHOOSE or rule.name == "isnan" or (rule.role is Role.TEST and operands[0] is operands[-1]):
        _recount(recorder.storages, event, operands)
    if rule.name == "_linalg_slogdet":
        recorder.last_slogdet = event.place
    # `logdet` is made of `slogdet` and a constant NaN, all within one call.
    elif rule.name == "scalar_tensor" and event.place is recorder.last_slogdet and math.isnan(operands[0].real):
        event.op, event.rule = "aten.logdet", UNDEFINED_LOGDET
    if rule.validates and not all(value.finite for value in event.inputs):
        recorder.tape.settle()
        recorder.judge.refused(plan.name, event.inputs, event.place, event.when)


def conclude(
    recorder: Recorder,
    plan: Plan,
    event: Event,
    operands: Sequence[Any],
    fresh: Sequence[Tensor],
    written: Sequence[Tensor],
    result: Any,
) -> bool:
    """Runs after the op. Returns whether nothing is left to record."""
    outputs = fresh or written
    if plan.copies and outputs[0].dtype in FORMATS:
        return False
    if plan.rule.takes_variance:
        if plan.scratch:
            _normalised(recorder, event, result[:3][-1], keeps_variance=bool(written))
        return False
    role = plan.rule.role
    if role is Role.READ and plan.rule.compares:
        _compared(recorder, event, result)
        return True
    if role is Role.READ:
        _read(recorder, event, operands[0], result)
        return True
    if role is Role.EMPTY or (role is Role.ZEROS and not plan.writes):
        _allocated(recorder, event, outputs[0])
        return True
    if role is Role.COPY and event.inputs:
        if outputs[0].dtype is operands[0].dtype is torch.uint8 and len(event.inputs) == 1:
            return _copy_bytes(recorder.storages, operands[0], outputs[0])
        if outputs[0].dtype is not torch.bool and event.inputs[0].format:
            event.rule = CAST_TO_INTEGER
            _recount(recorder.storages, event, operands)
    return False


def _recount(storages: Storages, event: Event, operands: Sequence[Any]) -> None:
    """A value's trail ends here, so an old record that missed an unseen write would be a false all-clear."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    event.inputs = [
        storages.recount(parts[0], (event.place, event.when))
        if value.format and (parts := storages.parts(tensor))
        else value
        for tensor, value in zip(tensors, event.inputs, strict=True)
    ]


def _read(recorder: Recorder, event: Event, tensor: Tensor, number: Any) -> None:
    value = event.inputs[0]
    if not (math.isfinite(number.real) and math.isfinite(number.imag)):
        value = recorder.storages.recount(recorder.storages.parts(tensor)[0], (event.place, event.when))
    elif value.format:
        value = NO_DATA
    if not recorder.tape.idle and (tensor.is_cuda or not value.finite):
        recorder.tape.settle(wait=not value.finite)
    answer = number if isinstance(number, bool) else None
    recorder.judge.read(value, "read as a Python number", event.place, event.when, answer)


def _compared(recorder: Recorder, event: Event, answer: bool) -> None:
    """`allclose` compares and reads in one op. A NaN makes it say no."""
    if not answer:
        event.outputs = [Value(recorder.owner, None, (), 1, MASKS)]
        recorder.tape.submit(event)
        recorder.tape.settle()
        recorder.judge.read(event.outputs[0], "compared", event.place, event.when, answer)


def _normalised(recorder: Recorder, event: Event, reciprocals: Any, *, keeps_variance: bool) -> None:
    """Look at a norm's scratch if its operand is known to be huge. A GPU has seldom counted that yet."""
    if recorder.options.sync:
        recorder.tape.settle()
    if may_overflow_variance(event.inputs[0]):
        # A running variance shows its overflow itself.
        for part in () if keeps_variance else recorder.storages.parts(reciprocals):
            value = Value(recorder.owner, FORMATS[part.dtype], part.shape, part.numel(), event.basis)
            recorder.counter.count(value, part)
            recorder.tape.settle()
            recorder.judge.norm_divided(event, value)
        # The judge need not warn of what it has been shown.
        event.rule = dataclasses.replace(event.rule, takes_variance=False)


def _allocated(recorder: Recorder, event: Event, tensor: Tensor) -> None:
    """New memory is counted when it is first read, for it is often filled by a kernel that is no op."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return
    if event.rule.role is Role.EMPTY:
        if recorder.options.poison and tensor.dtype in FORMATS:
            tensor.fill_(math.nan)
        recorder.storages.expose(tensor, ExternalWrite(event.op, event.place, event.when, "unwritten_memory"))
    elif tensor.dtype in FORMATS:
        writer = ExternalWrite(event.op, event.place, event.when, "unseen_kernel", (), _MAYBE_UNSEEN)
        recorder.storages.expose(tensor, writer, MASKS).written = True


def _copy_bytes(storages: Storages, source: Tensor, target: Tensor) -> bool:
    """`deepcopy` copies a whole storage as bytes, and its record holds for the copy."""
    if source.layout is not torch.strided or source.is_nested:
        return False
    sizes = {source.nbytes, target.nbytes, source.untyped_storage().nbytes(), target.untyped_storage().nbytes()}
    record = storages.record_of(source)
    if record is None or len(sizes) > 1 or not source.is_contiguous():
        return False
    storages.keep(target, record.copy() if isinstance(record, Buffer) else record)
    return True
