"""Judges two different programs: whether they compute the same, and if not, where they part."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tensorsan._analyses.compare import inputs, wording
from tensorsan._analyses.compare.differences import difference_finding, misalignment_finding
from tensorsan._analyses.compare.first_sight import errors_of, listed
from tensorsan._analyses.compare.integer_faults import miscomputed, overclipped
from tensorsan._analyses.compare.lone_outputs import lone_outputs
from tensorsan._analyses.compare.outcome import SUPPRESSED, Outcome, curve_of
from tensorsan._analyses.compare.output_pairs import (
    OutputPairs,
    Pair,
    are_aligned,
    is_chaotic,
    least_difference,
    tolerance_of,
)
from tensorsan._analyses.compare.pairing import Pairing
from tensorsan._analyses.compare.quantization import quantization_of
from tensorsan._analyses.compare.quantized_layers import QuantizedLayers, hidden_by_rounding
from tensorsan._analyses.compare.side import FLOAT32_EPSILON, Side
from tensorsan._analyses.compare.stretch import Stretch, find_stretch
from tensorsan._analyses.compare.substitution import has_quantization, plan_substitutes
from tensorsan._analyses.compare.wording import percent
from tensorsan._invocation import has_flags
from tensorsan._report import Finding, Note, Unchecked
from tensorsan._trace import thresholds
from tensorsan._trace.places import Place, line_of
from tensorsan._trace.results import Kind

_MOST_EXCUSES = 8
_FEW_CHOICES = 16


class Programs:
    """A side is widened if its tape has a shadow. `only_rounds` if the two agree once a quantization is undone."""

    def __init__(
        self,
        program: Side,
        reference: Side,
        *,
        compiled: bool = False,
        only_rounds: bool = False,
        is_allowed: Callable[[Place], bool] = lambda _: False,
    ) -> None:
        self.pairing = Pairing(program, reference)
        self._outputs, self._compiled = OutputPairs(program.tape, reference.tape), compiled
        self._outcome, self._is_allowed, self._only_rounds = Outcome(), is_allowed, only_rounds
        self._least = thresholds.LEAST_DIFFERENCE
        if self.pairing.both_widened:
            self._least = least_difference(program.tape, reference.tape)
        self._excused = np.zeros(len(program), bool)
        """What follows from a flipped choice or a suppressed line."""

    def judge(self) -> Outcome:
        outcome, pairs = self._outcome, self._outputs.pairs
        outcome.errors = errors_of(pairs)
        if self.pairing.both_widened and pairs:
            outcome.widened_error = max((error for _, error in errors_of(pairs, widened=True)), default=0.0)
        outcome.quantization = quantization_of(self.pairing)
        layers = QuantizedLayers(self.pairing)
        suspects = sorted([*layers.operands(), *pairs], key=lambda pair: pair.ours.output.result)
        if self._only_rounds:
            # Clipping rightly stops gradients, and after an update the weights are no longer the same.
            suspects = [pair for pair in suspects if self._is_before_training(pair)]
        origin = self._first_of(miscomputed(self.pairing.program.side))
        if origin is None:
            origin = self._first_fault(list(filter(self._disagrees, suspects)))
        if not (outcome.findings or outcome.is_refused or self._only_rounds):
            origin = self._first_of(itertools.chain(self._misaligned(), overclipped(self.pairing), layers.biased()))
        if not (outcome.findings or outcome.is_refused):
            outcome.unchecked += filter(None, [lone_outputs(self._outputs, self.pairing)])
            self._account_for_coarse_rounding(layers)
            for finding, place, _ in itertools.islice(miscomputed(self.pairing.reference.side), 1):
                outcome.unchecked.append(Unchecked(f"the reference {wording.where(place)}", finding.fix))
        match = self.pairing.program
        paired = match.agrees | (match.error < thresholds.NEAR_MISS) & match.is_mutual(self.pairing.reference)
        shown = paired & match.side.plotted
        if origin is not None:
            # The origin may have no counterpart, and so no error. The first result after it that has one stands in.
            origin += int(shown[origin:].argmax())
        outcome.curve = curve_of(match.side.results, shown, match.error, match.tolerance, origin)
        return outcome

    def _is_before_training(self, pair: Pair) -> bool:
        when = self.pairing.program.side.results[pair.ours.output.result].when
        return pair.ours.output.kind in ("value", "loss") and when.phase == "forward" and not when.step

    def _first_fault(self, bad: list[Pair]) -> int | None:
        """A difference that is excused may come before one that is not. Each takes a search, so there is a limit."""
        outcome = self._outcome
        for turn in range(2 * _MOST_EXCUSES):
            if not (bad := [pair for pair in bad if not self._excused[pair.ours.output.result]]):
                return None
            if (origin := self._explain(bad.pop(0 if turn < _MOST_EXCUSES else -1))) is not None or outcome.is_refused:
                return origin
        if bad and not outcome.flip:
            why = f"they differ, and so did {2 * _MOST_EXCUSES} others for which rounding or a suppression accounts"
            outcome.unchecked.append(Unchecked(listed([pair.ours for pair in bad]), why))
        return None

    def _misaligned(self) -> Iterator[tuple[Finding, Place, int]]:
        """Sums cannot tell whether the gradient of a transposed weight is transposed with it."""
        for pair in self._outputs.pairs if self.pairing.both_widened else ():
            if pair.is_transposed and not is_chaotic(pair):
                tolerance = max(tolerance_of(pair, self.pairing), thresholds.LEAST_DIFFERENCE)
                if not are_aligned([pair.ours], [pair.theirs], tolerance):
                    yield misalignment_finding(self.pairing, pair)

    def _first_of(self, found: Iterable[tuple[Finding, Place, int]]) -> int | None:
        for finding, place, origin in found:
            if self._is_allowed(place):
                self._outcome.warnings.append(Note(SUPPRESSED, *line_of(place)))
            elif not self._excused[origin]:
                self._outcome.findings.append((finding, place))
                return origin
        return None

    def _disagrees(self, pair: Pair, *, with_coarse: bool = True) -> bool:
        if pair.wide_error <= self._least or pair.wide_error <= tolerance_of(
            pair, self.pairing, with_coarse=with_coarse
        ):
            return False
        ours, theirs, output = self.pairing.program, self.pairing.reference, pair.ours.output
        if output.kind in ("gradient", "update") and output.weight not in self._outputs.weights:
            # One program may keep a weight transposed.
            both = ours.is_explained[output.result] and theirs.is_explained[pair.theirs.output.result]
            return not both or self.pairing.agree(output.result, pair.theirs.output.result)
        # An index that a library reads for itself need not be the other program's next number.
        frames = output.place.frames
        is_librarys = output.how == "read" and pair.ours.size == 1 and bool(frames) and not frames[-1].user
        return not is_librarys or bool(ours.side.epsilon[output.result])

    def _explain(self, pair: Pair) -> int | None:
        """Returns the origin, if there is a finding."""
        pairing, outcome = self.pairing, self._outcome
        ours, theirs = pair.ours.output.result, pair.theirs.output.result
        disagreement, stretch = find_stretch(pairing, ours, theirs, pair.wide_error)
        if not self._only_rounds and (why := inputs.different_input(disagreement)):
            # After a flipped choice, the tokens that come back from Python differ too.
            if not outcome.flip:
                outcome.refuse(why)
            return None
        if not any(pairing.program.is_explained) and len(disagreement.near_misses) == 1:
            outcome.refuse("the runs have nothing in common: no value of the program is one of the reference's")
            return None
        if self._is_near_tie(stretch, pair):
            return None
        if is_chaotic(pair) and not disagreement.is_leap(stretch):
            why = "training has amplified the rounding so far that a fault would not show; stop earlier"
            why += " with --steps" if has_flags() else ""
            outcome.unchecked.append(Unchecked(f"step {pair.ours.output.when.step} and later ones", why))
            self._excused[stretch.ours :] = True
            return None
        coarse = self._coarse_of(pair)
        if (
            coarse > FLOAT32_EPSILON
            and pairing.program.agrees[ours]
            and pair.wide_error <= thresholds.spread_error(coarse)
        ):
            return None
        if pair.wide_error <= thresholds.LEAST_DIFFERENCE and not disagreement.is_leap(stretch):
            why = (
                f"with both programs in float64 it is still {percent(pair.wide_error)} off, but no one line makes "
                "that; it may be amplified rounding of constants, so give both the same ones, or try other inputs"
            )
            outcome.unchecked.append(Unchecked(f"the {listed([pair.ours])}", why))
            self._excused |= pairing.program.side.descendants(stretch.ours)
            return None
        finding, place, origin = difference_finding(disagreement, stretch, pair, compiled=self._compiled)
        if self._is_allowed(place):
            outcome.warnings.append(Note(SUPPRESSED, *line_of(place)))
            self._excused |= pairing.program.side.descendants(origin)
            return None
        outcome.findings.append((finding, place))
        sources = pairing.program.side.parents_outside(stretch.program)
        is_blurred = any(pairing.program.agrees[each] and not pairing.program.tight[each] for each in sources)
        if is_blurred and pairing.both_widened and finding.cause == "different_computation":
            # The fault may lie earlier, within the rounding of what agreed.
            self._plan_substitutes()
        return origin

    def _is_near_tie(self, stretch: Stretch, pair: Pair) -> bool:
        """Where a run could not be given its shadow's choices, a near tie may have sent it another way."""
        pairing = self.pairing
        side, other, theirs = pairing.program.side, pairing.reference.side, pairing.reference
        if pairing.both_widened and not (pairing.program.coarse[stretch.ours] or theirs.coarse[stretch.theirs]):
            return False
        for at in stretch.reference:
            choice = other.results[at]
            if choice.kind is not Kind.CHOICE or not all(theirs.agrees[each] for each in choice.parents):
                continue
            noise = max([other.epsilon[at], *(theirs.error[each] for each in choice.parents)])
            if other.tape.margins.get(at, 0.0) > thresholds.NEAR_TIES * noise:
                continue
            own = (each for each in stretch.program if side.results[each].kind in (Kind.CHOICE, Kind.KERNEL))
            for ours in own:
                result = side.results[ours]
                is_same = result.kind is Kind.KERNEL or (result.op, result.arguments) == (choice.op, choice.arguments)
                # Among many choices only a few are near ties, and they spoil only their share of what follows.
                flipped = min(pairing.error(ours, at), thresholds.MOST_ERROR_OF_ROUNDING)
                are_few = other.size[at] <= _FEW_CHOICES or pair.wide_error <= min(
                    thresholds.NEAR_TIES * flipped, thresholds.NEAR_MISS
                )
                if is_same and are_few:
                    self._flipped(at, other)
                    self._excused |= side.descendants(ours)
                    return True
        return False

    def _flipped(self, at: int, other: Side) -> None:
        choice, outcome = other.results[at], self._outcome
        if outcome.flip:
            return
        outcome.flip = wording.shown(choice)
        what = "what followed from the flipped choice differs for that reason, and was not compared"
        outcome.warnings.append(Note(what, *line_of(choice.place)))
        match = self.pairing.reference
        before = [
            each for each in range(at) if match.agrees[each] and other.is_float(each) and match.tolerance[each] < 1
        ]
        outcome.errors = [("value", float(match.error[before[-1]]))] if before else outcome.errors

    def _account_for_coarse_rounding(self, layers: QuantizedLayers) -> None:
        pairing, outcome = self.pairing, self._outcome
        if pairing.floor != thresholds.LEAST_DISAGREEMENT:
            # A search has moved the floor.
            pairing.judge(thresholds.LEAST_DISAGREEMENT)
        outcome.coarse = max(match.coarse.max(initial=0) for match in (pairing.program, pairing.reference))
        if outcome.coarse <= FLOAT32_EPSILON:
            # A kernel's result that was replaced leaves no coarse rounding behind.
            outcome.hidden = layers.undecided()
            return
        left = (pair for pair in self._outputs.pairs if not self._excused[pair.ours.output.result])
        rounded = (pair for pair in left if self._coarse_of(pair) > FLOAT32_EPSILON)
        pair = next((pair for pair in rounded if self._disagrees(pair, with_coarse=False)), None)
        outcome.hidden = (
            hidden_by_rounding(f"the {listed([pair.ours])}", pair.wide_error) if pair else layers.undecided()
        )
        if not pairing.both_widened:
            # Only a run with a shadow can be given the other's values.
            outcome.unchecked += filter(None, [outcome.hidden])
        elif outcome.hidden or outcome.flip:
            self._plan_substitutes()

    def _plan_substitutes(self) -> None:
        pairing, outcome = self.pairing, self._outcome
        outcome.reference_is_quantized = not has_quantization(pairing.program)
        quantized = pairing.reference if outcome.reference_is_quantized else pairing.program
        outcome.substitutes = tuple(plan_substitutes(quantized))

    def _coarse_of(self, pair: Pair) -> float:
        ours, theirs = self.pairing.program.coarse, self.pairing.reference.coarse
        return float(max(ours[pair.ours.output.result], theirs[pair.theirs.output.result]))
