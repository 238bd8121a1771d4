"""Ties each non-finite output of an op to the births that it inherits, or makes the op a birth itself.

Walking back from a symptom would need the whole tape. Carrying the origin forward gives the same answer in bounded
memory.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from tensorsan._origin import absorption, causes, elements, wider
from tensorsan._origin.handling import HandedToNumpy
from tensorsan._origin.inspector import Array
from tensorsan._origin.ledger import Ledger
from tensorsan._origin.ops import COLLECTIVE, NORMALISE_ROWS, OPAQUE, RECOUNT, Role
from tensorsan._origin.strands import Act, Birth, Intent, Strand, merge_key, most_suspect
from tensorsan._origin.tape import DATA, INF, MASKS, NAN, NEGINF, POSINF, Event, Value, Writer, kind_names
from tensorsan._origin.thresholds import MOST_ORIGINS

UNSEEN_WRITE = "no op that the tracer saw wrote it; an extension, a kernel or a NumPy view may have, at any time before"
UNEXPLAINED = (
    "its operands, when last counted, do not explain it; code that the tracer cannot see may have written them"
)
_MOVERS = (Role.COPY, Role.MOVE)


class Blame:
    def __init__(self, ledger: Ledger, handed: HandedToNumpy) -> None:
        self._ledger, self._handed = ledger, handed
        self._position = 0
        """Of the output that is being explained."""
        self._by_elements = False
        self._exact = False
        """Whether its first bad element is known to be one of those being explained."""

    def strands_of(self, event: Event, output: Value) -> tuple[Strand, ...]:
        """Account for every non-finite value in the output: by its elements, or else by its counts."""
        position = event.outputs.index(output)
        output.layout = event.inspector.result_layout(position) if event.inspector else None
        if event.rule.role is Role.RECOUNT:
            strands = most_suspect(self._recounted(event, output))
            _keep_wide_values(event, output)
            return (len(strands) > 1 and elements.recounted(event, strands)) or _with_rivals(event, output, strands)
        self._position, self._exact = position, _counts_suffice(event, output)
        parts = None if self._exact else elements.split(event, position)
        self._by_elements = bool(parts)
        if parts:
            self._exact = True
            strands = elements.tag(output, [self._of_part(event, part) for part in parts])
        else:
            strands = _with_rivals(event, output, most_suspect(self._explained(event, output, _likely(event, output))))
        if any(strand.armed and strand.kinds & INF for strand in strands):
            output.strands = strands
            output.wide = wider.result(event, position) if absorption.true_value_matters(output) else None
        return strands

    def _of_part(self, event: Event, part: elements.Part) -> tuple[Array, Strand]:
        strands = most_suspect(self._explained(event, part.value, part.sources))
        # An operand from a GPU that was not waited for may have no tags.
        untagged = [value for value in event.inputs if value.tags is None and len(value.strands) > 1]
        return part.mask, (_with_rivals(event, part.value, strands) if untagged else strands)[0]

    def _explained(self, event: Event, output: Value, sources: list[Strand]) -> list[Strand]:
        moves = event.rule.role in _MOVERS or event.rule.casts
        return self._moved(event, output, sources) if moves else self._computed(event, output, sources)

    def _moved(self, event: Event, output: Value, sources: list[Strand]) -> list[Strand]:
        assert output.format is not None
        kinds = output.kinds
        written = _scalar_kinds(event.scalars) & kinds
        strands = [strand.onward(strand.kinds & kinds) for strand in sources if strand.kinds & kinds]
        for strand in strands if event.rule.looks_up else ():
            strand.looked_up = True
        if written and not (self._by_elements and strands):
            strands.append(self._sentinel(event, output, written))
        unexplained = kinds & ~_kinds_of(strands)
        if unexplained & NAN and _kinds_of(sources) & INF and not _overflows_in_cast(event, output):
            # A format without Inf turns it into NaN, and so does adding at an index.
            return strands + self._turned_nan(event, output, sources)
        if unexplained or (event.rule.casts and _overflows_in_cast(event, output)):
            strands.append(self._born(event, output, unexplained or kinds & INF or kinds))
        return strands

    def _computed(self, event: Event, output: Value, sources: list[Strand]) -> list[Strand]:
        kinds = output.kinds
        if written := _scalar_kinds(event.scalars) if event.rule.elementwise else 0:
            sources = [*sources, self._sentinel(event, output, written)]
        strands: list[Strand] = []
        born = 0
        if kinds & NAN:
            nans = [strand for strand in sources if strand.kinds & NAN]
            strands += [self._carried(event, output, strand, NAN) for strand in nans]
            if not nans:
                strands += self._turned_nan(event, output, sources)
            elif not any(strand.armed for strand in nans):
                strands += self._turned_nan(event, output, [strand for strand in sources if strand.armed])
            born |= 0 if strands else NAN
        if kinds & INF:
            infs = _infinite_sources(event, sources)
            signed = event.rule.keeps_sign and all(scalar >= 0 for scalar in event.scalars)
            for strand in infs:
                if passed := kinds & INF & (strand.kinds if signed else INF):
                    strands.append(self._carried(event, output, strand, passed))
            born |= kinds & INF & ~_kinds_of(strands)
        if not born and event.rule.elementwise and not written and output.bad > _most_inherited(event, output):
            born = kinds & ~_kinds_of(sources) or kinds
        if born:
            strands.append(self._born(event, output, born))
        return strands

    def _carried(self, event: Event, output: Value, source: Strand, kinds: int) -> Strand:
        """The strand of a value that an op computed with, and passed on as what it was."""
        rule, birth = event.rule, source.birth
        spreads = not rule.elementwise and rule.role is not Role.OPAQUE
        if birth.intent is Intent.SENTINEL and _misuses(event, output, source):
            return self._misuse(event, output, [source], kinds)
        strand = source.onward(kinds)
        strand.computed = True
        strand.learned |= event.learned
        strand.differentiated |= event.differentiated
        strand.rooted |= rule.root or (rule.power and any(0 < abs(power) < 1 for power in event.scalars))
        strand.spread |= spreads
        if rule.role is Role.OPAQUE and birth.cause != "unseen_kernel":
            strand.unseen = event.op
        if birth.intent is Intent.INPUT and not source.computed:
            strand.weight = event.place.parameter_with(source)
        if birth.intent in (Intent.SENTINEL, Intent.IGNORED):
            if strand.use is None and (rule.sums or rule.averages):
                strand.use = _act(event, output)
        elif not strand.armed:
            strand.armed = rule.averages or _arms(event, source, output)
        if strand.armed and event.when.phase != source.last.when.phase and source.last.when.phase != "input":
            strand.turn(_act(event, output, _ENTERS.get(event.when.phase, "passes it on"), "passed"))
        elif strand.armed and spreads and not source.spread and not source.turns and output.bad > _bad(event):
            strand.turn(_act(event, output, f"spreads it to {output.bad:,} of {output.size:,} values"))
        return strand

    def _turned_nan(self, event: Event, output: Value, sources: list[Strand]) -> list[Strand]:
        """The strands of a NaN that was made of the operands' infinities."""
        infs = [strand for strand in sources if strand.kinds & INF]
        if event.rule.softmax and any(strand.kinds & POSINF for strand in infs):
            infs = [strand for strand in infs if strand.kinds & POSINF]
        if not infs:
            return []
        suspects = [strand for strand in infs if strand.armed] or [
            strand for strand in infs if strand.birth.intent < Intent.SENTINEL and not event.rule.softmax
        ]
        if not suspects:
            return [self._misuse(event, output, infs, NAN)]
        strands = []
        for source in suspects:
            strand = source.onward(NAN)
            strand.armed = strand.computed = source.birth.became_nan = True
            if source.birth.intent is Intent.INPUT and not source.computed:
                strand.weight = event.place.parameter_with(source)
            evidence = None if source.birth.reported else self._evidence(event, output)
            strand.turn(_act(event, output, f"{evidence} gives NaN" if evidence else _how_inf_turns(event)))
            strands.append(strand)
        return strands

    def _misuse(self, event: Event, output: Value, sentinels: list[Strand], kinds: int) -> Strand:
        rows = event.rule.softmax or (event.when.derivative and str(event.place.derives).endswith(NORMALISE_ROWS))
        cause = "masked_row" if rows and kinds & NAN else "misused_sentinel"
        if event.rule.role is Role.OPAQUE:
            cause = "unseen_kernel"
        related = tuple(
            strand.birth.act._replace(role="wrote", what=f"wrote the {kind_names(strand.birth.kinds)}")
            for strand in most_suspect(sentinels)
        )
        return self._register(event, output, kinds, cause, Intent.ACCIDENT, related=related)

    def _sentinel(self, event: Event, output: Value, kinds: int) -> Strand:
        # The framework writes a NaN of its own to say that a result or a derivative is undefined.
        if kinds & NAN and (event.when.derivative or event.rule.undefined):
            cause = "singular_derivative" if event.when.derivative else "domain_error"
            return self._register(event, output, kinds, cause, Intent.ACCIDENT)
        # A NaN is a way to mark values, but not a factor or a rate that anyone means.
        if event.setting or (kinds & NAN and event.rule.role is Role.COMPUTE and event.basis == DATA):
            name, place = event.setting or (None, event.place)
            source = Event(event.op, event.rule, place, event.when, event.inputs, event.outputs)
            strand = self._register(source if name else event, output, kinds, "bad_input", Intent.ACCIDENT)
            strand.birth.number = f"A Python or NumPy number that was given to {event.op}"
            if name:
                strand.birth.number = f"The optimizer's {name}, a Python or NumPy number,"
            return strand
        return self._register(event, output, kinds, "misused_sentinel", Intent.SENTINEL)

    def _born(self, event: Event, output: Value, kinds: int) -> Strand:
        assert output.format is not None
        # A divisor may count the values that are not NaN, as in `nanmean`. With none left, those NaNs are to blame.
        counted = [flag.strand for value in event.inputs for flag in value.flags if flag.alarm is not None]
        counted = counted if event.rule.divides else []
        if accidents := [strand for strand in counted if strand.armed and not strand.birth.missing]:
            return accidents[0].onward(kinds)
        wide = wider.kind_at(event, self._position, output.counts[7]) if self._exact else None
        cause = causes.cause_of(event, output, kinds, wide)
        intent = Intent.ACCIDENT
        if cause == "division_by_zero" and output.basis != DATA and not kinds & NAN and event.when.phase == "forward":
            intent = Intent.SENTINEL if event.rule.logarithm and output.basis == MASKS else Intent.POLE
        elif cause == "unseen_kernel" and kinds == NEGINF:
            intent = Intent.POLE
        strand = self._register(event, output, kinds, cause, intent, related=causes.upstream(event, cause))
        birth = strand.birth
        if cause == "unknown":
            birth.uncertain, birth.rerun = (None, None) if event.inspector else (UNEXPLAINED, "--sync")
        at_limit = event.rule.symbol in ("+", "-") and any(v.max_abs == output.format.max for v in event.inputs)
        birth.masklike = cause in causes.OVERFLOWS and kinds == NEGINF and (at_limit or output.basis != DATA)
        birth.log_of_zero = kinds == NEGINF and ((birth.masklike and at_limit) or event.rule.logarithm)
        birth.missing = bool(counted)
        return strand

    def _register(
        self, event: Event, output: Value, kinds: int, cause: str, intent: Intent, related: tuple[Act, ...] = ()
    ) -> Strand:
        birth = Birth(_act(event, output, role="born"), event.rule, cause, intent, kinds, related=related)
        birth.rerun = event.rerun
        self._ledger.enter(birth)
        if birth.intent is not Intent.SENTINEL:
            birth.operands = tuple(value.sample() for value in event.inputs if value.format)[:8]
            birth.evidence = self._evidence(event, output)
            if event.inspector and birth.intent is not Intent.IGNORED:
                birth.damage = event.inspector.damage(self._position)
        armed = birth.intent is Intent.ACCIDENT
        return Strand(birth, kinds, armed, learned=event.learned, differentiated=event.differentiated)

    def _evidence(self, event: Event, output: Value) -> str | None:
        index = output.sample().first_bad
        if event.inspector is None or index is None or not self._exact:
            return None
        return event.inspector.evidence(self._position, index)

    def _recounted(self, event: Event, output: Value) -> list[Strand]:
        """Explain a fresh census by the newest records of that memory, and what is left over by its writer."""
        kinds = output.kinds
        nans, infs = output.counts[0], output.counts[1] + output.counts[2]
        strands: list[Strand] = []
        for record in event.inputs:
            wanted = (NAN if nans > 0 else 0) | (INF if infs > 0 else 0)
            for source in record.strands:
                if source.kinds & wanted:
                    # A view that negates or conjugates shows the other sign.
                    signs = source.kinds & kinds & INF or (kinds & INF if source.kinds & INF else 0)
                    strands.append(dataclasses.replace(source, kinds=source.kinds & kinds & NAN | signs))
            nans -= record.counts[0]
            infs -= record.counts[1] + record.counts[2]
        left = kinds & ~_kinds_of(strands)
        if event.writer is not None:
            left |= (NAN if nans > 0 else 0) | (kinds & INF if infs > 0 else 0)
        if left:
            writer = event.writer or Writer(
                "an unseen write", event.place, event.when, "unseen_kernel", (), UNSEEN_WRITE
            )
            strands += self._written(writer, output, left)
        return strands

    def _written(self, writer: Writer, output: Value, kinds: int) -> list[Strand]:
        if writer.of_nan and kinds & NAN:
            writer = writer.of_nan
        rule = COLLECTIVE if writer.remote else OPAQUE if writer.cause == "unseen_kernel" else RECOUNT
        event = Event(writer.op, rule, writer.place, writer.when, writer.inputs, [output])
        event.rerun = writer.rerun
        sources = _sources(event)
        if writer.cause == "bad_input" and not writer.remote and not sources and self._handed.open:
            return [dataclasses.replace(harm.strand, kinds=kinds) for harm in self._handed.take_back()]
        if inherited := [strand for strand in sources if strand.armed]:
            return self._computed(event, output, inherited)
        if not kinds & ~_kinds_of(sources):
            return [strand.onward(strand.kinds & kinds) for strand in sources if strand.kinds & kinds]
        may_be_mask = rule is OPAQUE and kinds == NEGINF
        intent = _WRITERS_INTENT.get(writer.cause, Intent.POLE if may_be_mask else Intent.ACCIDENT)
        self._position = 0
        strand = self._register(event, output, kinds, writer.cause, intent)
        strand.birth.uncertain = writer.uncertain
        is_bound = writer.python_numbers and not kinds & NAN
        strand.birth.masklike = is_bound or (writer.cause == "cast_overflow" and kinds == NEGINF)
        return [strand]


