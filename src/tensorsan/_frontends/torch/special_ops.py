"""What some ops need beyond a census of their outputs: allocations, reads, norms, and ops that leave the floats."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.buffers import Buffer
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.pending import Pending
from tensorsan._frontends.torch.plans import Plan
from tensorsan._frontends.torch.storages import NO_DATA, Storages, any_followed
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue, Writer
from tensorsan._trace.bounds import may_overflow_variance
from tensorsan._trace.ops import CAST_TO_INTEGER, UNDEFINED_LOGDET, Role, Rule
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import ExternalWrite, UseKind
from tensorsan._trace.values import MASKS

_MAYBE_UNSEEN = "it was allocated here, and no op that the tracer saw wrote it; an extension or a kernel may have"


class SpecialOps:
    def __init__(self, storages: Storages, pending: Pending, *, poison: bool) -> None:
        self._storages, self._pending, self._poison = storages, pending, poison
        self._last_slogdet: Place | None = None

    def prepare(self, plan: Plan, op: PendingOp, operands: Sequence[Any]) -> None:
        """Runs before the op."""
        rule = plan.rule
        if rule.role is Role.CHOOSE or rule.name == "isnan" or (rule.role is Role.TEST and operands[0] is operands[-1]):
            _recount(self._storages, op, operands)
        if rule.name == "_linalg_slogdet":
            self._last_slogdet = op.place
        # `logdet` is made of `slogdet` and a constant NaN, all within one call.
        elif rule.name == "scalar_tensor" and op.place is self._last_slogdet and math.isnan(operands[0].real):
            op.name, op.rule = "aten.logdet", UNDEFINED_LOGDET
        if rule.validates and not all(value.finite for value in op.inputs):
            self._pending.settle()
            kind = UseKind.FACTORISED if rule.factorises else UseKind.VALIDATED
            self._pending.use(kind, op.inputs, plan.name, (op.place, op.when))

    def conclude(
        self,
        plan: Plan,
        op: PendingOp,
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
                self._normalised(op, result[:3][-1], keeps_variance=bool(written))
            return False
        role = plan.rule.role
        if role is Role.READ and plan.rule.compares:
            self._compared(op, result)
            return True
        if role is Role.READ:
            self._read(op, operands[0], result)
            return True
        if role is Role.EMPTY or (role is Role.ZEROS and not plan.writes):
            self._allocated(op, outputs[0])
            return True
        if role is Role.COPY and op.inputs:
            if outputs[0].dtype is operands[0].dtype is torch.uint8 and len(op.inputs) == 1:
                return _copy_bytes(self._storages, operands[0], outputs[0])
            if outputs[0].dtype is not torch.bool and op.inputs[0].format:
                op.rule = CAST_TO_INTEGER
                _recount(self._storages, op, operands)
        return False

    def _read(self, op: PendingOp, tensor: Tensor, number: Any) -> None:
        pending, at, value = self._pending, (op.place, op.when), op.inputs[0]
        if value.followed or not (math.isfinite(number.real) and math.isfinite(number.imag)):
            value = self._storages.recount(self._storages.parts(tensor)[0], at)
        elif value.format:
            value = NO_DATA
        if not pending.idle and (tensor.is_cuda or not value.finite):
            pending.settle(wait=not value.finite)
        answer = number if isinstance(number, bool) else None
        pending.use(UseKind.READ, [value], "read as a Python number", at, answer=answer)

    def _compared(self, op: PendingOp, answer: bool) -> None:
        """`allclose` compares and reads in one op. A NaN makes it say no."""
        if not answer or any_followed(op.inputs):
            op.outputs = [TensorValue(self._storages.owner, None, (), 1, MASKS, None, op.place)]
            self._pending.submit(op)
            self._pending.settle()
            self._pending.use(UseKind.READ, op.outputs, "compared", (op.place, op.when), answer=answer)

    def _normalised(self, op: PendingOp, reciprocals: Any, *, keeps_variance: bool) -> None:
        """Look at a norm's scratch if its operand is known to be huge. A GPU has seldom counted that yet."""
        self._pending.settle_if_sync()
        if not may_overflow_variance(op.inputs[0]):
            return
        if keeps_variance:
            # A running variance shows its overflow itself.
            op.rule = dataclasses.replace(op.rule, takes_variance=False)
            return
        for part in self._storages.parts(reciprocals)[:1]:
            op.reciprocals = TensorValue(self._storages.owner, FORMATS[part.dtype], part.shape, part.numel(), op.basis)
            self._pending.counter.count(op.reciprocals, part)
            self._pending.settle()

    def _allocated(self, op: PendingOp, tensor: Tensor) -> None:
        """New memory is counted when it is first read, for it is often filled by a kernel that is no op."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
            return
        if op.rule.role is Role.EMPTY and self._poison and tensor.dtype in FORMATS:
            tensor.fill_(math.nan)
        if op.rule.role is Role.EMPTY or tensor.dtype in FORMATS:
            self._storages.keep(tensor, self._storages.allocated(allocation(op.name, op.rule, (op.place, op.when))))


def allocation(op: str, rule: Rule, at: tuple[Place, When]) -> Writer:
    """What is blamed for a non-finite value in the memory of `empty` or `zeros`."""
    if rule.role is Role.EMPTY:
        return ExternalWrite(op, *at, "unwritten_memory")
    return ExternalWrite(op, *at, "unseen_kernel", (), _MAYBE_UNSEEN)


def _recount(storages: Storages, op: PendingOp, operands: Sequence[Any]) -> None:
    """A value's trail ends here, so an old record that missed an unseen write would be a false all-clear."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    op.inputs = [
        storages.recount(parts[0], (op.place, op.when)) if value.format and (parts := storages.parts(tensor)) else value
        for tensor, value in zip(tensors, op.inputs, strict=True)
    ]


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
