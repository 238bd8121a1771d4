"""A CUDA graph has fixed shapes, so the last rows of a batch are often padding, whose values nobody reads."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorsan._analyses.blame.counts import link_of
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import ChainLink, Taint
from tensorsan._analyses.blame.verdicts import Verdicts
from tensorsan._render.op_names import op_name
from tensorsan._trace.values import NEGINF, TensorCensus


def note_crossing(op: ShadowOp, output: Shadow, taints: Sequence[Taint]) -> None:
    """Make the op a link of the chain if it takes bad values into rows that had none."""
    # A mask is bad by design, and says nothing of which rows are real.
    bad = [value for value in op.inputs if value.bad and value.kinds != NEGINF]
    if op.when.phase != "forward" or not bad or output.kinds == NEGINF:
        return
    crossing = _crossing(bad, output)
    spreads = not op.rule.elementwise and all(output.bad * each.size > each.bad * output.size for each in bad)
    for taint in taints:
        turned_here = bool(taint.turns) and not taint.passed
        if taint.crossed or taint.kinds == NEGINF or not (taint.passed or turned_here):
            continue
        if crossing and turned_here:
            taint.turns = (*taint.turns[:-1], (link_of(op, output, crossing), taint.turns[-1][1]))
        elif crossing:
            taint.turn(link_of(op, output, crossing))
        elif spreads and not taint.turns:
            taint.turn(link_of(op, output, f"spreads it to {output.bad:,} of {output.size:,} values"))
        taint.crossed = crossing is not None


def excuses(verdicts: Verdicts, taint: Taint, choice: ChainLink) -> bool:
    """A graph chooses for every row. Which of the choices the program uses is not known, so it gets a warning."""
    met, born = choice.census, taint.birth.link.census
    # An op may have put the heads of an attention before the rows.
    same_rows = born.is_bad_only_at_the_end and _share(met) <= _share(born)
    if taint.crossed or not (choice.when.replayed and (met.is_bad_only_at_the_end or same_rows)):
        return False
    verdicts.handled(
        taint, f"reached {op_name(choice.op)} in a CUDA graph, but only in the last rows, which may be padding"
    )
    return True


def _crossing(bad: list[Shadow], output: Shadow) -> str | None:
    rows = [_first_bad_row(value) for value in bad]
    if not min(rows):
        return None
    first, batch = min(rows), bad[rows.index(min(rows))].shape[0]
    source = f"row {first}" if first == batch - 1 else f"rows {first} to {batch - 1}"
    if output.bad == output.size:
        return f"carries it from {source} into a result for all rows"
    if output.counts.first_bad >= 0 and output.shape[0] == batch and (row := _first_bad_row(output)) < first:
        return f"carries it from {source} into row {row}"
    return None


def _first_bad_row(value: Shadow) -> int:
    return (value.census().first_bad or (0,))[0]


def _share(census: TensorCensus) -> float:
    return census.counts.bad / max(math.prod(census.shape), 1)
