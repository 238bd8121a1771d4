"""Turns a symptom into the finding of a report."""

from __future__ import annotations

import math

from tensorsan._analyses.blame import advice
from tensorsan._analyses.blame.taints import Birth, ChainLink, Intent, TracedSymptom
from tensorsan._analyses.spike_findings import after_bad_batch
from tensorsan._report import Finding, Link, Origin, Symptom
from tensorsan._trace.ops import VARIANCE
from tensorsan._trace.places import Place, line_of, spot_of
from tensorsan._trace.records import Program
from tensorsan._trace.values import NAN, NARROW, kind_names


def finding_of(symptom: TracedSymptom, program: Program, fixes: advice.Fixes = ()) -> Finding:
    taint, birth = symptom.taint, symptom.taint.birth
    link = birth.link
    cause = _final_cause(symptom)
    format = link.census.format
    assert format is not None
    op = f"the derivative of {link.called}" if link.when.derivative and link.place.derives else link.op
    op = f"the variance in {op}" if birth.rule is VARIANCE else op
    words = {"op": op, "value": kind_names(birth.kinds), "format": format.name, "limit": _number(format.max)}
    if kernel := birth.kernel:
        words |= {"kernel": kernel.name, "rounding": advice.ROUNDINGS.get(kernel.differs, "")}
    explanation = advice.CAUSES[cause].explanation.format(**words)
    explanation = explanation[0].upper() + explanation[1:] if explanation.startswith("the ") else explanation
    known = [census.values().max_abs for census in birth.operands]
    if cause == "overflow" and not birth.evidence and known and None not in known:
        explanation += f" Its operands reach {_number(max(filter(None, known), default=0.0))}."
    if kernel and cause == "unseen_kernel":
        explanation = f"{words['value']} came out of the compiled kernel {kernel.name}, which could not be replayed."
    if birth.number:
        explanation = f"{birth.number} was {words['value']}."
    if birth.growth and not birth.growth.leapt:
        (first, low), (last, high) = birth.growth.curve[0], birth.growth.curve[-1]
        explanation += f" From step {first} to step {last}, {birth.growth.what} grew from {low:.3g} to {high:.3g}."
    uncertain, rerun = birth.uncertain, birth.rerun
    if kernel and kernel.candidates:
        uncertain = f"it may have been born at {kernel.candidates}"
    elif taint.unseen and birth.intent is not Intent.ACCIDENT:
        uncertain = f"the value went through {taint.unseen}, which may have dropped it and made another"
    elif taint.picked and (rivals := _other_spots(taint.rivals, (link, *birth.related))):
        uncertain = f"values born at {' or '.join(rivals)} may have been in the same tensor, and only some were used"
        rerun = "--sync"
    if rerun == "--sync" and link.when.replayed:
        # No wait keeps the operands of a graph's ops.
        rerun = None
    module = taint.weight.rpartition(".")[0] if taint.weight else link.place.module()
    finding = Finding(
        origin=Origin(
            *line_of(link.place),
            op=link.called,
            module=module or None,
            phase=link.when.phase,
            step=link.when.step if program.has_optimizer else None,
            rank=program.rank,
            node=link.place.node,
            tensor=taint.weight,
        ),
        cause=cause,
        explanation=explanation,
        fix=advice.fix_for(
            cause, link.called.rpartition(".")[2].removesuffix("_"), _circumstances(birth, program), fixes
        ).format(**words),
        symptom=Symptom(
            symptom.kind,
            symptom.what,
            *line_of(symptom.place),
            source=_source(symptom.place),
            module=symptom.place.module(),
            step=symptom.when.step if program.has_optimizer else None,
        ),
        chain=_chain(symptom, cause, program),
        stack=link.place.frames,
        values=link.census.values(),
        operands=tuple(census.values() for census in birth.operands),
        evidence=birth.evidence,
        damage=birth.damage,
        growth=birth.growth.thinned() if birth.growth else (),
        uncertain=uncertain,
        rerun=rerun,
        time=symptom.time,
    )
    return after_bad_batch(finding, birth.growth) if birth.growth and birth.growth.leapt else finding


