"""Words the finding for two programs that part."""

from __future__ import annotations

import dataclasses
import math

from tensorsan._analyses.compare import inputs, wording
from tensorsan._analyses.compare.output_pairs import Pair
from tensorsan._analyses.compare.pairing import Match, Pairing
from tensorsan._analyses.compare.relations import how_they_differ
from tensorsan._analyses.compare.side import Side
from tensorsan._analyses.compare.stretch import Disagreement, Stretch
from tensorsan._analyses.compare.wording import by_line, percent, shown, where
from tensorsan._render.op_names import op_label, op_name, op_subject
from tensorsan._report import Finding
from tensorsan._report.comparison import Computed, Difference
from tensorsan._trace.places import Place, line_of
from tensorsan._trace.results import OUTSIDE, Kind, Result

_MOST_AGREED = 3
_MATCH = "Make this line compute what the reference does"
_INDUCTORS_FAULT = (
    "Check that each custom op on these lines declares what it mutates, and returns new tensors. Otherwise keep the "
    "line out of the graph (torch.compiler.disable) or write it another way, and report it to PyTorch."
)
_COMPILERS_FAULT = "Keep these lines out of the compiled code or write them another way, and report it to its makers."


def difference_finding(
    disagreement: Disagreement, stretch: Stretch, pair: Pair, *, compiled: bool
) -> tuple[Finding, Place, int]:
    """The finding, and the place and the result of its origin."""
    pairing = disagreement.pairing
    side, other = pairing.program.side, pairing.reference.side
    draw = inputs.lone_draw(disagreement)
    at = draw.result if draw and draw.is_programs else stretch.origin
    origin = side.results[at]
    place, cause, uncertain = origin.place, "different_computation", None
    difference = _difference(disagreement, stretch)
    is_rounding = at in side.tape.coarse and pairing.program.coarse[at]
    if draw and draw.is_programs:
        difference = Difference(_agreed(pairing.program, [at]), (shown(origin),))
        explanation = (
            f"{op_subject(origin.op)} draws random numbers here, as dropout does, and the reference draws none."
        )
        fix = "Turn it off as the reference does: call eval(), or give a dropout rate of 0 outside training."
    elif compiled:
        place, cause = _line_in_kernel(side, other, stretch), "compiler_mismatch"
        op = op_name(origin.op)
        explanation = f"From operands that agree, {op} gives other values than the same lines do op by op."
        fix = _INDUCTORS_FAULT if at in side.tape.fused else _COMPILERS_FAULT
    elif is_rounding and origin.op != OUTSIDE and (stretch.same_op or not side.rearranges(at)):
        cause, error = "lost_precision", pairing.error(stretch.ours, stretch.theirs)
        explanation = (
            "The rounding here costs far more than rounding of this kind does elsewhere: it leaves a result "
            f"{where(side.results[stretch.ours].place)} {percent(error)} off."
        )
        fix = "Give these values a scale for each row or group, or more bits, or leave this layer unquantized."
    elif not draw and (lacking := _left_out(side, other, stretch)):
        explanation = f"From values that agree, the reference computes one more step, its {op_label(lacking.op)}."
        fix = f"Add the step that the reference takes {where(lacking.place)}."
        uncertain = "The step may belong on an earlier line that leads to this one."
    else:
        explanation, fix = _explanation(side, other, stretch, draw)
        if len(difference.program) > 1:
            uncertain = "No value on these lines has a counterpart in the reference, so any of them may be at fault."
    wide_error = pair.size_of_error(widened=True)
    if pairing.both_widened and cause == "different_computation" and not pairing.program.coarse[at]:
        same = " and the same values after each quantized layer" if pairing.program.substituted else ""
        proof = f"With both programs in float64{same}, it is still {percent(wide_error)} off, so this is not rounding."
        difference = dataclasses.replace(difference, proof=proof)
    size = max(pair.size_of_error(widened=False), wide_error)
    off = f"{wording.name_of(pair.ours.output)} is {percent(size)} off the reference"
    finding = Finding(
        wording.origin_of(origin.op, place, origin.when, side.tape, side.tape.weights.get(at) or None),
        cause,
        explanation,
        fix,
        wording.symptom_of(pair.ours.output, off, side.tape),
        stack=place.frames,
        uncertain=uncertain,
        difference=difference,
    )
    return finding, place, at


def misalignment_finding(pairing: Pairing, pair: Pair) -> tuple[Finding, Place, int]:
    side, output = pairing.program.side, pair.ours.output
    ours, theirs = side.results[output.result], pairing.reference.side.results[pair.theirs.output.result]
    finding = Finding(
        wording.origin_of(ours.op, ours.place, ours.when, side.tape, output.how or None),
        "different_computation",
        f"The programs keep this weight's elements in different orders, and its {output.kind} does not follow that.",
        "Transpose or reorder the gradient exactly as the weight is.",
        wording.symptom_of(output, f"{wording.name_of(output)} differs from the reference's", side.tape),
        stack=ours.place.frames,
        uncertain="Only sums can be compared for this weight, so the fault may lie on any line of its gradient.",
        difference=Difference((), (shown(ours),), (shown(theirs),)),
    )
    return finding, ours.place, output.result


