"""Ties each non-finite output of an op to the births that it inherits, or makes the op a birth itself.

Walking back from a symptom would need the whole tape. Carrying the origin forward gives the same answer in bounded
memory.
"""

from __future__ import annotations

import dataclasses
import math

from tensorsan._analyses.blame import absorption, causes, clues, elements, padding, wider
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
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp, Shadows
from tensorsan._analyses.blame.taints import Birth, ChainLink, Intent, Taint, most_suspect
from tensorsan._trace.input_records import MISSING
from tensorsan._trace.inspector import Array, Inspector
from tensorsan._trace.ops import COLLECTIVE, NORMALISE_ROWS, OPAQUE, RECOUNT, Role
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.thresholds import MOST_ELEMENTS
from tensorsan._trace.values import DATA, INF, MASKS, NAN, NEGINF, POSINF, kind_names

UNSEEN_WRITE = "no op that the tracer saw wrote it; an extension, a kernel or a NumPy view may have, at any time before"
UNEXPLAINED = (
    "its operands, when last counted, do not explain it; code that the tracer cannot see may have written them"
)


class Attribution:
    """Accounts for every non-finite value in one output of an op: by its elements, or else by its counts."""

    def __init__(self, ledger: Ledger, handed: HandedToNumpy, shadows: Shadows, op: ShadowOp, position: int) -> None:
        self._shadows = shadows
        self._ledger, self._handed, self._op, self._position = ledger, handed, op, position
        output = op.outputs[position]
        output.layout = op.inspector.result_layout(position) if op.inspector else None
        by_counts = op.rule.role is Role.RECOUNT or counts_suffice(op, output)
        self._parts = None if by_counts else elements.split(op, position)
        self._exact = bool(self._parts) or (by_counts and op.rule.role is not Role.RECOUNT)
        """Whether the first bad element of a census is known to be one of those being explained."""

    def taints(self) -> tuple[Taint, ...]:
        op, output = self._op, self._op.outputs[self._position]
        if op.rule.role is Role.RECOUNT:
            taints = most_suspect(self._recounted(op, output))
            _keep_wide_values(op, output)
            return (len(taints) > 1 and elements.recounted(op, taints)) or with_rivals(op, output, taints)
        if self._parts:
            taints = elements.tag(output, [self._of_part(op, part) for part in self._parts])
        else:
            taints = with_rivals(op, output, most_suspect(self._explained(op, output, likely_sources(op, output))))
        if op.when.replayed:
            padding.note_crossing(op, output, taints)
        if any(taint.reportable and taint.kinds & INF for taint in taints):
            output.taints = taints
            lost = any(value.wide is None and absorption.true_value_matters(value) for value in op.inputs)
            output.wide = (
                wider.result(op, self._position) if absorption.true_value_matters(output) and not lost else None
            )
        return taints

    def _of_part(self, op: ShadowOp, part: elements.Part) -> tuple[Array, Taint]:
        taints = most_suspect(self._explained(op, part.value, part.sources))
        # An operand from a GPU that was not waited for may have no tags.
        untagged = [value for value in op.inputs if value.tags is None and len(value.taints) > 1]
        return part.mask, (with_rivals(op, part.value, taints) if untagged else taints)[0]

    def _explained(self, op: ShadowOp, output: Shadow, sources: list[Taint]) -> list[Taint]:
        moves = op.rule.role in MOVERS or op.rule.casts
        return self._moved(op, output, sources) if moves else self._computed(op, output, sources)

    def _moved(self, op: ShadowOp, output: Shadow, sources: list[Taint]) -> list[Taint]:
        assert output.format is not None
        kinds = output.kinds
        written = scalar_kinds(op.scalars) & kinds
        taints = [taint.onward(taint.kinds & kinds) for taint in sources if taint.kinds & kinds]
        taints = [self._as_mark(op, output, taint) if _is_stored_back(op, taint) else taint for taint in taints]
        for taint in taints if op.rule.looks_up else ():
            taint.looked_up = True
        if written and not (self._parts and taints):
            taints.append(self._sentinel(op, output, written))
        unexplained = kinds & ~kinds_of(taints)
        if unexplained & NAN and kinds_of(sources) & INF and not overflows_in_cast(op, output):
            # A format without Inf turns it into NaN, and so does adding at an index.
            return taints + self._turned_nan(op, output, sources)
        if unexplained or (op.rule.casts and overflows_in_cast(op, output)):
            taints.append(self._born(op, output, unexplained or kinds & INF or kinds))
        return taints

    def _as_mark(self, op: ShadowOp, output: Shadow, taint: Taint) -> Taint:
        """`x[m] *= nan` marks values, but `x[m] *= rate` looks the same. So it is a sentinel, with a warning."""
        self._ledger.handle(taint.birth, "was stored in the place of chosen elements, which may mark them as missing")
        return self._register(op, output, taint.kinds, "misused_sentinel", Intent.SENTINEL)

    def _computed(self, op: ShadowOp, output: Shadow, sources: list[Taint]) -> list[Taint]:
        kinds = output.kinds
        if written := scalar_kinds(op.scalars) if op.rule.elementwise else 0:
            sources = [*sources, self._sentinel(op, output, written)]
        taints: list[Taint] = []
        born = 0
        if kinds & NAN:
            nans = [taint for taint in sources if taint.kinds & NAN]
            taints += [self._carried(op, output, taint, NAN) for taint in nans]
            if not nans:
                taints += self._turned_nan(op, output, sources)
            elif not any(taint.reportable for taint in nans):
                taints += self._turned_nan(op, output, [taint for taint in sources if taint.reportable])
            born |= 0 if taints else NAN
        if kinds & INF:
            infs = _infinite_sources(op, sources)
            signed = op.rule.keeps_sign and all(scalar >= 0 for scalar in op.scalars)
            for taint in infs:
                if passed := kinds & INF & (taint.kinds if signed else INF):
                    taints.append(self._carried(op, output, taint, passed))
            born |= kinds & INF & ~kinds_of(taints)
        if not born and op.rule.elementwise and not written and output.bad > most_inherited(op, output):
            born = kinds & ~kinds_of(sources) or kinds
        if born:
            taints.append(self._born(op, output, born))
        return taints

    def _carried(self, op: ShadowOp, output: Shadow, source: Taint, kinds: int) -> Taint:
        """The taint of a value that an op computed with, and passed on as what it was."""
        rule, birth = op.rule, source.birth
        spreads = not rule.elementwise and rule.role is not Role.OPAQUE
        if birth.intent is Intent.SENTINEL and _misuses(op, output, source):
            return self._misuse(op, output, [source], kinds)
        taint = source.onward(kinds)
        taint.computed = True
        # Frozen weights take no gradient, and are a model's all the same.
        taint.learned |= op.learned or (spreads and not source.learned and _is_layer(op, source))
        taint.differentiated |= op.differentiated
        taint.rooted |= rule.root or (rule.power and any(0 < abs(power) < 1 for power in op.scalars))
        taint.spread |= spreads
        if rule.role is Role.OPAQUE and birth.cause != "unseen_kernel":
            taint.unseen = op.name
        if birth.intent is Intent.INPUT and not source.computed:
            taint.weight = self._weight_with(op, source)
        if birth.intent in (Intent.SENTINEL, Intent.IGNORED):
            if taint.use is None and (rule.sums or rule.averages):
                taint.use = link_of(op, output)
        elif not taint.reportable:
            taint.reportable = rule.averages or _arms(op, source, output)
        if taint.reportable and op.when.phase != source.last.when.phase and source.last.when.phase != "input":
            taint.turn(link_of(op, output, _ENTERS.get(op.when.phase, "passes it on"), "passed"))
        elif taint.reportable and spreads and not source.spread and not source.turns and output.bad > bad_in(op):
            taint.turn(link_of(op, output, f"spreads it to {output.bad:,} of {output.size:,} values"))
        return taint

    def _weight_with(self, op: ShadowOp, taint: Taint) -> str | None:
        """The name of a parameter of the op's module that holds the taint's value."""
        for name, value in op.place.bad_weights():
            if any(held.birth is taint.birth for held in self._shadows.of(value).taints):
                return name
        return None

    def _turned_nan(self, op: ShadowOp, output: Shadow, sources: list[Taint]) -> list[Taint]:
        """The taints of a NaN that was made of the operands' infinities."""
        infs = [taint for taint in sources if taint.kinds & INF]
        if op.rule.softmax and any(taint.kinds & POSINF for taint in infs):
            infs = [taint for taint in infs if taint.kinds & POSINF]
        if not infs:
            return []
        suspects = [taint for taint in infs if taint.reportable] or [
            taint for taint in infs if taint.birth.intent < Intent.SENTINEL and not op.rule.softmax
        ]
        if not suspects:
            return [self._misuse(op, output, infs, NAN)]
        taints = []
        for source in suspects:
            taint = source.onward(NAN)
            taint.reportable = taint.computed = source.birth.became_nan = True
            if source.birth.intent is Intent.INPUT and not source.computed:
                taint.weight = self._weight_with(op, source)
            evidence = None if source.birth.reported else self._evidence(op, output)
            taint.turn(link_of(op, output, f"{evidence} gives NaN" if evidence else _how_inf_turns(op)))
            taints.append(taint)
        return taints

    def _misuse(self, op: ShadowOp, output: Shadow, sentinels: list[Taint], kinds: int) -> Taint:
        rows = op.rule.softmax or (op.when.derivative and str(op.place.derives).endswith(NORMALISE_ROWS))
        cause = "masked_row" if rows and kinds & NAN else "misused_sentinel"
        if op.rule.role is Role.OPAQUE:
            cause = "unseen_kernel"
        related = tuple(
            taint.birth.link._replace(role="wrote", what=f"wrote the {kind_names(taint.birth.kinds)}")
            for taint in most_suspect(sentinels)
        )
        return self._register(op, output, kinds, cause, Intent.ACCIDENT, related=related)

    def _sentinel(self, op: ShadowOp, output: Shadow, kinds: int) -> Taint:
        # The framework writes a NaN of its own to say that a result or a derivative is undefined.
        if kinds & NAN and (op.when.derivative or op.rule.undefined):
            cause = "singular_derivative" if op.when.derivative else "domain_error"
            return self._register(op, output, kinds, cause, Intent.ACCIDENT)
        # A NaN is a way to mark values, but not a factor or a rate that anyone means.
        computes = op.rule.role is Role.COMPUTE or (op.rule.clamps and not op.rule.scrubs)
        if op.setting or (kinds & NAN and computes and op.basis == DATA):
            name, place = op.setting or (None, op.place)
            source = ShadowOp(op.name, op.rule, place, op.when, op.inputs, op.outputs)
            taint = self._register(source if name else op, output, kinds, "bad_input", Intent.ACCIDENT)
            taint.birth.number = f"A Python or NumPy number that was given to {op.name}"
            if name:
                taint.birth.number = f"The optimizer's {name}, a Python or NumPy number,"
            return taint
        return self._register(op, output, kinds, "misused_sentinel", Intent.SENTINEL)

    def _born(self, op: ShadowOp, output: Shadow, kinds: int) -> Taint:
        assert output.format is not None
        # A divisor may count the values that are not NaN, as in `nanmean`. With none left, those NaNs are to blame.
        counted = [flag.taint for value in op.inputs for flag in value.flags if flag.alarm is not None]
        counted = counted if op.rule.divides else []
        if accidents := [taint for taint in counted if taint.reportable and not taint.birth.missing]:
            return accidents[0].onward(kinds)
        wide = wider.kind_at(op, self._position, output.counts.first_bad) if self._exact else None
        cause = causes.cause_of(op, output, kinds, wide)
        intent = Intent.ACCIDENT
        if cause == "division_by_zero" and output.basis != DATA and not kinds & NAN and op.when.phase == "forward":
            intent = Intent.SENTINEL if op.rule.logarithm and output.basis == MASKS else Intent.PLAUSIBLE
        elif cause == "unseen_kernel" and kinds == NEGINF:
            intent = Intent.PLAUSIBLE
        taint = self._register(op, output, kinds, cause, intent, related=causes.upstream(op, cause))
        birth = taint.birth
        if cause == "unknown":
            birth.uncertain, birth.rerun = (None, None) if op.inspector else (UNEXPLAINED, "--sync")
        at_limit = op.rule.symbol in ("+", "-") and any(v.max_abs == output.format.max for v in op.inputs)
        birth.masklike = cause in causes.OVERFLOWS and kinds == NEGINF and (at_limit or output.basis != DATA)
        birth.log_of_zero = kinds == NEGINF and ((birth.masklike and at_limit) or op.rule.logarithm)
        birth.missing = bool(counted)
        # One call has counted the values and divided by the count.
        if counted and op.name == "aten.div" and op.inputs[-1].place is op.place:
            birth.composite = "nanmean"
        return taint

    def _register(
        self, op: ShadowOp, output: Shadow, kinds: int, cause: str, intent: Intent, related: tuple[ChainLink, ...] = ()
    ) -> Taint:
        birth = Birth(link_of(op, output, role="born"), op.rule, cause, intent, kinds, related=related)
        birth.rerun, birth.kernel = op.rerun, op.kernel
        self._ledger.enter(birth)
        if birth.intent is not Intent.SENTINEL:
            birth.operands = tuple(value.census() for value in op.inputs if value.format)[:8]
            birth.evidence = self._evidence(op, output)
            if op.inspector and birth.intent is not Intent.IGNORED:
                birth.damage = op.inspector.damage(self._position)
            if birth.intent in (Intent.ACCIDENT, Intent.PLAUSIBLE) and output.format:
                birth.clues = clues.gather(op, output, birth, exact=self._exact)
        reportable = birth.intent is Intent.ACCIDENT
        return Taint(birth, kinds, reportable, learned=op.learned, differentiated=op.differentiated)

    def _evidence(self, op: ShadowOp, output: Shadow) -> str | None:
        index = output.census().first_bad
        if op.inspector is None or index is None or not self._exact:
            return None
        return op.inspector.evidence(self._position, index)

    def _recounted(self, op: ShadowOp, output: Shadow) -> list[Taint]:
        """Explain a fresh census by the newest records of that memory, and what is left over by its writer."""
        kinds = output.kinds
        nans, infs = output.counts.nan, output.counts.posinf + output.counts.neginf
        taints: list[Taint] = []
        for record in op.inputs:
            wanted = (NAN if nans > 0 else 0) | (INF if infs > 0 else 0)
            for source in record.taints:
                if source.kinds & wanted:
                    # A view that negates or conjugates shows the other sign.
                    signs = source.kinds & kinds & INF or (kinds & INF if source.kinds & INF else 0)
                    taints.append(dataclasses.replace(source, kinds=source.kinds & kinds & NAN | signs))
            nans -= record.counts.nan
            infs -= record.counts.posinf + record.counts.neginf
        left = kinds & ~kinds_of(taints)
        if op.writer is not None:
            left |= (NAN if nans > 0 else 0) | (kinds & INF if infs > 0 else 0)
        if left:
            writer = op.writer or ExternalWrite("an unseen write", op.place, op.when, "unseen_kernel", (), UNSEEN_WRITE)
            taints += self._written(writer, output, left, op.inspector)
        return taints

    def _written(
        self, writer: ExternalWrite[Shadow], output: Shadow, kinds: int, inspector: Inspector | None
    ) -> list[Taint]:
        if writer.of_nan and kinds & NAN:
            writer = writer.of_nan
        rule = COLLECTIVE if writer.remote else OPAQUE if writer.cause == "unseen_kernel" else RECOUNT
        op = ShadowOp(writer.op, rule, writer.place, writer.when, writer.inputs, [output], rerun=writer.rerun)
        sources = sources_of(op)
        if writer.cause == "bad_input" and not writer.remote and not sources and self._handed.open:
            numbers = inspector.result(0) if inspector and output.size <= MOST_ELEMENTS else None
            if returned := self._handed.returned(output, numbers):
                return [dataclasses.replace(symptom.taint, kinds=kinds) for symptom in returned]
        if inherited := [taint for taint in sources if taint.reportable]:
            return self._computed(op, output, inherited)
        if not kinds & ~kinds_of(sources):
            return [taint.onward(taint.kinds & kinds) for taint in sources if taint.kinds & kinds]
        may_be_mask = rule is OPAQUE and kinds == NEGINF
        intent = _WRITERS_INTENT.get(writer.cause, Intent.PLAUSIBLE if may_be_mask else Intent.ACCIDENT)
        taint = self._entered(op, writer, output, kinds, intent)
        taint.birth.uncertain = None if taint.birth.entry else writer.uncertain
        is_bound = writer.python_numbers and not kinds & NAN
        taint.birth.masklike = is_bound or (writer.cause == "cast_overflow" and kinds == NEGINF)
        return [taint]

    def _entered(
        self, op: ShadowOp, writer: ExternalWrite[Shadow], output: Shadow, kinds: int, intent: Intent
    ) -> Taint:
        """A birth in NumPy changes the line that is named. The value is still input, and may mark missing data."""
        entry, made = link_of(op, output), writer.source.birth if writer.source else None
        # A pattern or a `ts.ignore` may cover either of the two lines.
        if made and made.cause != MISSING and not self._ledger.lets_pass(entry):
            # Memory may have been shared many steps before NumPy wrote to it.
            when = op.when if writer.cause == "bad_input" else self._op.when
            op = ShadowOp(made.op, op.rule, made.place, when._replace(phase="input"), (), op.outputs)
        taint = self._register(op, output, kinds, writer.cause, intent)
        taint.birth.source, taint.birth.entry = writer.source, None if op.place is entry.place else entry
        return taint