_WRITERS_INTENT = {"bad_input": Intent.INPUT, "misused_sentinel": Intent.SENTINEL}
_ENTERS = {
    "backward": "it enters the gradients",
    "optimizer": "the optimizer applies it",
    "forward": "it is used after the backward pass",
}


def _act(event: Event, output: Value, what: str = "", role: str = "changed") -> Act:
    return Act(event.op, event.place, event.when, output.sample(), what, role)


def _counts_suffice(event: Event, output: Value) -> bool:
    """Whether following the elements could not change the answer. That is so for most ops, and for masks."""
    sources, rule = _sources(event), event.rule
    if not sources:
        return True
    writes = _scalar_kinds(event.scalars)
    only_moves = rule.role in _MOVERS and not rule.casts
    if all(strand.birth.intent >= Intent.POLE and not strand.armed for strand in sources):
        spreads_mask = not rule.elementwise and output.kinds == _kinds_of(sources) == NEGINF
        no_more = rule.elementwise and output.bad <= _most_inherited(event, output) and not rule.divides
        return only_moves or spreads_mask or (no_more and not output.kinds & ~_kinds_of(sources))
    if all(strand.birth.reported for strand in sources) and output.bad == output.size:
        return True
    if writes or len({merge_key(strand) for strand in sources}) > 1:
        return False
    bad = [value for value in event.inputs if value.strands]
    if only_moves or all(value.counts[0] == value.size for value in bad):
        return True
    return rule.elementwise and len(bad) == 1 and output.kinds == NAN and _same_damage(bad[0], output)