def _other_spots(rivals: tuple[ChainLink, ...], shown: tuple[ChainLink, ...]) -> list[str]:
    spots, known = dict.fromkeys(spot_of(each.place) for each in rivals), [spot_of(each.place) for each in shown]
    return [node or f"{file}:{line}" for file, line, node in spots if (file, line, node) not in known]


def _final_cause(symptom: TracedSymptom) -> str:
    """Some causes show only in what became of the value."""
    taint, birth = symptom.taint, symptom.taint.birth
    if birth.kernel and birth.kernel.differs:
        return "compiler_mismatch"
    if birth.growth and not birth.growth.leapt:
        return "divergence"
    if symptom.kind == "absorbed":
        return "absorbed_overflow"
    if birth.cause == "bad_input" and (taint.weight is not None or (symptom.kind == "weight" and not taint.computed)):
        return "bad_weight"
    revived = birth.link.when.derivative or any(link.when.phase == "backward" for link, _ in taint.turns[:2])
    of_arithmetic = ("singular_derivative", "division_by_zero", "domain_error", "overflow")
    if birth.cause in of_arithmetic and revived and birth.dropped and _discarded_forward(birth.dropped):
        return "discarded_branch"
    return birth.cause


def _discarded_forward(link: ChainLink) -> bool:
    return link.role == "discarded" and link.when.phase == "forward"


def _chain(symptom: TracedSymptom, cause: str, program: Program) -> tuple[Link, ...]:
    taint, birth = symptom.taint, symptom.taint.birth
    born = birth.link._replace(what=f"born as {kind_names(birth.kinds)}")
    way = [born, *(link for link, _ in taint.turns)]
    passed = [*(count for _, count in taint.turns), taint.passed]
    links = [_link(link, program, count) for link, count in zip(way, passed, strict=True)]
    if birth.dropped and _discarded_forward(birth.dropped) and any(link.when.phase == "backward" for link in way):
        links[:1] = _link(born, program), _link(birth.dropped, program, passed[0])
    before = [_link(link, program) for link in birth.related]
    setup = program.optimizer_place
    if setup and cause == "divergence" and line_of(setup) != line_of(birth.link.place):
        before = [Link("wrote", "sets up the optimizer", None, *line_of(setup), _source(setup))]
    elif setup and cause == "epsilon_underflow" and birth.link.when.phase == "optimizer":
        before = [Link("wrote", link.what, None, *line_of(setup), _source(setup)) for link in before]
    return (*before, *links)


def _link(link: ChainLink, program: Program, skipped: int = 0) -> Link:
    return Link(
        link.role,
        link.what,
        link.called or None,
        *line_of(link.place),
        source=_source(link.place),
        module=link.place.module(),
        phase=link.when.phase,
        step=link.when.step if program.has_optimizer else None,
        values=link.census.values(),
        skipped=skipped,
        node=link.place.node,
    )


def _circumstances(birth: Birth, program: Program) -> set[str]:
    format = birth.link.census.format
    holding = {
        "mask": birth.masklike,
        "number": birth.number is not None,
        "mean of nothing": birth.kinds == NAN and math.prod(birth.link.census.shape) == 1,
        "scaled": birth.scaled,
        "narrow": format is not None and format.name in NARROW,
        "optimizer": birth.link.when.phase == "optimizer",
        "training": program.has_optimizer,
        "compiled": birth.rerun == "--eager",
        "gone": birth.kernel is not None and birth.rerun == "--sync",
        "rounding": birth.kernel is not None and birth.kernel.differs != "unknown",
    }
    return {name for name, holds in holding.items() if holds}


def _source(place: Place) -> str:
    return place.line.source if place.line else ""


def _number(value: float) -> str:
    return f"{value:,g}" if value < 1e6 else f"{value:.3g}"
