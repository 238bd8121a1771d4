"""Turns a harm into the finding of a report."""

from __future__ import annotations

import dataclasses
import math

from tensorsan._analyses.blame import advice
from tensorsan._analyses.blame.ledger import line_of, spot_of
from tensorsan._analyses.blame.taints import Birth, ChainLink, Harm, Intent
from tensorsan._report import Finding, Link, Origin, Symptom
from tensorsan._trace.ops import VARIANCE
from tensorsan._trace.values import NAN, NARROW, Place, kind_names


@dataclasses.dataclass(frozen=True)
class Program:
    """What a source knows of the program as a whole."""

    has_optimizer: bool = False
    optimizer_place: Place | None = None
    rank: int | None = None
    fixes: advice.Fixes = ()
    """Advice in the source's own language, by its own names for ops."""


def finding_of(harm: Harm, program: Program) -> Finding:
    taint, birth = harm.taint, harm.taint.birth
    act = birth.act
    cause = _final_cause(harm)
    format = act.sample.format
    assert format is not None
    op = f"the derivative of {act.called}" if act.when.derivative and act.place.derives else act.op
    op = f"the variance in {op}" if birth.rule is VARIANCE else op
    words = {"op": op, "value": kind_names(birth.kinds), "format": format.name, "limit": _number(format.max)}
    explanation = advice.CAUSES[cause].explanation.format(**words)
    explanation = explanation[0].upper() + explanation[1:] if explanation.startswith("the ") else explanation
    known = [sample.values().max_abs for sample in birth.operands]
    if cause == "overflow" and not birth.evidence and known and None not in known:
        explanation += f" Its operands reach {_number(max(filter(None, known), default=0.0))}."
    if birth.number:
        explanation = f"{birth.number} was {words['value']}."
    if birth.growth:
        (first, low), (last, high) = birth.growth.curve[0], birth.growth.curve[-1]
        explanation += f" From step {first} to step {last}, {birth.growth.what} grew from {low:.3g} to {high:.3g}."
    uncertain, rerun = birth.uncertain, birth.rerun
    if taint.unseen and birth.intent is not Intent.ACCIDENT:
        uncertain = f"the value went through {taint.unseen}, which may have dropped it and made another"
    elif taint.picked and (rivals := _other_spots(taint.rivals, act)):
        uncertain = f"values born at {' or '.join(rivals)} may have been in the same tensor, and only some were used"
        rerun = "--sync"
    module = taint.weight.rpartition(".")[0] if taint.weight else act.place.module()
    return Finding(
        origin=Origin(
            *line_of(act.place),
            op=act.called,
            module=module or None,
            phase=act.when.phase,
            step=act.when.step if program.has_optimizer else None,
            rank=program.rank,
            node=act.place.node,
            tensor=taint.weight,
        ),
        cause=cause,
        explanation=explanation,
        fix=advice.fix_for(
            cause, act.called.rpartition(".")[2].removesuffix("_"), _circumstances(birth, program), program.fixes
        ).format(**words),
        symptom=Symptom(
            harm.kind,
            harm.what,
            *line_of(harm.place),
            source=_source(harm.place),
            module=harm.place.module(),
            step=harm.when.step if program.has_optimizer else None,
        ),
        chain=_chain(harm, cause, program),
        stack=act.place.frames,
        values=act.sample.values(),
        operands=tuple(sample.values() for sample in birth.operands),
        evidence=birth.evidence,
        damage=birth.damage,
        growth=birth.growth.thinned() if birth.growth else (),
        uncertain=uncertain,
        rerun=rerun,
        time=harm.time,
    )


def _other_spots(rivals: tuple[ChainLink, ...], act: ChainLink) -> list[str]:
    spots = dict.fromkeys(spot_of(rival.place) for rival in rivals)
    return [node or f"{file}:{line}" for file, line, node in spots if (file, line, node) != spot_of(act.place)]


def _final_cause(harm: Harm) -> str:
    """Some causes show only in what became of the value."""
    taint, birth = harm.taint, harm.taint.birth
    if birth.growth:
        return "divergence"
    if harm.kind == "absorbed":
        return "absorbed_overflow"
    if birth.cause == "bad_input" and (taint.weight is not None or (harm.kind == "weight" and not taint.computed)):
        return "bad_weight"
    revived = birth.act.when.derivative or any(act.when.phase == "backward" for act, _ in taint.turns[:2])
    poles = ("singular_derivative", "division_by_zero", "domain_error", "overflow")
    if birth.cause in poles and revived and birth.dropped and _discarded_forward(birth.dropped):
        return "discarded_branch"
    return birth.cause


def _discarded_forward(act: ChainLink) -> bool:
    return act.role == "discarded" and act.when.phase == "forward"


def _chain(harm: Harm, cause: str, program: Program) -> tuple[Link, ...]:
    taint, birth = harm.taint, harm.taint.birth
    born = birth.act._replace(what=f"born as {kind_names(birth.kinds)}")
    acts = [born, *(act for act, _ in taint.turns)]
    passed = [*(count for _, count in taint.turns), taint.passed]
    links = [_link(act, program, count) for act, count in zip(acts, passed, strict=True)]
    if birth.dropped and _discarded_forward(birth.dropped) and any(act.when.phase == "backward" for act in acts):
        links[:1] = _link(born, program), _link(birth.dropped, program, passed[0])
    before = [_link(act, program) for act in birth.related]
    setup = program.optimizer_place
    if setup and cause == "divergence" and line_of(setup) != line_of(birth.act.place):
        before = [Link("wrote", "sets up the optimizer", None, *line_of(setup), _source(setup))]
    elif setup and cause == "epsilon_underflow" and birth.act.when.phase == "optimizer":
        before = [Link("wrote", link.what, None, *line_of(setup), _source(setup)) for link in before]
    return (*before, *links)


def _link(act: ChainLink, program: Program, skipped: int = 0) -> Link:
    return Link(
        act.role,
        act.what,
        act.called or None,
        *line_of(act.place),
        source=_source(act.place),
        module=act.place.module(),
        phase=act.when.phase,
        step=act.when.step if program.has_optimizer else None,
        values=act.sample.values(),
        skipped=skipped,
        node=act.place.node,
    )


def _circumstances(birth: Birth, program: Program) -> set[str]:
    format = birth.act.sample.format
    holding = {
        "mask": birth.masklike,
        "number": birth.number is not None,
        "mean of nothing": birth.kinds == NAN and math.prod(birth.act.sample.shape) == 1,
        "scaled": birth.scaled,
        "narrow": format is not None and format.name in NARROW,
        "optimizer": birth.act.when.phase == "optimizer",
        "training": program.has_optimizer,
        "compiled": birth.rerun == "--eager",
    }
    return {name for name, holds in holding.items() if holds}


def _source(place: Place) -> str:
    return place.line.source if place.line else ""


def _number(value: float) -> str:
    return f"{value:,g}" if value < 1e6 else f"{value:.3g}"
