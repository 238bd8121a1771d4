"""Judges two different programs: whether they compute the same, and if not, where they part."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorsan._analyses.compare import inputs, wording
from tensorsan._analyses.compare.differences import difference_finding
from tensorsan._analyses.compare.first_sight import errors_of, listed
from tensorsan._analyses.compare.outcome import SUPPRESSED, Outcome, curve_of
from tensorsan._analyses.compare.output_pairs import (
    OutputPairs,
    Pair,
    is_chaotic,
    is_result,
    tolerance_of,
    unexplained,
)
from tensorsan._analyses.compare.pairing import Pairing
from tensorsan._analyses.compare.side import Side
from tensorsan._analyses.compare.stretch import Stretch, find_stretch
from tensorsan._analyses.compare.wording import percent
from tensorsan._report import Note, Unchecked
from tensorsan._trace import thresholds
from tensorsan._trace.places import Place, line_of
from tensorsan._trace.results import Kind

_MOST_EXCUSES = 8
_FEW_CHOICES = 16


class Programs:
    """A side is widened if its tape has a shadow."""

    def __init__(
        self,
        program: Side,
        reference: Side,
        *,
        compiled: bool = False,
        is_allowed: Callable[[Place], bool] = lambda _: False,
    ) -> None:
        self.pairing = Pairing(program, reference)
        self._outputs, self._compiled = OutputPairs(program.tape, reference.tape), compiled
        self._outcome, self._is_allowed = Outcome(), is_allowed
        self._excused = np.zeros(len(program), bool)
        """What follows from a flipped choice or a suppressed line."""

    def judge(self) -> Outcome:
        outcome, pairs = self._outcome, self._outputs.pairs
        outcome.errors = errors_of(pairs)
        if self.pairing.both_widened and pairs:
            outcome.widened_error = max((error for _, error in errors_of(pairs, widened=True)), default=0.0)
        origin = self._first_fault(list(filter(self._disagrees, pairs)))
        if not (outcome.findings or outcome.is_refused):
            self._account_for_the_rest()
            self._warn_of_slight_difference()
        match = self.pairing.program
        paired = match.agrees | (match.error < thresholds.NEAR_MISS) & match.is_mutual(self.pairing.reference)
        shown = paired & match.side.plotted
        if origin is not None:
            # The origin may have no counterpart, and so no error. The first result after it that has one stands in.
            origin += int(shown[origin:].argmax())
        outcome.curve = curve_of(match.side.results, shown, match.error, match.tolerance, origin)
        return outcome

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

    def _disagrees(self, pair: Pair, least: float = thresholds.LEAST_DIFFERENCE) -> bool:
        if pair.wide_error <= least or pair.wide_error <= tolerance_of(pair, self.pairing):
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

    def _warn_of_slight_difference(self) -> None:
        """One that is no rounding, but too small on these inputs to be a finding, such as another epsilon."""
        if not self.pairing.both_widened or self._outcome.flip:
            return
        slight = (pair for pair in self._outputs.pairs if pair.wide_error <= thresholds.LEAST_DIFFERENCE)
        if pair := next((pair for pair in slight if self._disagrees(pair, thresholds.LEAST_DISAGREEMENT)), None):
            _, stretch = find_stretch(self.pairing, pair.ours.output.result, pair.theirs.output.result, pair.wide_error)
            place = self.pairing.program.side.results[stretch.origin].place
            what = (
                f"the programs compute differently {wording.where(place)}, but here it costs only "
                f"{percent(pair.wide_error)}"
            )
            self._outcome.warnings.append(Note(what, *line_of(place)))

    def _explain(self, pair: Pair) -> int | None:
        """Returns the origin, if there is a finding."""
        pairing, outcome = self.pairing, self._outcome
        ours, theirs = pair.ours.output.result, pair.theirs.output.result
        disagreement, stretch = find_stretch(pairing, ours, theirs, pair.wide_error)
        if why := inputs.different_input(disagreement):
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
            why = "training has amplified the rounding so far that a fault would not show; compare fewer with --steps"
            outcome.unchecked.append(Unchecked(f"step {pair.ours.output.when.step} and later ones", why))
            self._excused[stretch.ours :] = True
            return None
        coarse = max(pairing.program.coarse[ours], pairing.reference.coarse[theirs])
        if coarse and pairing.program.agrees[ours] and pair.wide_error <= thresholds.spread_error(coarse):
            return None
        finding, place, origin = difference_finding(disagreement, stretch, pair, compiled=self._compiled)
        if self._is_allowed(place):
            outcome.warnings.append(Note(SUPPRESSED, *line_of(place)))
            self._excused |= pairing.program.side.descendants(origin)
            return None
        outcome.findings.append((finding, place))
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

    def _account_for_the_rest(self) -> None:
        pairing, outputs, outcome = self.pairing, self._outputs, self._outcome
        ours = list(unexplained(outputs.only_ours, pairing.program))
        theirs = list(unexplained(outputs.only_theirs, pairing.reference))
        outcome.coarse = max(match.coarse.max(initial=0) for match in (pairing.program, pairing.reference))
        if ours and theirs:
            why = f"the reference has none of that size, but {listed(theirs)}"
            outcome.unchecked.append(Unchecked(f"the program's {listed(ours)}", why))
        elif ours or theirs:
            name, left = ("program", ours) if ours else ("reference", theirs)
            what = f"only the {name} gives {listed(left)}, so that was not compared"
            if any(each.output.kind != "value" or is_result(each) for each in left):
                outcome.unchecked.append(Unchecked(f"the {name}'s {listed(left)}", "the other run has no such output"))
            elif any(each.output.how != "read" or "float" in each.output.dtype for each in left):
                outcome.warnings.append(Note(what, *line_of(left[0].output.place)))
        coarse = max(
            (tolerance_of(pair, pairing) for pair in outputs.pairs if pair.ours.output.kind == "value"), default=0
        )
        if coarse > 1e-3 and outcome.coarse > 1e-4:
            what = (
                "a quantization or a kernel rounds where no shadow can follow, so a fault under "
                f"{percent(coarse)} would not show"
            )
            outcome.warnings.append(Note(what))
