"""Judges two different programs: whether they compute the same, and if not, where they part."""

from __future__ import annotations

import math

import numpy as np

from tensorsan._analyses.compare import inputs, wording
from tensorsan._analyses.compare.differences import difference_finding
from tensorsan._analyses.compare.outcome import Outcome, curve_of
from tensorsan._analyses.compare.output_pairs import OutputPairs, Pair, Sketched, tolerance_of, unexplained
from tensorsan._analyses.compare.pairing import Pairing
from tensorsan._analyses.compare.side import Side, norm
from tensorsan._analyses.compare.stretch import find_stretch
from tensorsan._analyses.compare.wording import percent
from tensorsan._render.phrases import count
from tensorsan._report import Note, Unchecked
from tensorsan._trace import thresholds
from tensorsan._trace.places import line_of
from tensorsan._trace.results import Kind, ResultTape


def at_first_sight(program: ResultTape, reference: ResultTape) -> tuple[Outcome, bool]:
    """What the outputs alone say, and whether that settles it."""
    outcome = Outcome()
    for name, tape in (("program", program), ("reference", reference)):
        if why := why_nothing_to_compare(tape):
            return outcome.refuse(f"the {name} {why}"), True
    outputs = OutputPairs(program, reference)
    outcome.errors = _errors(outputs.pairs)
    is_whole = bool(outputs.pairs) and not (outputs.only_ours or outputs.only_theirs)
    outcome.identical = is_whole and all(pair.is_identical for pair in outputs.pairs)
    return outcome, is_whole and all(pair.real_error <= thresholds.LEAST_DIFFERENCE for pair in outputs.pairs)


def why_nothing_to_compare(tape: ResultTape) -> str | None:
    if not any(result.kind not in (Kind.INPUT, Kind.VIEW) for result in tape.results):
        return "computed nothing with PyTorch, JAX or ONNX Runtime"
    if not any(output.kind != "scores" for output in tape.outputs):
        return "gave out no value to compare: it printed, read, saved or returned no tensor, and took no gradient"
    return None


