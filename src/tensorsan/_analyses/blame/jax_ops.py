"""Where one of JAX's primitives is judged differently from the op whose rule it has."""

from __future__ import annotations

import copy
import dataclasses

from tensorsan._analyses.blame.causes import OVERFLOWS
from tensorsan._analyses.blame.counts import sources_of
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import Birth, ChainLink, Flag, Intent
from tensorsan._trace.jax_records import PrimitiveOp
from tensorsan._trace.values import NAN, NARROW, Value


def prepared(record: PrimitiveOp, op: ShadowOp) -> ShadowOp:
    """The op as the blame should judge it."""
    inputs = list(op.inputs)
    if record.row is not None:
        inputs[0] = _row_of(inputs[0], record.row, record.outputs[0])
    if record.scrubs_nothing:
        inputs[0] = copy.copy(inputs[0])
        inputs[0].flags = tuple(flag for flag in inputs[0].flags if flag.alarm is None)
    # A constant that only repeats a value which the program found is data, and so is what comes of it.
    basis = min((value.basis for value in inputs), default=op.basis)
    for output in op.outputs:
        if output.format:
            output.basis = min(output.basis, basis)
    op = dataclasses.replace(op, inputs=inputs, basis=basis)
    # The blame allows no NaN as a mark beside weights, but these operands may be only data.
    marked = any(taint.birth.intent is Intent.SENTINEL and taint.kinds & NAN for taint in sources_of(op))
    return dataclasses.replace(op, learned=False) if marked else op


def finiteness_flags(op: ShadowOp) -> tuple[Flag, ...]:
    """The flags of `is_finite`. A test of float16 gradients that overflowed is a loss scaler's, and gets none."""
    return tuple(
        Flag(taint, ChainLink(op.name, op.place, op.when, value.census()), alarm=False)
        for value in op.inputs
        for taint in value.taints[:1]
        if taint.reportable and not is_scaled_overflow(taint.birth)
    )


def _row_of(stack: Shadow, index: int, result: Value) -> Shadow:
    """Following the elements of a whole stack in each iteration of a scan would take quadratic time."""
    if stack.tags is None and stack.wide is None:
        return stack
    row = Shadow(result)
    row.basis, row.place = stack.basis, None
    if not row.finite:
        row.taints = stack.taints
        row.tags, row.wide = (each if each is None else each[index, ...] for each in (stack.tags, stack.wide))
    return row


def is_scaled_overflow(birth: Birth) -> bool:
    link = birth.link
    narrow = link.census.format is not None and link.census.format.name in NARROW
    return narrow and link.when.phase == "backward" and birth.cause in OVERFLOWS