_WRITERS_INTENT = {"bad_input": Intent.INPUT, "misused_sentinel": Intent.SENTINEL}
_ENTERS = {
    "backward": "it enters the gradients",
    "optimizer": "the optimizer applies it",
    "forward": "it is used after the backward pass",
}


def _is_stored_back(op: ShadowOp, taint: Taint) -> bool:
    """Whether the op ends an augmented assignment to an index, whose right side was a NaN number."""
    birth = taint.birth
    in_place = birth.link.op.endswith("_") and birth.rule.symbol is not None
    stores = op.name.endswith("_") and op.rule.name in ("index_put", "_index_put_impl", "copy", "fill")
    # Only the arithmetic and the store have passed it on.
    at_once = taint.passed <= 2 and birth.link.place.line == op.place.line and op.when.phase == "forward"
    return birth.number is not None and taint.reportable and in_place and stores and at_once and not taint.learned


def _is_layer(op: ShadowOp, source: Taint) -> bool:
    has_weights = any(value.format and value.finite for value in op.inputs)
    return source.reportable and has_weights and op.place.module() is not None


def _keep_wide_values(op: ShadowOp, output: Shadow) -> None:
    """A recount of memory that one op has written holds that op's overflow."""
    record = op.inputs[0] if len(op.inputs) == 1 else None
    if record and record.wide is not None and record.format is output.format and output.layout:
        output.wide = elements.as_seen_by(record.wide, record, output.layout, output.layout.shape)


