"""Judges the quantizers that leave most of their range unused, by what their rounding alone costs the outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.first_sight import errors_of
from tensorsan._analyses.compare.loaded_codes import WEIGHTS_FIX
from tensorsan._analyses.compare.outcome import Outcome
from tensorsan._analyses.compare.output_pairs import OutputPairs
from tensorsan._analyses.compare.pairing import LEAST_TELLING_SIZE
from tensorsan._analyses.compare.quantization import layer_of
from tensorsan._analyses.compare.side import Side
from tensorsan._analyses.compare.wording import percent
from tensorsan._render.phrases import count
from tensorsan._report import Finding, Note, Symptom, Unchecked
from tensorsan._report.comparison import Difference
from tensorsan._trace import thresholds
from tensorsan._trace.places import line_of
from tensorsan._trace.results import ResultTape

Pairs = Sequence[tuple[ResultTape, ResultTape]]

_LEAST_USED = 1 / 3
"""One batch spans half to three quarters of a range that was calibrated on many."""
_NOTABLE, _LARGE = 0.3, 0.6
"""Of the outputs' error. Errors add in squares, so these make a tenth and over a third of it."""
_LEAST_COST = 2.0**-8
"""Half a step in 8 bits. Less than that leaves no doubt worth a verdict."""


class WideRanges:
    """`tapes` are those of a run whose shadow has undone the rounding."""

    def __init__(self, tapes: Sequence[ResultTape]) -> None:
        found = [(tape, at) for tape in tapes for at, span in tape.spans.items() if span.used < _LEAST_USED]
        self._found = [(tape, at) for tape, at in found if _size(tape, at) >= LEAST_TELLING_SIZE]
        self.suspects = tuple({at for _, at in self._found})

    def judge(self, alone: Pairs, rounded: Pairs) -> Outcome:
        """Each has the program's tapes with the reference's. In `alone`, only the suspects round."""
        cost, error = _error_of(alone), _error_of(rounded)
        if cost <= _NOTABLE * error:
            return Outcome()
        tape, at = max(self._found, key=lambda each: each[0].spans[each[1]].error)
        result, span = tape.results[at], tape.spans[at]
        others = len({layer_of(each.results[result]) for each, result in self._found}) - 1
        whose = f"its rounding, with that of {count(others, 'more such quantizer')}," if others else "its rounding"
        use = f"its values span only {span.used:.0%} of its range"
        costs = f"{whose} leaves the outputs {percent(cost)} off, and all rounding {percent(max(error, cost))}"
        is_weight, is_large = _is_of_weights(tape, at), cost > max(_LARGE * error, _LEAST_COST)
        if is_weight or (is_large and cost > thresholds.ERROR_LEAP * 2 / span.steps):
            finding = Finding(
                wording.origin_of(result.op, result.place, result.when, tape),
                "lost_precision",
                f"This quantizer's scale is too large: {use}.",
                WEIGHTS_FIX if is_weight else "Calibrate it on inputs like these, or leave outliers out of its range.",
                Symptom("difference", f"A scale that is too large leaves the outputs {percent(cost)} off"),
                stack=result.place.frames,
                difference=Difference((), (wording.shown(result, span.error),), proof=f"By itself, {costs}."),
            )
            return Outcome([(finding, result.place)])
        if is_large:
            why = f"{use}; {costs}; calibrate it again, or compare on inputs as large as those it was calibrated on"
            return Outcome(unchecked=[Unchecked(f"the scale of the quantizer {layer_of(result)}", why)])
        return Outcome(warnings=[Note(f"the quantizer {layer_of(result)}: {use}; {costs}", *line_of(result.place))])


def _size(tape: ResultTape, at: int) -> int:
    return math.prod(tape.results[at].shape) if at < len(tape.results) else 0


def _error_of(pairs: Pairs) -> float:
    errors = (error for pair in pairs for _, error in errors_of(OutputPairs(*pair).pairs, widened=True))
    return max(errors, default=0.0)


def _is_of_weights(tape: ResultTape, at: int) -> bool:
    """Whether no data leads to this result, so that other inputs would not need its range either."""
    side = Side(tape, widened=False)
    behind = side.ancestors(at, lambda each: each not in tape.weights)
    has_weight = any(each in tape.weights and side.size[each] == side.size[at] for each in side.parents_outside(behind))
    return has_weight and not any(side.is_source[each] and side.size[each] > 1 for each in behind)