def _likely(event: Event, output: Value) -> list[Strand]:
    """A move whose result has just the counts of one operand most likely took its values from that one."""
    twins = [value for value in event.inputs if value.strands and _same_damage(value, output)]
    values = twins if twins and event.rule.role in _MOVERS else event.inputs
    return [strand for value in values for strand in value.strands]


def _with_rivals(event: Event, output: Value, strands: tuple[Strand, ...]) -> tuple[Strand, ...]:
    """Counts cannot tell whose values an op left out, nor show a new NaN beside an inherited one."""
    rule, sources = event.rule, _sources(event)
    if not (strands and strands[0].armed and sources) or strands[0].birth.reported:
        return strands
    first = strands[0]
    others = [each for each in (*strands[1:], *sources) if each.armed or each.kinds & first.kinds]
    rivals = [*first.rivals, *(act for each in others for act in (each.birth.act, *each.rivals))]
    may_produce = rule.domain or rule.divides or rule.steep or (rule.softmax and _kinds_of(sources) & INF)
    unchanged = rule.elementwise and sum(bool(value.strands) for value in event.inputs) == 1 and not rule.divides
    if may_produce and event.inspector is None and not (unchanged and _kinds_of(sources) == NAN):
        rivals.append(_act(event, output))
    distinct = {act.place: act for act in rivals if act.place is not first.birth.act.place}
    first.rivals = tuple(distinct.values())[:MOST_ORIGINS]
    first.picked |= (
        bool(first.rivals)
        and (rule.role is Role.MOVE or rule.role is Role.RECOUNT)
        and (output.bad < _bad(event) or rule.role is Role.MOVE)
    )
    return strands


