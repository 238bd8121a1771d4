"""Words the finding for two programs that part."""

from __future__ import annotations

from tensorsan._analyses.compare import inputs, wording
from tensorsan._analyses.compare.output_pairs import Pair
from tensorsan._analyses.compare.relations import how_they_differ
from tensorsan._analyses.compare.side import Side
from tensorsan._analyses.compare.stretch import Disagreement, Stretch
from tensorsan._analyses.compare.wording import by_line, percent, shown, where
from tensorsan._report import Finding
from tensorsan._report.comparison import Difference
from tensorsan._trace.places import Place, line_of
from tensorsan._trace.results import Kind, Result

_MOST_AGREED = 3
_MATCH = "Make this line compute what the reference does"


def difference_finding(
    disagreement: Disagreement, stretch: Stretch, pair: Pair, *, compiled: bool
) -> tuple[Finding, Place, int]:
    """The finding, and the place and the result of its origin."""
    pairing = disagreement.pairing
    side, other = pairing.program.side, pairing.reference.side
    draw = inputs.lone_draw(disagreement)
    at = draw.result if draw and draw.is_programs else stretch.origin
    origin, program = side.results[at], stretch.program
    place, op, cause, uncertain = origin.place, origin.op, "different_computation", None
    if draw and draw.is_programs:
        program = [at]
        explanation = f"{op} draws random numbers here, as dropout does, and the reference draws none."
        fix = "Turn it off as the reference does: call eval(), or give a dropout rate of 0 outside training."
    elif compiled:
        place, cause = _line_in_kernel(side, other, stretch), "compiler_mismatch"
        explanation = (
            f"The compiled kernel {op} gives other values than the same lines do eagerly, from operands that agree."
        )
        fix = (
            "Check that each custom op on these lines declares what it mutates and returns. Otherwise keep the line "
            "out of the graph (torch.compiler.disable) or write it another way, and report it to PyTorch."
        )
    elif at in side.tape.coarse and pairing.program.coarse[at] and (stretch.same_op or not side.rearranges(at)):
        cause = "lost_precision"
        explanation = (
            f"The rounding here costs far more than rounding of this kind does elsewhere: it leaves a result "
            f"{where(side.results[stretch.ours].place)} {percent(pairing.error(stretch.ours, stretch.theirs))} off."
        )
        fix = "Give these values a scale for each row or group, or more bits, or leave this layer unquantized."
    else:
        explanation, fix = _explanation(side, other, stretch, draw)
        if len(lines := {(line_of(side.results[each].place), side.results[each].place.node) for each in program}) > 1:
            uncertain = f"No result between the last agreement and the first disagreement has a counterpart, so any of these {len(lines)} lines may be at fault."
    error = pairing.error(stretch.ours, stretch.theirs)
    frontier = [each for each in side.parents_outside(program) if pairing.program.is_explained[each]]
    agreed = sorted(sorted(frontier, key=side.depth.__getitem__)[-_MOST_AGREED:])
    fused = [side.results[at]._replace(place=each) for each in side.tape.fused.get(at, ())]
    difference = Difference(
        agreed=by_line(
            shown(side.results[each], pairing.program.error[each] if pairing.program.agrees[each] else None)
            for each in agreed
        ),
        program=by_line(
            [
                *map(shown, fused),
                *(shown(side.results[each], error if each == stretch.ours else None) for each in program),
            ]
        ),
        reference=()
        if draw and draw.is_programs
        else by_line(shown(other.results[each]) for each in stretch.reference),
        how=None
        if draw and draw.is_programs
        else how_they_differ(disagreement, *(stretch.other_operand or (stretch.ours, stretch.theirs))),
        proof=_proof(pair, both_widened=pairing.both_widened and cause == "different_computation"),
    )
    off = f"{wording.name_of(pair.ours.output)} is {percent(max(pair.real_error, pair.wide_error))} off the reference"
    finding = Finding(
        wording.origin_of(op, place, origin.when, side.tape, side.tape.weights.get(at) or None),
        cause,
        explanation,
        fix,
        wording.symptom_of(pair.ours.output, off, side.tape),
        stack=place.frames,
        uncertain=uncertain,
        difference=difference,
    )
    return finding, place, at


def _explanation(side: Side, other: Side, stretch: Stretch, draw: inputs.Draw | None) -> tuple[str, str]:
    ours, theirs, origin = side.results[stretch.ours], other.results[stretch.theirs], side.results[stretch.origin]
    fix = f"{_MATCH} {where(theirs.place)}."
    if draw:
        drawn = other.results[draw.result]
        return (
            f"The reference draws random numbers {where(drawn.place)}, as dropout does, and the program draws none.",
            fix,
        )
    if stretch.origin in side.tape.weights and origin.kind in (Kind.INPUT, Kind.RANDOM):
        name = side.tape.weights[stretch.origin] or "that is used here"
        return (
            f"The weight {name} is not the reference's, although most others are.",
            "Check how this weight is loaded or converted.",
        )
    if stretch.other_operand:
        operand = other.results[stretch.other_operand[1]]
        return (
            f"Both run {ours.op}, but on different operands: the reference gives it the result of {operand.op} {where(operand.place)}.",
            f"{_MATCH} {where(operand.place)}.",
        )
    if stretch.same_op and ours.arguments != theirs.arguments:
        return (
            f"Both run {ours.op} on operands that agree, with {_listed(ours)} here and {_listed(theirs)} in the reference.",
            fix,
        )
    if stretch.same_op:
        return f"Both run {ours.op} on operands that agree, and get different results.", fix
    return (
        f"From values that agree, the program comes to a result of {ours.op}, and the reference to another, of {theirs.op}.",
        fix,
    )


def _listed(result: Result) -> str:
    return (
        ", ".join(f"{each:.6g}" if isinstance(each, float) else str(each) for each in result.arguments) or "no argument"
    )


def _proof(pair: Pair, *, both_widened: bool) -> str | None:
    if not both_widened:
        return None
    return (
        f"With both programs computed in float64, it is still {percent(pair.wide_error)} off, so this is not rounding."
    )


def _line_in_kernel(side: Side, other: Side, stretch: Stretch) -> Place:
    """The eager run has the same source. Of the kernel's lines, the first that has no right value in it."""
    fused = {line_of(each): each for at in stretch.program for each in side.tape.fused.get(at, ())}
    eager = [other.results[at] for at in stretch.reference]
    opaque = [each for each in eager if not each.op.startswith("aten.") and each.kind is not Kind.INPUT]
    computing = [each for each in eager if each.kind is Kind.COMPUTE]
    for result in (*opaque, *reversed(computing), *reversed(eager)):
        if line_of(result.place) in fused or result in opaque or not fused:
            return result.place
    return side.results[stretch.ours].place
