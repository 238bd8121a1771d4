"""Ties each non-finite output of an op to the births that it inherits, or makes the op a birth itself.

Walking back from a symptom would need the whole tape. Carrying the origin forward gives the same answer in bounded
memory.
"""

from __future__ import annotations

import dataclasses
import math

from tensorsan._analyses.blame import absorption, causes, elements, wider
from tensorsan._analyses.blame.counts import (
    MOVERS,
    bad_in,
    counts_suffice,
    kinds_of,
    likely_sources,
    link_of,
    most_inherited,
    overflows_in_cast,
    scalar_kinds,
    sources_of,
    with_rivals,
)
from tensorsan._analyses.blame.handling import HandedToNumpy
from tensorsan._analyses.blame.ledger import Ledger
from tensorsan._analyses.blame.taints import Birth, ChainLink, Intent, Taint, most_suspect
from tensorsan._trace.inspector import Array, Inspector
from tensorsan._trace.ops import COLLECTIVE, NORMALISE_ROWS, OPAQUE, RECOUNT, Role
from tensorsan._trace.thresholds import MOST_ELEMENTS
from tensorsan._trace.values import DATA, INF, MASKS, NAN, NEGINF, POSINF, Event, ExternalWrite, Value, kind_names

UNSEEN_WRITE = "no op that the tracer saw wrote it; an extension, a kernel or a NumPy view may have, at any time before"
UNEXPLAINED = (
    "its operands, when last counted, do not explain it; code that the tracer cannot see may have written them"
)