class Programs:
    """A side is widened if its tape has a shadow."""

    def __init__(self, program: Side, reference: Side, *, compiled: bool = False) -> None:
        self.pairing = Pairing(program, reference)
        self._outputs, self._compiled = OutputPairs(program.tape, reference.tape), compiled
        self._outcome = Outcome()

    def judge(self) -> Outcome:
        outcome, pairs = self._outcome, self._outputs.pairs
        outcome.errors = _errors(pairs)
        if self.pairing.both_widened and pairs:
            outcome.widened_error = max((error for _, error in _errors(pairs, widened=True)), default=0.0)
        bad = next((pair for pair in pairs if self._disagrees(pair)), None)
        origin = self._explain(bad) if bad else None
        if not (outcome.findings or outcome.is_refused):
            self._account_for_the_rest()
        match = self.pairing.program
        paired = match.agrees | (match.error < thresholds.NEAR_MISS) & self._is_mutual()
        floats = np.array([result.epsilon > 0 and result.kind is not Kind.VIEW for result in match.side.results])
        outcome.curve = curve_of(match.side.results, paired & floats, match.error, match.tolerance, origin)
        return outcome

    def _is_mutual(self) -> np.ndarray:
        ours, theirs = self.pairing.program, self.pairing.reference
        return ours.distance <= 1.01 * theirs.distance[ours.nearest]  # type: ignore[no-any-return]

    def _disagrees(self, pair: Pair) -> bool:
        if pair.wide_error <= thresholds.LEAST_DIFFERENCE or pair.wide_error <= tolerance_of(pair, self.pairing):
            return False
        ours, theirs, output = self.pairing.program, self.pairing.reference, pair.ours.output
        if output.kind in ("gradient", "update"):
            # One program may keep a weight transposed, or two fused into one.
            both = ours.is_explained[output.result] and theirs.is_explained[pair.theirs.output.result]
            return not (both and not self.pairing.agree(output.result, pair.theirs.output.result))
        # What a library reads for itself, or arithmetic on indices, need not be the other program's next number.
        return (
            output.kind != "value"
            or pair.ours.size > 1
            or self._is_asked_for(pair.ours)
            or bool(ours.side.is_float(output.result))
        )

    def _is_asked_for(self, each: Sketched) -> bool:
        frames = each.output.place.frames
        return (
            each.output.how != "read"
            or not frames
            or frames[-1].user
            or bool(self.pairing.program.side.epsilon[each.output.result])
        )

    def _explain(self, pair: Pair) -> int | None:
        """Returns the origin, if there is a finding."""
        pairing, outcome = self.pairing, self._outcome
        ours, theirs = pair.ours.output.result, pair.theirs.output.result
        disagreement, stretch = find_stretch(pairing, ours, theirs, pair.wide_error)
        if why := inputs.different_input(disagreement):
            outcome.refuse(why)
            return None
        if not any(pairing.program.is_explained) and len(disagreement.near_misses) == 1:
            outcome.refuse("the runs have nothing in common: no value of the program is one of the reference's")
            return None
        if self._is_near_tie(stretch.program, stretch.reference):
            return None
        coarse = max(pairing.program.coarse[ours], pairing.reference.coarse[theirs])
        if coarse and pairing.program.agrees[ours] and pair.wide_error <= thresholds.spread_error(coarse):
            return None
        finding, place, origin = difference_finding(disagreement, stretch, pair, compiled=self._compiled)
        outcome.findings.append((finding, place))
        return origin

    def _is_near_tie(self, program: list[int], reference: list[int]) -> bool:
        """Where a run could not be given its shadow's choices, a near tie may have sent it another way."""
        side, other = self.pairing.program.side, self.pairing.reference.side
        coarse = self.pairing.program.coarse[program[-1]] or self.pairing.reference.coarse[reference[-1]]
        if self.pairing.both_widened and not coarse:
            return False
        for at in reference:
            choice = other.results[at]
            if choice.kind is Kind.CHOICE and all(self.pairing.reference.agrees[each] for each in choice.parents):
                errors = [self.pairing.reference.error[each] for each in choice.parents]
                noise = max(*errors, other.epsilon[at]) if errors else 0.0
                if other.tape.margins.get(at, 0.0) <= thresholds.NEAR_TIES * noise:
                    self._flipped(at, side, other)
                    return True
        return False

    def _flipped(self, at: int, side: Side, other: Side) -> None:
        choice, outcome = other.results[at], self._outcome
        outcome.flip = wording.shown(choice)
        what = "what followed from the flipped choice differs for that reason, and was not compared"
        outcome.warnings.append(Note(what, *line_of(choice.place)))
        match = self.pairing.reference
        before = [
            each for each in range(at) if match.agrees[each] and other.is_float(each) and match.tolerance[each] < 1
        ]
        outcome.errors = [("value", float(match.error[before[-1]]))] if before else outcome.errors

    def _account_for_the_rest(self) -> None:
        pairing, outputs, outcome = self.pairing, self._outputs, self._outcome
        ours = list(unexplained(outputs.only_ours, pairing.program))
        theirs = list(unexplained(outputs.only_theirs, pairing.reference))
        if not any(pair.ours.output.kind != "loss" for pair in outputs.pairs) and (ours or theirs):
            ours, theirs = ours or outputs.only_ours, theirs or outputs.only_theirs
            outcome.refuse(
                f"the results have other shapes: the program gives {_listed(ours)}, and the reference {_listed(theirs)}"
            )
        elif ours and theirs:
            why = f"the reference has none of that size, but {_listed(theirs)}"
            outcome.unchecked.append(Unchecked(f"the program's {_listed(ours)}", why))
        elif ours or theirs:
            name, left = ("program", ours) if ours else ("reference", theirs)
            what = f"only the {name} gives {_listed(left)}, so that was not compared"
            if any(each.size > 1 for each in left):
                outcome.unchecked.append(Unchecked(f"the {name}'s {_listed(left)}", "the other run has no such output"))
            else:
                outcome.warnings.append(Note(what, *line_of(left[0].output.place)))
        coarse = max(
            (tolerance_of(pair, pairing) for pair in outputs.pairs if pair.ours.output.kind == "value"), default=0
        )
        if math.inf > coarse > 1e-3 and max(pairing.program.coarse.max(), pairing.reference.coarse.max()) > 1e-4:
            what = f"a quantization or a kernel rounds where no shadow can follow, so a fault under {percent(coarse)} would not show"
            outcome.warnings.append(Note(what))


def _errors(pairs: list[Pair], *, widened: bool = False) -> list[tuple[str, float]]:
    """The gradients and the updates of a step count together, so that one that is only noise does not stand for all."""
    found, totals = list[tuple[str, float]](), dict[tuple[str, int], np.ndarray]()
    for pair in pairs:
        output, error = pair.ours.output, pair.wide_error if widened else pair.real_error
        if output.kind in ("gradient", "update"):
            size = float(norm((pair.theirs.wide if widened else pair.theirs.real)["sums"]))
            key = output.kind, output.when.step
            totals[key] = totals.get(key, 0) + np.array([(min(error, 1e6) * size) ** 2, size**2])
        else:
            found.append((output.kind, error))
    return [*found, *((kind, math.sqrt(off / (size or 1))) for (kind, _), (off, size) in totals.items())]


def _listed(left: list[Sketched]) -> str:
    if not left:
        return "nothing else"
    output = left[0].output
    more = f" and {count(len(left) - 1, 'more output')}" if len(left) > 1 else ""
    return f"{wording.name_of(output).removeprefix('The ')} of shape {list(output.shape)}{more}"
