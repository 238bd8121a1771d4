"""Recognises a formula that has a stable form, from the ops before and after a birth."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsan._analyses.blame.shadows import ShadowOp
from tensorsan._trace.ops import Role

_MOST_LATER_OPS = 3

# The op, and then the ops that made its operand, nearest first.
_BY_EARLIER_OPS = {
    "log of softmax": ("log softmax", "log add softmax", "log clamp softmax"),
    "log of sigmoid": ("log sigmoid", "log rsub sigmoid", "log1p neg sigmoid"),
    "log of exponentials": ("log sum exp", "log add exp", "log mean exp"),
    "log of product": ("log prod", "log cumprod", "log linalgdet", "log abs linalgdet"),
    "log of 1 - exp": ("log1p neg exp", "log rsub exp"),
    "inverse of tanh": ("atanh tanh",),
    "norm": ("sqrt sum square",),
    "root": ("div sqrt",),
}
# The op, and then the ops that computed with its result.
_BY_LATER_OPS = {
    "softplus": ("exp log1p", "exp add_one log"),
    "sigmoid": ("exp add_one ratio",),
    "softmax": ("exp sum ratio",),
    "log of exponentials": ("exp sum log", "exp add log", "exp mean log"),
    "factor": ("exp mul", "exp mm", "exp bmm"),
    "angle": ("div atan",),
    "times zero": ("log mul_by_zero",),
}


def forms_of(op: str, earlier: Sequence[str], later: Sequence[str]) -> set[str]:
    paths = (_BY_EARLIER_OPS, " ".join((op, *earlier, ""))), (_BY_LATER_OPS, " ".join((op, *later, "")))
    return {
        form
        for table, path in paths
        for form, starts in table.items()
        if any(path.startswith(f"{start} ") for start in starts)
    }


def note_later_op(op: ShadowOp) -> None:
    """Add the op to the first few that computed with each value that it takes."""
    if op.rule.role is not Role.COMPUTE:
        return
    for birth in {taint.birth for value in op.inputs for taint in value.taints}:
        begins_a_form = birth.rule.exponential or birth.rule.divides or birth.rule.logarithm
        if begins_a_form and len(birth.later_ops) < _MOST_LATER_OPS and op.when.phase == birth.link.when.phase:
            birth.later_ops += (_name(op),)


def _name(op: ShadowOp) -> str:
    symbol, bad = op.rule.symbol, [value for value in op.inputs if value.taints]
    # JAX and ONNX hold a literal in a tensor of one element.
    literals = (value.max_abs for value in op.inputs if value.size == 1 and value.finite)
    if symbol == "+" and len(bad) == 1 and 1 in (*op.scalars, *literals):
        return "add_one"
    if symbol == "/" and len(bad) == 2:
        return "ratio"
    if symbol == "*" and len(bad) == 1 and not bad[0].counts.nan and op.outputs[0].counts.nan == op.outputs[0].bad > 0:
        return "mul_by_zero" if bad[0].counts.neginf else "mul"
    return op.rule.name