class Blame:
    def __init__(self, ledger: Ledger, handed: HandedToNumpy) -> None:
        self._ledger, self._handed = ledger, handed
        self._position = 0
        """Of the output that is being explained."""
        self._by_elements = False
        self._exact = False
        """Whether its first bad element is known to be one of those being explained."""

    def taints_of(self, event: Event, output: Value) -> tuple[Taint, ...]:
        """Account for every non-finite value in the output: by its elements, or else by its counts."""
        position = event.outputs.index(output)
        output.layout = event.inspector.result_layout(position) if event.inspector else None
        if event.rule.role is Role.RECOUNT:
            taints = most_suspect(self._recounted(event, output))
            _keep_wide_values(event, output)
            return (len(taints) > 1 and elements.recounted(event, taints)) or with_rivals(event, output, taints)
        self._position, self._exact = position, counts_suffice(event, output)
        parts = None if self._exact else elements.split(event, position)
        self._by_elements = bool(parts)
        if parts:
            self._exact = True
            taints = elements.tag(output, [self._of_part(event, part) for part in parts])
        else:
            taints = with_rivals(
                event, output, most_suspect(self._explained(event, output, likely_sources(event, output)))
            )
        if any(taint.reportable and taint.kinds & INF for taint in taints):
            output.taints = taints
            lost = any(value.wide is None and absorption.true_value_matters(value) for value in event.inputs)
            output.wide = wider.result(event, position) if absorption.true_value_matters(output) and not lost else None
        return taints

    def _of_part(self, event: Event, part: elements.Part) -> tuple[Array, Taint]:
        taints = most_suspect(self._explained(event, part.value, part.sources))
        # An operand from a GPU that was not waited for may have no tags.
        untagged = [value for value in event.inputs if value.tags is None and len(value.taints) > 1]
        return part.mask, (with_rivals(event, part.value, taints) if untagged else taints)[0]

    def _explained(self, event: Event, output: Value, sources: list[Taint]) -> list[Taint]:
        moves = event.rule.role in MOVERS or event.rule.casts
        return self._moved(event, output, sources) if moves else self._computed(event, output, sources)

    def _moved(self, event: Event, output: Value, sources: list[Taint]) -> list[Taint]:
        assert output.format is not None
        kinds = output.kinds
        written = scalar_kinds(event.scalars) & kinds
        taints = [taint.onward(taint.kinds & kinds) for taint in sources if taint.kinds & kinds]
        for taint in taints if event.rule.looks_up else ():
            taint.looked_up = True
        if written and not (self._by_elements and taints):
            taints.append(self._sentinel(event, output, written))
        unexplained = kinds & ~kinds_of(taints)
        if unexplained & NAN and kinds_of(sources) & INF and not overflows_in_cast(event, output):
            # A format without Inf turns it into NaN, and so does adding at an index.
            return taints + self._turned_nan(event, output, sources)
        if unexplained or (event.rule.casts and overflows_in_cast(event, output)):
            taints.append(self._born(event, output, unexplained or kinds & INF or kinds))
        return taints

    def _computed(self, event: Event, output: Value, sources: list[Taint]) -> list[Taint]:
        kinds = output.kinds
        if written := scalar_kinds(event.scalars) if event.rule.elementwise else 0:
            sources = [*sources, self._sentinel(event, output, written)]
        taints: list[Taint] = []
        born = 0
        if kinds & NAN:
            nans = [taint for taint in sources if taint.kinds & NAN]
            taints += [self._carried(event, output, taint, NAN) for taint in nans]
            if not nans:
                taints += self._turned_nan(event, output, sources)
            elif not any(taint.reportable for taint in nans):
                taints += self._turned_nan(event, output, [taint for taint in sources if taint.reportable])
            born |= 0 if taints else NAN
        if kinds & INF:
            infs = _infinite_sources(event, sources)
            signed = event.rule.keeps_sign and all(scalar >= 0 for scalar in event.scalars)
            for taint in infs:
                if passed := kinds & INF & (taint.kinds if signed else INF):
                    taints.append(self._carried(event, output, taint, passed))
            born |= kinds & INF & ~kinds_of(taints)
        if not born and event.rule.elementwise and not written and output.bad > most_inherited(event, output):
            born = kinds & ~kinds_of(sources) or kinds
        if born:
            taints.append(self._born(event, output, born))
        return taints

    def _carried(self, event: Event, output: Value, source: Taint, kinds: int) -> Taint:
        """The taint of a value that an op computed with, and passed on as what it was."""
        rule, birth = event.rule, source.birth
        spreads = not rule.elementwise and rule.role is not Role.OPAQUE
        if birth.intent is Intent.SENTINEL and _misuses(event, output, source):
            return self._misuse(event, output, [source], kinds)
        taint = source.onward(kinds)
        taint.computed = True
        # Frozen weights take no gradient, and are a model's all the same.
        taint.learned |= event.learned or (spreads and not source.learned and _is_layer(event, source))
        taint.differentiated |= event.differentiated
        taint.rooted |= rule.root or (rule.power and any(0 < abs(power) < 1 for power in event.scalars))
        taint.spread |= spreads
        if rule.role is Role.OPAQUE and birth.cause != "unseen_kernel":
            taint.unseen = event.op
        if birth.intent is Intent.INPUT and not source.computed:
            taint.weight = event.place.parameter_with(source)
        if birth.intent in (Intent.SENTINEL, Intent.IGNORED):
            if taint.use is None and (rule.sums or rule.averages):
                taint.use = link_of(event, output)
        elif not taint.reportable:
            taint.reportable = rule.averages or _arms(event, source, output)
        if taint.reportable and event.when.phase != source.last.when.phase and source.last.when.phase != "input":
            taint.turn(link_of(event, output, _ENTERS.get(event.when.phase, "passes it on"), "passed"))
        elif taint.reportable and spreads and not source.spread and not source.turns and output.bad > bad_in(event):
            taint.turn(link_of(event, output, f"spreads it to {output.bad:,} of {output.size:,} values"))
        return taint

    def _turned_nan(self, event: Event, output: Value, sources: list[Taint]) -> list[Taint]:
        """The taints of a NaN that was made of the operands' infinities."""
        infs = [taint for taint in sources if taint.kinds & INF]
        if event.rule.softmax and any(taint.kinds & POSINF for taint in infs):
            infs = [taint for taint in infs if taint.kinds & POSINF]
        if not infs:
            return []
        suspects = [taint for taint in infs if taint.reportable] or [
            taint for taint in infs if taint.birth.intent < Intent.SENTINEL and not event.rule.softmax
        ]
        if not suspects:
            return [self._misuse(event, output, infs, NAN)]
        taints = []
        for source in suspects:
            taint = source.onward(NAN)
            taint.reportable = taint.computed = source.birth.became_nan = True
            if source.birth.intent is Intent.INPUT and not source.computed:
                taint.weight = event.place.parameter_with(source)
            evidence = None if source.birth.reported else self._evidence(event, output)
            taint.turn(link_of(event, output, f"{evidence} gives NaN" if evidence else _how_inf_turns(event)))
            taints.append(taint)
        return taints

    def _misuse(self, event: Event, output: Value, sentinels: list[Taint], kinds: int) -> Taint:
        rows = event.rule.softmax or (event.when.derivative and str(event.place.derives).endswith(NORMALISE_ROWS))
        cause = "masked_row" if rows and kinds & NAN else "misused_sentinel"
        if event.rule.role is Role.OPAQUE:
            cause = "unseen_kernel"
        related = tuple(
            taint.birth.act._replace(role="wrote", what=f"wrote the {kind_names(taint.birth.kinds)}")
            for taint in most_suspect(sentinels)
        )
        return self._register(event, output, kinds, cause, Intent.ACCIDENT, related=related)

    def _sentinel(self, event: Event, output: Value, kinds: int) -> Taint:
        # The framework writes a NaN of its own to say that a result or a derivative is undefined.
        if kinds & NAN and (event.when.derivative or event.rule.undefined):
            cause = "singular_derivative" if event.when.derivative else "domain_error"
            return self._register(event, output, kinds, cause, Intent.ACCIDENT)
        # A NaN is a way to mark values, but not a factor or a rate that anyone means.
        computes = event.rule.role is Role.COMPUTE or (event.rule.clamps and not event.rule.scrubs)
        if event.setting or (kinds & NAN and computes and event.basis == DATA):
            name, place = event.setting or (None, event.place)
            source = Event(event.op, event.rule, place, event.when, event.inputs, event.outputs)
            taint = self._register(source if name else event, output, kinds, "bad_input", Intent.ACCIDENT)
            taint.birth.number = f"A Python or NumPy number that was given to {event.op}"
            if name:
                taint.birth.number = f"The optimizer's {name}, a Python or NumPy number,"
            return taint
        return self._register(event, output, kinds, "misused_sentinel", Intent.SENTINEL)

    def _born(self, event: Event, output: Value, kinds: int) -> Taint:
        assert output.format is not None
        # A divisor may count the values that are not NaN, as in `nanmean`. With none left, those NaNs are to blame.
        counted = [flag.taint for value in event.inputs for flag in value.flags if flag.alarm is not None]
        counted = counted if event.rule.divides else []
        if accidents := [taint for taint in counted if taint.reportable and not taint.birth.missing]:
            return accidents[0].onward(kinds)
        wide = wider.kind_at(event, self._position, output.counts[7]) if self._exact else None
        cause = causes.cause_of(event, output, kinds, wide)
        intent = Intent.ACCIDENT
        if cause == "division_by_zero" and output.basis != DATA and not kinds & NAN and event.when.phase == "forward":
            intent = Intent.SENTINEL if event.rule.logarithm and output.basis == MASKS else Intent.POLE
        elif cause == "unseen_kernel" and kinds == NEGINF:
            intent = Intent.POLE
        taint = self._register(event, output, kinds, cause, intent, related=causes.upstream(event, cause))
        birth = taint.birth
        if cause == "unknown":
            birth.uncertain, birth.rerun = (None, None) if event.inspector else (UNEXPLAINED, "--sync")
        at_limit = event.rule.symbol in ("+", "-") and any(v.max_abs == output.format.max for v in event.inputs)
        birth.masklike = cause in causes.OVERFLOWS and kinds == NEGINF and (at_limit or output.basis != DATA)
        birth.log_of_zero = kinds == NEGINF and ((birth.masklike and at_limit) or event.rule.logarithm)
        birth.missing = bool(counted)
        return taint

    def _register(
        self, event: Event, output: Value, kinds: int, cause: str, intent: Intent, related: tuple[ChainLink, ...] = ()
    ) -> Taint:
        birth = Birth(link_of(event, output, role="born"), event.rule, cause, intent, kinds, related=related)
        birth.rerun = event.rerun
        self._ledger.enter(birth)
        if birth.intent is not Intent.SENTINEL:
            birth.operands = tuple(value.sample() for value in event.inputs if value.format)[:8]
            birth.evidence = self._evidence(event, output)
            if event.inspector and birth.intent is not Intent.IGNORED:
                birth.damage = event.inspector.damage(self._position)
        reportable = birth.intent is Intent.ACCIDENT
        return Taint(birth, kinds, reportable, learned=event.learned, differentiated=event.differentiated)

    def _evidence(self, event: Event, output: Value) -> str | None:
        index = output.sample().first_bad
        if event.inspector is None or index is None or not self._exact:
            return None
        return event.inspector.evidence(self._position, index)

    def _recounted(self, event: Event, output: Value) -> list[Taint]:
        """Explain a fresh census by the newest records of that memory, and what is left over by its writer."""
        kinds = output.kinds
        nans, infs = output.counts[0], output.counts[1] + output.counts[2]
        taints: list[Taint] = []
        for record in event.inputs:
            wanted = (NAN if nans > 0 else 0) | (INF if infs > 0 else 0)
            for source in record.taints:
                if source.kinds & wanted:
                    # A view that negates or conjugates shows the other sign.
                    signs = source.kinds & kinds & INF or (kinds & INF if source.kinds & INF else 0)
                    taints.append(dataclasses.replace(source, kinds=source.kinds & kinds & NAN | signs))
            nans -= record.counts[0]
            infs -= record.counts[1] + record.counts[2]
        left = kinds & ~kinds_of(taints)
        if event.writer is not None:
            left |= (NAN if nans > 0 else 0) | (kinds & INF if infs > 0 else 0)
        if left:
            writer = event.writer or ExternalWrite(
                "an unseen write", event.place, event.when, "unseen_kernel", (), UNSEEN_WRITE
            )
            taints += self._written(writer, output, left, event.inspector)
        return taints

    def _written(self, writer: ExternalWrite, output: Value, kinds: int, inspector: Inspector | None) -> list[Taint]:
        if writer.of_nan and kinds & NAN:
            writer = writer.of_nan
        rule = COLLECTIVE if writer.remote else OPAQUE if writer.cause == "unseen_kernel" else RECOUNT
        event = Event(writer.op, rule, writer.place, writer.when, writer.inputs, [output])
        event.rerun = writer.rerun
        sources = sources_of(event)
        if writer.cause == "bad_input" and not writer.remote and not sources and self._handed.open:
            numbers = inspector.result(0) if inspector and output.size <= MOST_ELEMENTS else None
            if returned := self._handed.returned(output, numbers):
                return [dataclasses.replace(harm.taint, kinds=kinds) for harm in returned]
        if inherited := [taint for taint in sources if taint.reportable]:
            return self._computed(event, output, inherited)
        if not kinds & ~kinds_of(sources):
            return [taint.onward(taint.kinds & kinds) for taint in sources if taint.kinds & kinds]
        may_be_mask = rule is OPAQUE and kinds == NEGINF
        intent = _WRITERS_INTENT.get(writer.cause, Intent.POLE if may_be_mask else Intent.ACCIDENT)
        taint = self._register(event, output, kinds, writer.cause, intent)
        taint.birth.uncertain = writer.uncertain
        is_bound = writer.python_numbers and not kinds & NAN
        taint.birth.masklike = is_bound or (writer.cause == "cast_overflow" and kinds == NEGINF)
        return [taint]