def _infinite_sources(op: ShadowOp, sources: list[Taint]) -> list[Taint]:
    if causes.divides_by_tensor(op):
        # An infinite divisor gives zero.
        divisor = {id(taint) for taint in op.inputs[-1].taints}
        sources = [taint for taint in sources if id(taint) not in divisor]
    return [taint for taint in sources if taint.kinds & INF]


def _arms(op: ShadowOp, source: Taint, output: Shadow) -> bool:
    """Whether computing with an input or a plausible infinity is an accident.

    A -Inf may be a mask, and a lone Inf a "best so far".
    """
    birth = source.birth
    # No mask or bound survives a layer's weights, which give it either sign.
    if birth.intent is Intent.INPUT and op.learned and not op.rule.elementwise and output.kinds & ~source.kinds:
        return True
    if not source.kinds & NAN and (source.kinds == NEGINF or birth.kinds == NEGINF or birth.masklike):
        return False
    if birth.intent is Intent.INPUT:
        return bool(source.kinds & NAN) or math.prod(birth.link.census.shape) > 1
    return not birth.rule.logarithm and output.basis == DATA


def _misuses(op: ShadowOp, output: Shadow, sentinel: Taint) -> bool:
    """Whether the op let a sentinel destroy real values, and did not just pass it on."""
    rule = op.rule
    if not sentinel.kinds & NAN:
        return rule.averages and any(value.bad < value.size for value in op.inputs if value.taints)
    if op.learned or op.when.phase != "forward":
        return True
    if rule.elementwise and output.bad == output.size > 1 and op.basis == DATA:
        return any(value.format and value.finite and value.size > 1 for value in op.inputs)
    spreads = not rule.elementwise and rule.role is not Role.OPAQUE
    return spreads and any(value.bad < value.size for value in op.inputs if value.format)


def _how_inf_turns(op: ShadowOp) -> str:
    sums = {"*": "Inf * 0", "/": "Inf / Inf", "+": "Inf - Inf", "-": "Inf - Inf"}
    return f"{sums[op.rule.symbol]} = NaN" if op.rule.symbol in sums else "Inf becomes NaN"
