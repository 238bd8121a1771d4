"""Carries the taints of an op's operands to its result. What they do not explain is born there."""

from __future__ import annotations

import math

from tensorsan._analyses.blame import causes
from tensorsan._analyses.blame.births import Births
from tensorsan._analyses.blame.counts import (
    MOVERS,
    bad_in,
    kinds_of,
    link_of,
    most_inherited,
    overflows_in_cast,
    scalar_kinds,
)
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp, Shadows
from tensorsan._analyses.blame.taints import Intent, Taint
from tensorsan._trace.ops import Role
from tensorsan._trace.values import DATA, INF, NAN, NEGINF, POSINF

_ENTERS = {
    "backward": "it enters the gradients",
    "optimizer": "the optimizer applies it",
    "forward": "it is used after the backward pass",
}


class Inheritance:
    """With `by_elements`, each result that it is given holds only the elements that came from its `sources`."""

    def __init__(self, births: Births, shadows: Shadows, *, by_elements: bool) -> None:
        self._births, self._shadows, self._by_elements = births, shadows, by_elements

    def explained(self, op: ShadowOp, output: Shadow, sources: list[Taint]) -> list[Taint]:
        moves = op.rule.role in MOVERS or op.rule.casts
        return self._moved(op, output, sources) if moves else self.computed(op, output, sources)

    def _moved(self, op: ShadowOp, output: Shadow, sources: list[Taint]) -> list[Taint]:
        assert output.format is not None
        kinds = output.kinds
        written = scalar_kinds(op.scalars) & kinds
        taints = [taint.onward(taint.kinds & kinds) for taint in sources if taint.kinds & kinds]
        taints = [self._births.as_mark(op, output, taint) if _is_stored_back(op, taint) else taint for taint in taints]
        for taint in taints if op.rule.looks_up else ():
            taint.looked_up = True
        if written and not (self._by_elements and taints):
            taints.append(self._births.sentinel(op, output, written))
        unexplained = kinds & ~kinds_of(taints)
        if unexplained & NAN and kinds_of(sources) & INF and not overflows_in_cast(op, output):
            # A format without Inf turns it into NaN, and so does adding at an index.
            return taints + self._turned_nan(op, output, sources)
        if unexplained or (op.rule.casts and overflows_in_cast(op, output)):
            taints.append(self._births.born(op, output, unexplained or kinds & INF or kinds))
        return taints

    def computed(self, op: ShadowOp, output: Shadow, sources: list[Taint]) -> list[Taint]:
        kinds = output.kinds
        if written := scalar_kinds(op.scalars) if op.rule.elementwise else 0:
            sources = [*sources, self._births.sentinel(op, output, written)]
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
            taints.append(self._births.born(op, output, born))
        return taints

    def _carried(self, op: ShadowOp, output: Shadow, source: Taint, kinds: int) -> Taint:
        """The taint of a value that an op computed with, and passed on as what it was."""
        rule, birth = op.rule, source.birth
        spreads = _mixes_elements(op)
        if birth.intent is Intent.SENTINEL and _misuses(op, output, source):
            return self._births.misuse(op, output, [source], kinds)
        taint = source.onward(kinds)
        taint.computed = True
        # Frozen weights take no gradient, and are a model's all the same.
        taint.learned |= op.learned or (spreads and not source.learned and _is_layer(op, source))
        taint.differentiated |= op.differentiated
        taint.rooted |= rule.root or (rule.power and any(0 < abs(power) < 1 for power in op.scalars))
        taint.spread |= spreads
        if rule.role is Role.OPAQUE and birth.cause != "unseen_kernel":
            taint.unseen = op.name
        taint.weight = self._weight_with(op, source)
        if birth.intent in (Intent.SENTINEL, Intent.IGNORED):
            if taint.use is None and (rule.sums or rule.averages):
                taint.use = link_of(op, output)
        elif not taint.reportable:
            taint.reportable = rule.averages or _is_accident(op, source, output)
        if taint.reportable and op.when.phase != source.last.when.phase and source.last.when.phase != "input":
            taint.turn(link_of(op, output, _ENTERS.get(op.when.phase, "passes it on"), "passed"))
        elif taint.reportable and spreads and not source.spread and not source.turns and output.bad > bad_in(op):
            taint.turn(link_of(op, output, f"spreads it to {output.bad:,} of {output.size:,} values"))
        return taint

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
            return [self._births.misuse(op, output, infs, NAN)]
        taints = []
        for source in suspects:
            taint = source.onward(NAN)
            taint.reportable = taint.computed = source.birth.became_nan = True
            taint.weight = self._weight_with(op, source)
            evidence = None if source.birth.reported else self._births.evidence(op, output)
            taint.turn(link_of(op, output, f"{evidence} gives NaN" if evidence else _how_inf_turns(op)))
            taints.append(taint)
        return taints

    def _weight_with(self, op: ShadowOp, taint: Taint) -> str | None:
        """The name of a parameter of the op's module that holds the taint's value, where input is first used."""
        if taint.birth.intent is not Intent.INPUT or taint.computed:
            return taint.weight
        for name, value in op.place.bad_weights():
            if any(held.birth is taint.birth for held in self._shadows.of(value).taints):
                return name
        return None


def _is_stored_back(op: ShadowOp, taint: Taint) -> bool:
    """Whether the op ends an augmented assignment to an index, whose right side was a NaN number."""
    birth = taint.birth
    in_place = birth.link.op.endswith("_") and birth.rule.symbol is not None
    stores = op.name.endswith("_") and op.rule.name in ("index_put", "_index_put_impl", "copy", "fill")
    # Only the arithmetic and the store have passed it on.
    at_once = taint.passed <= 2 and birth.link.place.line == op.place.line and op.when.phase == "forward"
    return birth.number is not None and taint.reportable and in_place and stores and at_once and not taint.learned


def _mixes_elements(op: ShadowOp) -> bool:
    return not op.rule.elementwise and op.rule.role is not Role.OPAQUE


def _is_layer(op: ShadowOp, source: Taint) -> bool:
    has_weights = any(value.format and value.finite for value in op.inputs)
    return source.reportable and has_weights and op.place.module() is not None


def _infinite_sources(op: ShadowOp, sources: list[Taint]) -> list[Taint]:
    if causes.divides_by_tensor(op):
        # An infinite divisor gives zero.
        divisor = {id(taint) for taint in op.inputs[-1].taints}
        sources = [taint for taint in sources if id(taint) not in divisor]
    return [taint for taint in sources if taint.kinds & INF]


def _is_accident(op: ShadowOp, source: Taint, output: Shadow) -> bool:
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
    return _mixes_elements(op) and any(value.bad < value.size for value in op.inputs if value.format)


def _how_inf_turns(op: ShadowOp) -> str:
    sums = {"*": "Inf * 0", "/": "Inf / Inf", "+": "Inf - Inf", "-": "Inf - Inf"}
    return f"{sums[op.rule.symbol]} = NaN" if op.rule.symbol in sums else "Inf becomes NaN"