_WRITERS_INTENT = {"bad_input": Intent.INPUT, "misused_sentinel": Intent.SENTINEL}
_ENTERS = {
    "backward": "it enters the gradients",
    "optimizer": "the optimizer applies it",
    "forward": "it is used after the backward pass",
}


def _is_layer(event: Event, source: Taint) -> bool:
    has_weights = any(value.format and value.finite for value in event.inputs)
    return source.reportable and has_weights and event.place.module() is not None


def _keep_wide_values(event: Event, output: Value) -> None:
    """A recount of memory that one op has written holds that op's overflow."""
    record = event.inputs[0] if len(event.inputs) == 1 else None
    if record and record.wide is not None and record.format is output.format and output.layout:
        output.wide = elements.as_seen_by(record.wide, record, output.layout, output.layout.shape)


def _infinite_sources(event: Event, sources: list[Taint]) -> list[Taint]:
    if causes.divides_by_tensor(event):
        # An infinite divisor gives zero.
        divisor = {id(taint) for taint in event.inputs[-1].taints}
        sources = [taint for taint in sources if id(taint) not in divisor]
    return [taint for taint in sources if taint.kinds & INF]


def _arms(event: Event, source: Taint, output: Value) -> bool:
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


def _misuses(event: Event, output: Value, sentinel: Taint) -> bool:
    """Whether the op let a sentinel destroy real values, and did not just pass it on."""
    rule = event.rule
    if not sentinel.kinds & NAN:
        return rule.averages and any(value.bad < value.size for value in event.inputs if value.taints)
    if event.learned or event.when.phase != "forward":
        return True
    if rule.elementwise and output.bad == output.size > 1 and event.basis == DATA:
        return any(value.format and value.finite and value.size > 1 for value in event.inputs)
    spreads = not rule.elementwise and rule.role is not Role.OPAQUE
    return spreads and any(value.bad < value.size for value in event.inputs if value.format)


def _how_inf_turns(event: Event) -> str:
    sums = {"*": "Inf * 0", "/": "Inf / Inf", "+": "Inf - Inf", "-": "Inf - Inf"}
    return f"{sums[event.rule.symbol]} = NaN" if event.rule.symbol in sums else "Inf becomes NaN"
