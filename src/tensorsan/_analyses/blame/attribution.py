"""Ties each non-finite output of an op to the births that it inherits, or makes the op a birth itself.

Walking back from a symptom would need the whole tape. Carrying the origin forward gives the same answer in bounded
memory.
"""

from __future__ import annotations

from tensorsan._analyses.blame import absorption, elements, padding, wider
from tensorsan._analyses.blame.births import Births
from tensorsan._analyses.blame.counts import (
    counts_suffice,
    likely_sources,
    with_rivals,
)
from tensorsan._analyses.blame.handling import HandedToNumpy
from tensorsan._analyses.blame.inheritance import Inheritance
from tensorsan._analyses.blame.ledger import Ledger
from tensorsan._analyses.blame.recounts import Recount
from tensorsan._analyses.blame.shadows import ShadowOp, Shadows
from tensorsan._analyses.blame.taints import Taint, most_suspect
from tensorsan._trace.inspector import Array
from tensorsan._trace.ops import Role
from tensorsan._trace.values import INF


def taints_of(
    op: ShadowOp, position: int, ledger: Ledger, shadows: Shadows, handed: HandedToNumpy
) -> tuple[Taint, ...]:
    """Account for every non-finite value in one output of an op: by its elements, or else by its counts."""
    output = op.outputs[position]
    output.layout = op.inspector.result_layout(position) if op.inspector else None
    is_recount = op.rule.role is Role.RECOUNT
    by_counts = is_recount or counts_suffice(op, output)
    parts = None if by_counts else elements.split(op, position)
    births = Births(ledger, position, exact=bool(parts) or (by_counts and not is_recount))
    inheritance = Inheritance(births, shadows, by_elements=bool(parts))
    if is_recount:
        return Recount(op, births, inheritance, handed).taints(output)
    if parts:
        taints = elements.tag(output, [_of_part(op, part, inheritance) for part in parts])
    else:
        taints = with_rivals(op, output, most_suspect(inheritance.explained(op, output, likely_sources(op, output))))
    if op.when.replayed:
        padding.note_crossing(op, output, taints)
    if any(taint.reportable and taint.kinds & INF for taint in taints):
        output.taints = taints
        lost = any(value.wide is None and absorption.true_value_matters(value) for value in op.inputs)
        output.wide = wider.result(op, position) if absorption.true_value_matters(output) and not lost else None
    return taints


def _of_part(op: ShadowOp, part: elements.Part, inheritance: Inheritance) -> tuple[Array, Taint]:
    taints = most_suspect(inheritance.explained(op, part.value, part.sources))
    # An operand from a GPU that was not waited for may have no tags.
    untagged = [value for value in op.inputs if value.tags is None and len(value.taints) > 1]
    return part.mask, (with_rivals(op, part.value, taints) if untagged else taints)[0]
