"""Turns a symptom into the finding of a report."""

from __future__ import annotations

from collections.abc import Mapping

from tensorsan._analyses.blame import advice, callers, wording
from tensorsan._analyses.blame.fixes import TERMS
from tensorsan._analyses.blame.taints import ChainLink, Intent, TracedSymptom
from tensorsan._analyses.spike_findings import after_bad_batch
from tensorsan._render.op_names import op_name
from tensorsan._render.phrases import is_frameworks
from tensorsan._report import Finding, Frame, Link, Origin, Symptom
from tensorsan._trace.places import Line, Place, line_of, spot_of
from tensorsan._trace.records import Program
from tensorsan._trace.values import kind_names


def finding_of(
    symptom: TracedSymptom, program: Program, fixes: advice.Rows = (), terms: Mapping[str, str] = TERMS
) -> Finding:
    taint, birth = symptom.taint, symptom.taint.birth
    link = birth.link
    cause = _final_cause(symptom)
    explanation, fix = wording.advice_for(taint, cause, program, fixes, terms)
    kernel = birth.kernel
    uncertain, rerun = birth.uncertain, birth.rerun
    if kernel and kernel.candidates:
        uncertain = f"it may have been born at {kernel.candidates}"
    elif taint.unseen and birth.intent is not Intent.ACCIDENT:
        uncertain = f"the value went through {op_name(taint.unseen)}, which may have dropped it and made another"
    elif taint.picked and (rivals := _other_spots(taint.rivals, (link, *birth.related))):
        uncertain = f"values born at {' or '.join(rivals)} may have been in the same tensor, and only some were used"
        rerun = "--sync" if taint.unsynced else rerun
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
            function=birth.composite or _function(link, program),
        ),
        cause=cause,
        explanation=explanation,
        fix=fix,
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
    trainer = _trainers_line(symptom)
    links = [_link(link, program, trainer, count) for link, count in zip(way, passed, strict=True)]
    if birth.dropped and _discarded_forward(birth.dropped) and any(link.when.phase == "backward" for link in way):
        links[:1] = _link(born, program, trainer), _link(birth.dropped, program, trainer, passed[0])
    # One line that is reached by two stacks writes two values.
    related = (_link(link, program, trainer) for link in birth.related)
    before = list({(each.what, each.file, each.line, each.node): each for each in related}.values())
    setup = program.optimizer_place
    of_setting = cause == "divergence" or (cause == "epsilon_underflow" and birth.link.when.phase == "optimizer")
    if setup and of_setting and line_of(setup) != line_of(birth.link.place):
        before = [Link("wrote", "sets up the optimizer", None, *line_of(setup), _source(setup))]
    return (*before, *links)


def _trainers_line(symptom: TracedSymptom) -> Line | None:
    """The user's line, if the birth and the symptom both lie in a library that it called."""
    born = symptom.taint.birth.link.place
    in_library = _computing_frame(born) != born.line and _computing_frame(symptom.place) != symptom.place.line
    return line_of(born) if in_library and line_of(born) == line_of(symptom.place) else None


def _computing_frame(place: Place) -> Frame | None:
    return next((frame for frame in reversed(place.frames) if not is_frameworks(frame)), place.line)


def _link(link: ChainLink, program: Program, trainer: Line | None, skipped: int = 0) -> Link:
    """The line that starts a trainer is the same for every link, so the library's line stands in its place."""
    frame = _computing_frame(link.place) if line_of(link.place) == trainer else link.place.line
    return Link(
        link.role,
        link.what,
        link.called or None,
        file=frame.file if frame else None,
        line=frame.line if frame else None,
        source=frame.source if frame else "",
        module=link.place.module(),
        phase=link.when.phase,
        step=link.when.step if program.has_optimizer else None,
        values=link.census.values(),
        skipped=skipped,
        node=link.place.node,
        function=_function(link, program),
    )


def _function(link: ChainLink, program: Program) -> str | None:
    return callers.function_at(link, f"{program.optimizer or 'optimizer'}.step") if link.op else None


def _source(place: Place) -> str:
    return place.line.source if place.line else ""
