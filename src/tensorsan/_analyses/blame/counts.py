"""What the counts of an op's tensors tell of where its bad values came from, without a look at the elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorsan._analyses.blame import causes
from tensorsan._analyses.blame.taints import ChainLink, Intent, Taint, merge_key
from tensorsan._trace.ops import Role
from tensorsan._trace.thresholds import MOST_ORIGINS
from tensorsan._trace.values import INF, NAN, NEGINF, POSINF, Event, Value

MOVERS = (Role.COPY, Role.MOVE)


def counts_suffice(event: Event, output: Value) -> bool:
    """Whether following the elements could not change the answer. That is so for most ops, and for masks."""
    sources, rule = sources_of(event), event.rule
    if not sources:
        return True
    writes = scalar_kinds(event.scalars)
    only_moves = rule.role in MOVERS and not rule.casts
    # It does not matter which of two masks an element has, but a division by zero is blamed where it was born.
    intents = {taint.birth.intent for taint in sources}
    if (min(intents) > Intent.POLE or intents == {Intent.POLE}) and not any(taint.reportable for taint in sources):
        return only_moves or _bears_nothing(event, output)
    if all(taint.birth.reported for taint in sources) and output.bad == output.size:
        return True
    if writes or len({merge_key(taint) for taint in sources}) > 1:
        return False
    bad = [value for value in event.inputs if value.taints]
    if only_moves or _bears_nothing(event, output) or all(value.counts[0] == value.size for value in bad):
        return True
    return rule.elementwise and len(bad) == 1 and output.kinds == NAN and _same_damage(bad[0], output)


def _bears_nothing(event: Event, output: Value) -> bool:
    """Whether the counts and magnitudes show that the op has only passed bad values on, as what they were."""
    assert output.format is not None
    rule, floats = event.rule, [value for value in event.inputs if value.format]
    kinds = kinds_of(sources_of(event))
    if output.kinds & ~kinds or (output.kinds & NAN and kinds & INF):
        return False
    keeps_each = rule.elementwise and not (rule.divides or rule.exponential or rule.clamps or rule.saturates)
    # Each bad element of one operand gives a bad one, and they are all that there are.
    if keeps_each and any(value.bad * output.size == output.bad * value.size for value in floats):
        return True
    if rule.domain or rule.exponential or causes.divides_by_tensor(event) or (rule.divides and 0 in event.scalars):
        return False
    if output.kinds == NAN:
        return rule.elementwise or rule.sums or rule.name == "mse_loss"
    sizes = [value.max_abs for value in floats] + [abs(each) for each in event.scalars if math.isfinite(each)]
    if rule.divides:
        return len(event.scalars) == 1 and sizes[0] < output.format.max * abs(event.scalars[0])
    terms = 2 if rule.elementwise else max(value.size for value in floats) / max(output.size, 1) * 2
    return bool(rule.softmax and output.kinds == NEGINF) or (
        math.prod(max(size, 1.0) for size in sizes) * terms < output.format.max
    )


def likely_sources(event: Event, output: Value) -> list[Taint]:
    """A move whose result has just the counts of one operand most likely took its values from that one."""
    twins = [value for value in event.inputs if value.taints and _same_damage(value, output)]
    values = twins if twins and event.rule.role in MOVERS else event.inputs
    return [taint for value in values for taint in value.taints]


def with_rivals(event: Event, output: Value, taints: tuple[Taint, ...]) -> tuple[Taint, ...]:
    """Counts cannot tell whose values an op left out, nor show a new NaN beside an inherited one."""
    rule, sources = event.rule, sources_of(event)
    if not (taints and taints[0].reportable and sources) or taints[0].birth.reported:
        return taints
    first = taints[0]
    others = [each for each in (*taints[1:], *sources) if each.reportable or each.kinds & first.kinds]
    rivals = [*first.rivals, *(act for each in others for act in (each.birth.act, *each.rivals))]
    may_produce = rule.domain or rule.divides or rule.exponential or (rule.softmax and kinds_of(sources) & INF)
    unchanged = rule.elementwise and sum(bool(value.taints) for value in event.inputs) == 1 and not rule.divides
    if may_produce and event.inspector is None and not (unchanged and kinds_of(sources) == NAN):
        rivals.append(link_of(event, output))
    distinct = {act.place: act for act in rivals if act.place is not first.birth.act.place}
    first.rivals = tuple(distinct.values())[:MOST_ORIGINS]
    first.picked |= (
        bool(first.rivals)
        and (rule.role is Role.MOVE or rule.role is Role.RECOUNT)
        and (output.bad < bad_in(event) or rule.role is Role.MOVE)
    )
    return taints


def link_of(event: Event, output: Value, what: str = "", role: str = "changed") -> ChainLink:
    return ChainLink(event.op, event.place, event.when, output.sample(), what, role)


def bad_in(event: Event) -> int:
    return sum(value.bad for value in event.inputs)


def sources_of(event: Event) -> list[Taint]:
    return [taint for value in event.inputs for taint in value.taints]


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


def _same_damage(one: Value, other: Value) -> bool:
    return one.size == other.size and one.counts[:3] == other.counts[:3] and one.counts[7] == other.counts[7]


def overflows_in_cast(event: Event, output: Value) -> bool:
    assert output.format is not None
    limit = output.format.max
    return any(value.max_abs > limit for value in event.inputs) and output.bad > most_inherited(event, output)


def most_inherited(event: Event, output: Value) -> int:
    """How many of an elementwise op's outputs its operands' bad values can account for."""
    return sum(value.bad * -(-output.size // value.size) for value in event.inputs if value.taints)