def _difference(disagreement: Disagreement, stretch: Stretch) -> Difference:
    pairing = disagreement.pairing
    side, other = pairing.program.side, pairing.reference.side
    error = pairing.error(stretch.ours, stretch.theirs)
    fused = (side.results[stretch.origin]._replace(place=each) for each in side.tape.fused.get(stretch.origin, ()))
    own = (shown(side.results[each], error if each == stretch.ours else None) for each in stretch.program)
    return Difference(
        _agreed(pairing.program, stretch.program),
        by_line([*map(shown, fused), *own]),
        by_line(shown(other.results[each]) for each in stretch.reference),
        how_they_differ(disagreement, *(stretch.other_operand or (stretch.ours, stretch.theirs))),
    )


def _agreed(match: Match, stretch: list[int]) -> tuple[Computed, ...]:
    """The deepest of the results that the stretch starts from. The others are mostly weights."""
    side = match.side
    found = sorted(
        (each for each in side.parents_outside(stretch) if match.is_explained[each]), key=side.depth.__getitem__
    )
    last = sorted(found[-_MOST_AGREED:])
    return by_line(shown(side.results[each], match.error[each] if match.agrees[each] else None) for each in last)


def _left_out(side: Side, other: Side, stretch: Stretch) -> Result | None:
    """The reference's last computation, if the program only views a value that the reference has before it."""
    only_views = all(side.results[each].kind is Kind.VIEW for each in stretch.program)
    keeps_all = all(side.size[each] == side.size[stretch.ours] for each in side.parents_outside(stretch.program))
    computed = [other.results[each] for each in stretch.reference if other.results[each].kind is Kind.COMPUTE]
    is_left_out = only_views and keeps_all and computed and not (stretch.same_op or stretch.other_operand)
    return computed[-1] if is_left_out else None


def _explanation(side: Side, other: Side, stretch: Stretch, draw: inputs.Draw | None) -> tuple[str, str]:
    ours, theirs, origin = side.results[stretch.ours], other.results[stretch.theirs], side.results[stretch.origin]
    fix = f"{_MATCH} {where(theirs.place)}."
    if where(theirs.place) == where(origin.place):
        fix = "Both programs run this line, so compare the settings and the values that they give it."
    if draw:
        drawn = where(other.results[draw.result].place)
        return f"The reference draws random numbers {drawn}, as dropout does, and the program draws none.", fix
    if stretch.origin in side.tape.weights and origin.kind in (Kind.INPUT, Kind.RANDOM):
        name = side.tape.weights[stretch.origin] or "that is used here"
        explanation = f"The weight {name} is not the reference's, although most others are."
        return explanation, "Check how this weight is loaded or converted."
    if stretch.other_operand:
        operand = other.results[stretch.other_operand[1]]
        op, source = op_name(ours.op), op_name(operand.op)
        explanation = f"Both run {op}, but the reference gives it another operand: the result of {source}."
        return explanation, f"{_MATCH} {where(operand.place)}."
    if stretch.same_op and ours.arguments != theirs.arguments:
        given = f"{_listed(ours)} here and {_listed(theirs)} in the reference"
        return f"Both run {op_name(ours.op)} on operands that agree, with {given}.", fix
    if stretch.same_op:
        return f"Both run {op_name(ours.op)} on operands that agree, and get different results.", fix
    one, other_op = op_label(ours.op), op_label(theirs.op)
    return f"From values that agree, the program's {one} gives other values than the reference's {other_op}.", fix


def _listed(result: Result) -> str:
    return (
        ", ".join(f"{each:.6g}" if isinstance(each, float) else str(each) for each in result.arguments) or "no argument"
    )


def _line_in_kernel(side: Side, other: Side, stretch: Stretch) -> Place:
    """The eager run has the same source, and exact lines where the compiler has rewritten its own."""
    fused = {line_of(each) for each in side.tape.fused.get(stretch.origin, ())}
    eager = [other.results[at] for at in reversed(stretch.reference)]
    custom = [each for each in eager if each.kind is Kind.COMPUTE and not each.op.startswith("aten.")]
    computing = [each for each in eager if each.kind is Kind.COMPUTE]
    in_kernel = [each for each in (*computing, *eager) if line_of(each.place) in fused]
    same_size = [each for each in in_kernel if math.prod(each.shape) == side.size[stretch.origin]]
    return (*custom, *same_size, *in_kernel, *computing, *eager)[0].place