def _keep_wide_values(event: Event, output: Value) -> None:
    """A recount of memory that one op has written holds that op's overflow."""
    record = event.inputs[0] if len(event.inputs) == 1 else None
    if record and record.wide is not None and record.format is output.format and output.layout:
        output.wide = elements.as_seen_by(record.wide, record, output.layout, output.layout.shape)


def _bad(event: Event) -> int:
    return sum(value.bad for value in event.inputs)


def _sources(event: Event) -> list[Strand]:
    return [strand for value in event.inputs for strand in value.strands]


def _kinds_of(strands: Sequence[Strand]) -> int:
    kinds = 0
    for strand in strands:
        kinds |= strand.kinds
    return kinds


def _scalar_kinds(scalars: Sequence[float]) -> int:
    kinds = 0
    for scalar in scalars:
        if not math.isfinite(scalar):
            kinds |= NAN if math.isnan(scalar) else POSINF if scalar > 0 else NEGINF
    return kinds


def _same_damage(one: Value, other: Value) -> bool:
    return one.size == other.size and one.counts[:3] == other.counts[:3] and one.counts[7] == other.counts[7]


def _overflows_in_cast(event: Event, output: Value) -> bool:
    assert output.format is not None
    limit = output.format.max
    return any(value.max_abs > limit for value in event.inputs) and output.bad > _most_inherited(event, output)


