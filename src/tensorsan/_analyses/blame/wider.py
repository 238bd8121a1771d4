"""Runs an op again in float64, to see what its result should have been.

While a tensor holds an overflow, `Shadow.wide` has the true values, so that the op which absorbs it can be checked.
"""

from __future__ import annotations

import numpy as np

from tensorsan._analyses.blame.elements import as_seen_by, kinds_in
from tensorsan._analyses.blame.shadows import ShadowOp
from tensorsan._trace.inspector import Array
from tensorsan._trace.thresholds import MOST_ELEMENTS, NEGLIGIBLE_QUOTIENT, ROUNDING_ERRORS
from tensorsan.formats import Format


def result(op: ShadowOp, position: int) -> Array | None:
    """The result in float64, from the true values of the operands that have overflowed."""
    inspector = op.inspector
    if inspector is None or max(value.size for value in (*op.outputs, *op.inputs)) > MOST_ELEMENTS:
        return None
    if not op.wide_results:
        replaced = {}
        for at, value in enumerate(op.inputs):
            if value.wide is not None and (operand := inspector.operand(at)) is not None:
                true = as_seen_by(value.wide, value, inspector.operand_layout(at), operand.shape)
                replaced[at] = operand if true is None else np.where(np.isinf(operand), true, operand)
        op.wide_results.extend(inspector.rerun(replaced, wide=True) or [None] * len(op.outputs))
    return op.wide_results[position]


def kind_at(op: ShadowOp, position: int, element: int) -> int | None:
    """What an element that was born, by its flat index, is in float64: NAN, POSINF, NEGINF, or 0 if finite."""
    if element >= 0 and op.inspector and _cannot_overflow_float64(op):
        return 0
    wide = result(op, position) if element >= 0 else None
    if wide is not None and element < wide.size and not np.isfinite(wide.reshape(-1)[element]):
        wide = _without_inherited(op, position, wide)
    return None if wide is None or element >= wide.size else int(kinds_in(wide.reshape(-1)[element : element + 1])[0])


def _without_inherited(op: ShadowOp, position: int, wide: Array) -> Array:
    """A sum that overflows may also take in an operand's Inf, which no wider format mends."""
    assert op.inspector is not None
    operands = ((at, op.inspector.operand(at)) for at, value in enumerate(op.inputs) if value.bad)
    healed = {at: np.where(np.isfinite(each), each, np.ones_like(each)) for at, each in operands if each is not None}
    results = op.inspector.rerun(healed, wide=True) if healed and not op.rule.elementwise else None
    return wide if results is None or (found := results[position]) is None else found


def _cannot_overflow_float64(op: ShadowOp) -> bool:
    """A sum or a product of narrower numbers, as of two masks, need not be run again."""
    narrower = all(value.format is None or value.format.max < 1e100 for value in op.inputs)
    return op.rule.symbol in ("+", "-", "*") and narrower and all(abs(each) < 1e100 for each in op.scalars)


def differs(op: ShadowOp, position: int, narrow: Format) -> bool | None:
    """Whether the finite elements of a result are wrong by more than rounding in the narrow format explains."""
    output, wide = op.outputs[position], result(op, position)
    found = op.inspector.result(position) if op.inspector and wide is not None else None
    if wide is None or found is None or found.shape != wide.shape or output.format is None:
        return None
    compared = np.isfinite(found) & np.isfinite(wide)
    true = wide[compared]
    rounding = ROUNDING_ERRORS * max(narrow.eps, output.format.eps) * np.abs(true).max(initial=0)
    with np.errstate(over="ignore"):
        return bool(np.abs(found[compared] - true).max(initial=0) > max(rounding, NEGLIGIBLE_QUOTIENT / narrow.max))
