"""What the counts of an op's tensors tell of where its bad values came from, without a look at the elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorsan._analyses.blame import causes
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import ChainLink, Intent, Taint, merge_key
from tensorsan._census import Counts
from tensorsan._trace.ops import Role
from tensorsan._trace.thresholds import MOST_ORIGINS
from tensorsan._trace.values import INF, NAN, NEGINF, POSINF

MOVERS = (Role.COPY, Role.MOVE)
_SCALED_SUMS = "mean", "mse_loss", "smooth_l1_loss", "huber_loss"


def counts_suffice(op: ShadowOp, output: Shadow) -> bool:
    """Whether following the elements could not change the answer. That is so for most ops, and for masks."""
    sources, rule = sources_of(op), op.rule
    if not sources:
        return True
    writes = scalar_kinds(op.scalars)
    only_moves = rule.role in MOVERS and not rule.casts
    # It does not matter which of two masks an element has, but a division by zero is blamed where it was born.
    intents = {taint.birth.intent for taint in sources}
    if (min(intents) > Intent.PLAUSIBLE or intents == {Intent.PLAUSIBLE}) and not any(
        taint.reportable for taint in sources
    ):
        return only_moves or _produces_nothing(op, output)
    if all(taint.birth.reported for taint in sources) and output.bad == output.size:
        return True
    if writes or len({merge_key(taint) for taint in sources}) > 1:
        return False
    bad = [value for value in op.inputs if value.taints]
    if only_moves or _produces_nothing(op, output) or all(value.counts.nan == value.size for value in bad):
        return True
    return rule.elementwise and len(bad) == 1 and output.kinds == NAN and _same_damage(bad[0], output)


def _produces_nothing(op: ShadowOp, output: Shadow) -> bool:
    """Whether the counts and magnitudes show that the op has only passed bad values on, as what they were."""
    assert output.format is not None
    rule, floats = op.rule, [value for value in op.inputs if value.format]
    kinds = kinds_of(sources_of(op))
    if output.kinds & ~kinds or (output.kinds & NAN and kinds & INF):
        return False
    keeps_each = rule.elementwise and not (rule.divides or rule.exponential or rule.clamps or rule.saturates)
    # Each bad element of one operand gives a bad one, and they are all that there are.
    if keeps_each and any(value.bad * output.size == output.bad * value.size for value in floats):
        return True
    if rule.domain or rule.exponential or causes.divides_by_tensor(op) or (rule.divides and 0 in op.scalars):
        return False
    if output.kinds == NAN:
        return rule.elementwise or rule.sums or rule.name in _SCALED_SUMS
    sizes = [value.max_abs for value in floats] + [abs(each) for each in op.scalars if math.isfinite(each)]
    if rule.divides:
        return len(op.scalars) == 1 and sizes[0] < output.format.max * abs(op.scalars[0])
    terms = 2 if rule.elementwise else max(value.size for value in floats) / max(output.size, 1) * 2
    return bool(rule.softmax and output.kinds == NEGINF) or (
        math.prod(max(size, 1.0) for size in sizes) * terms < output.format.max
    )


def likely_sources(op: ShadowOp, output: Shadow) -> list[Taint]:
    """A move whose result has just the counts of one operand most likely took its values from that one."""
    twins = [value for value in op.inputs if value.taints and _same_damage(value, output)]
    values = twins if twins and op.rule.role in MOVERS else op.inputs
    return [taint for value in values for taint in value.taints]


def with_rivals(op: ShadowOp, output: Shadow, taints: tuple[Taint, ...]) -> tuple[Taint, ...]:
    """Counts cannot tell whose values an op left out, nor show a new NaN beside an inherited one."""
    rule, sources = op.rule, sources_of(op)
    if not (taints and taints[0].reportable and sources) or taints[0].birth.reported:
        return taints
    first = taints[0]
    others = [each for each in (*taints[1:], *sources) if each.reportable or each.kinds & first.kinds]
    rivals = [*first.rivals, *(link for each in others for link in (each.birth.link, *each.rivals))]
    may_produce = rule.domain or rule.divides or rule.exponential or (rule.softmax and kinds_of(sources) & INF)
    unchanged = rule.elementwise and sum(bool(value.taints) for value in op.inputs) == 1 and not rule.divides
    all_inherited = rule.elementwise and any(value.counts.nan == value.size for value in op.inputs if value.taints)
    if may_produce and op.inspector is None and not all_inherited and not (unchanged and kinds_of(sources) == NAN):
        rivals.append(link_of(op, output))
    distinct = {link.place: link for link in rivals if link.place is not first.birth.link.place}
    first.rivals = tuple(distinct.values())[:MOST_ORIGINS]
    first.unsynced |= any(each.unsynced for each in others) or (bool(first.rivals) and op.inspector is None)
    # Another origin may have been the first suspect when some values were left out.
    first.picked |= any(each.picked for each in others)
    first.picked |= (
        bool(first.rivals)
        and (rule.role is Role.MOVE or rule.role is Role.RECOUNT)
        and (output.bad < bad_in(op) or rule.role is Role.MOVE)
    )
    return taints


def link_of(op: ShadowOp, output: Shadow, what: str = "", role: str = "changed") -> ChainLink:
    return ChainLink(op.name, op.place, op.when, output.census(), what, role)


def bad_in(op: ShadowOp) -> int:
    return sum(value.bad for value in op.inputs)


def sources_of(op: ShadowOp) -> list[Taint]:
    return [taint for value in op.inputs for taint in value.taints]


def kinds_of(taints: Sequence[Taint]) -> int:
    kinds = 0
    for taint in taints:
        kinds |= taint.kinds
    return kinds


def scalar_kinds(scalars: Sequence[float]) -> int:
    kinds = 0
    for scalar in scalars:
        if not math.isfinite(scalar):
            kinds |= NAN if math.isnan(scalar) else POSINF if scalar > 0 else NEGINF
    return kinds


def _same_damage(one: Shadow, other: Shadow) -> bool:
    return one.size == other.size and _damage(one.counts) == _damage(other.counts)


def _damage(counts: Counts) -> tuple[int, int, int, int]:
    return counts.nan, counts.posinf, counts.neginf, counts.first_bad


def overflows_in_cast(op: ShadowOp, output: Shadow) -> bool:
    assert output.format is not None
    limit = output.format.max
    return any(value.max_abs > limit for value in op.inputs) and output.bad > most_inherited(op, output)


def most_inherited(op: ShadowOp, output: Shadow) -> int:
    """How many of an elementwise op's outputs its operands' bad values can account for."""
    return sum(value.bad * -(-output.size // value.size) for value in op.inputs if value.taints)