def _most_inherited(event: Event, output: Value) -> int:
    """How many of an elementwise op's outputs its operands' bad values can account for."""
    return sum(value.bad * -(-output.size // value.size) for value in event.inputs if value.strands)


def _infinite_sources(event: Event, sources: list[Strand]) -> list[Strand]:
    if causes.divides_by_tensor(event):
        # An infinite divisor gives zero.
        divisor = {id(strand) for strand in event.inputs[-1].strands}
        sources = [strand for strand in sources if id(strand) not in divisor]
    return [strand for strand in sources if strand.kinds & INF]


def _arms(event: Event, source: Strand, output: Value) -> bool:
    """Whether computing with an input or a pole is an accident. A -Inf may be a mask, a lone Inf a "best so far"."""
    birth = source.birth
    # No mask or bound survives a layer's weights, which give it either sign.
    if birth.intent is Intent.INPUT and event.learned and not event.rule.elementwise and output.kinds & ~source.kinds:
        return True
    if not source.kinds & NAN and (source.kinds == NEGINF or birth.kinds == NEGINF or birth.masklike):
        return False
    if birth.intent is Intent.INPUT:
        return bool(source.kinds & NAN) or math.prod(birth.act.sample.shape) > 1
    return not birth.rule.logarithm and output.basis == DATA


def _misuses(event: Event, output: Value, sentinel: Strand) -> bool:
    """Whether the op let a sentinel destroy real values, and did not just pass it on."""
    rule = event.rule
    if not sentinel.kinds & NAN:
        return rule.averages and any(value.bad < value.size for value in event.inputs if value.strands)
    if event.learned or event.when.phase != "forward":
        return True
    spreads = not rule.elementwise and rule.role is not Role.OPAQUE
    return spreads and any(value.bad < value.size for value in event.inputs if value.format)


def _how_inf_turns(event: Event) -> str:
    sums = {"*": "Inf * 0", "/": "Inf / Inf", "+": "Inf - Inf", "-": "Inf - Inf"}
    return f"{sums[event.rule.symbol]} = NaN" if event.rule.symbol in sums else "Inf becomes NaN"
