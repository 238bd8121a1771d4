"""Finds the line whose rounding costs the answer, by letting groups of lines round in an otherwise wide shadow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.first_sight import why_nothing_to_compare
from tensorsan._analyses.compare.outcome import Outcome, curve_of
from tensorsan._analyses.compare.precision_advice import Blamed, precision_finding
from tensorsan._analyses.compare.shadow_errors import ONE_WEIGHT, Key, Measured, measure
from tensorsan._analyses.compare.side import Side, relative
from tensorsan._report import Note, Unchecked
from tensorsan._trace import thresholds
from tensorsan._trace.places import Place, line_of
from tensorsan._trace.results import Array, Lane, ResultTape, Rounding

_MOST_SUSPECTS = 3
_MOST_LANES = 12

Rerun = Callable[[tuple[Lane, ...]], Sequence[ResultTape]]
"""Runs the program once more with these lanes, and gives the tape of each rank."""


class Precision:
    """`tapes` are those of a run with a shadow and no lanes. A line for which `is_allowed` holds is never blamed."""

    def __init__(
        self, tapes: Sequence[ResultTape], shadow: str, rerun: Rerun, is_allowed: Callable[[Place], bool]
    ) -> None:
        self._tapes, self._shadow, self._rerun, self._is_allowed = tapes, shadow, rerun, is_allowed
        self._sides = [Side(tape, widened=True) for tape in tapes]
        self._lines: dict[str, Rounding] = {line: each for tape in tapes for line, each in tape.lines.items()}
        self._measured = measure(tapes)
        self._epsilons = _epsilons_of(self._measured, self._sides)
        self._limits = {
            key: thresholds.healthy_error(each.output.kind, self._epsilons[key])
            for key, each in self._measured.items()
            if not self._is_zero(key)
        }
        self._failing = [key for key, limit in self._limits.items() if self._measured[key].errors[0] > limit]
        # A weight alone is looked into only where the whole is healthy, since the whole says more.
        self._failing = [key for key in self._failing if key[0] != ONE_WEIGHT] or self._failing
        self._outcome = Outcome()

    def judge(self) -> Outcome:
        outcome, tape = self._outcome, self._tapes[0]
        if all(map(why_nothing_to_compare, self._tapes)):
            return outcome.refuse(f"the program {why_nothing_to_compare(tape)}")
        if not self._lines and not any(each.gaps for each in self._tapes):
            return outcome.refuse(_nothing_differs(self._shadow))
        for key, each in self._measured.items():
            if self._is_zero(key):
                what = f"this value is zero but for rounding, so its digits differ {_in(self._shadow)}"
                outcome.warnings.append(Note(what, *line_of(each.output.place)))
            elif each.output.kind != "scores" and key[0] != ONE_WEIGHT:
                outcome.errors += [(each.output.kind, float(each.errors[0]))] * each.members
        if not outcome.errors:
            return outcome.refuse("the program gives out only values that are zero but for rounding")
        if flip := next((flip for each in self._tapes for flip in each.flips), None):
            outcome.flip = wording.computed(flip.op, flip.place, flip.when)
        blamed = self._search() if self._failing else None
        origin = None
        if blamed:
            finding = precision_finding(blamed, self._shadow, tape)
            outcome.findings.append((finding, blamed.lines[0].place))
            origin = _result_of(blamed.lines[0], tape)
        side = self._sides[0]
        band = np.array([thresholds.healthy_error("value", each) for each in side.epsilon])
        outcome.curve = curve_of(side.results, side.plotted, relative(side.noise, side.norm, 0.0), band, origin)
        return outcome

    def _is_zero(self, key: Key) -> bool:
        """Whether the shadow is no more than its own rounding, as the difference of two equal results is."""
        wide = {"float32": 2.0**-23, "float64": 2.0**-52}.get(self._shadow, 0.0)
        return self._measured[key].remains * self._epsilons[key] <= thresholds.NOISE_OF_A_ZERO * wide and bool(
            self._epsilons[key] > wide > 0
        )

    def _search(self) -> Blamed | None:
        allowed = tuple(line for line, each in self._lines.items() if self._is_allowed(each.place))
        groups = [[line for line in self._lines if line not in allowed]]
        costs: dict[tuple[str, ...], Array] = {}
        limits = np.array([self._limits[key] for key in self._failing])
        best: tuple[str, ...] = ()
        is_first_round = True
        while groups and groups[0] and any(len(group) > 1 or tuple(group) not in costs for group in groups):
            pieces = max(2, _MOST_LANES // len(groups))
            parts = [tuple(part) for group in groups for part in _split(group, pieces)]
            untried = [part for part in parts if part not in costs]
            costs |= zip(untried, self._try([Lane(part) for part in untried]), strict=True)
            scores = {part: float((costs[part] / limits).max()) for part in parts}
            ranked = sorted(parts, key=scores.__getitem__, reverse=True)
            best = ranked[0]
            if is_first_round and not allowed and (found := self._unexplained([costs[part] for part in parts])):
                self._outcome.unchecked.append(found)
                return None
            is_first_round = False
            if scores[best] <= 1 and not self._is_far_off():
                return None
            groups = [list(part) for part in ranked[:_MOST_SUSPECTS] if part == best or scores[part] > scores[best] / 4]
        if not best:
            return None
        at = int((costs[best] / limits).argmax())
        suspects = self._in_order(
            [group[0] for group in groups], {line[0]: cost[at] for line, cost in costs.items() if len(line) == 1}
        )
        return self._prove(suspects, at, float(costs[suspects[:1]][at]), allowed)

    def _unexplained(self, costs: list[Array]) -> Unchecked | None:
        """An error that all the lines together do not make comes from something that the shadow did not see."""
        for key, explained in zip(self._failing, np.sum(costs, 0), strict=True):
            output, total = self._measured[key].output, self._measured[key].errors[0]
            if explained < min(total / 10, self._limits[key]):
                what = f"{wording.name_of(output).lower()}, which is {wording.percent(total)} off its shadow"
                return Unchecked(
                    what, "no line's rounding explains that: a kernel out of sight wrote it, or runs differ"
                )
        return None

    def _in_order(self, lines: list[str], costs: dict[str, float]) -> tuple[str, ...]:
        """The first overflow, which the others follow from; else the costliest, or the earliest that costs as much."""
        most = max(min(costs[line], 1.0) for line in lines)
        position = {line: at for at, line in enumerate(self._lines)}

        def rank(line: str) -> tuple[float, float, int]:
            overflow = self._lines[line].order if math.isinf(self._lines[line].error) else math.inf
            return overflow, -most if costs[line] > 0.7 * most else -costs[line], position[line]

        return tuple(sorted(lines, key=rank))

    def _prove(self, suspects: tuple[str, ...], at: int, alone: float, allowed: tuple[str, ...]) -> Blamed | None:
        key = self._failing[at]
        measured = self._measured[key]
        widened = [Lane((*suspects[:taken], *allowed), inverted=True) for taken in range(1, len(suspects) + 1)]
        rests = [float(each[at]) for each in self._try(widened)]
        total = float(measured.errors[0])
        enough = max(self._limits[key], 1.5 * min(rests))
        taken = next(taken for taken, rest in enumerate(rests, 1) if rest <= enough)
        is_proved = alone > self._limits[key] and rests[taken - 1] <= total / 2
        if not is_proved and (allowed or not self._is_far_off()) and not (allowed and alone > self._limits[key]):
            return None
        lines = [self._lines[line] for line in suspects[:taken]]
        return Blamed(lines, measured.output, total, alone, rests[taken - 1], is_proved, key[0] == ONE_WEIGHT)

    def _is_far_off(self) -> bool:
        """Whether the error is too large to pass, even if it is spread over many lines."""
        return any(
            self._measured[key].errors[0] > max(thresholds.spread_error(self._epsilons[key]), 2 * self._limits[key])
            for key in self._failing
        )

    def _try(self, lanes: list[Lane]) -> list[Array]:
        """For each lane, the error of each failing output."""
        found: list[Array] = []
        room = min(
            (tape.spare_bytes // (2 * tape.shadow_bytes + 1) for tape in self._tapes if tape.spare_bytes),
            default=_MOST_LANES,
        )
        for start in range(0, len(lanes), at_once := max(1, min(room, _MOST_LANES))):
            some = tuple(lanes[start : start + at_once])
            tapes = self._rerun(some)
            for line, rounding in (item for tape in tapes for item in tape.lines.items()):
                if line in self._lines and rounding.error > self._lines[line].error:
                    self._lines[line] = rounding
            measured = measure(tapes)
            errors = [measured[key].errors[1:] if key in measured else np.zeros(len(some)) for key in self._failing]
            found += list(np.transpose(errors))
        return found


def _epsilons_of(measured: dict[Key, Measured], sides: list[Side]) -> dict[Key, float]:
    """For each output, the epsilon of the narrowest format that it was computed through.

    A choice's scores are not among the results, so they take that of the narrowest format in their run.
    """
    found: dict[int, float] = {}
    for side in sides:
        narrowest = float(side.epsilon.max(initial=0))
        for output in side.tape.outputs:
            found[id(output)] = float(side.epsilon[output.result]) if output.result >= 0 else narrowest
    return {key: found[id(each.output)] for key, each in measured.items()}


def _split(lines: list[str], pieces: int) -> list[list[str]]:
    size = math.ceil(len(lines) / pieces)
    return [lines[start : start + size] for start in range(0, len(lines), size)]


def _result_of(rounding: Rounding, tape: ResultTape) -> int | None:
    frames = rounding.place.frames
    return next(
        (at for at, each in enumerate(tape.results) if each.op == rounding.op and each.place.frames == frames), None
    )


def _in(shadow: str) -> str:
    return "on the CPU" if shadow == "cpu" else f"in {shadow}"


def _nothing_differs(shadow: str) -> str:
    if shadow == "cpu":
        return "the program computed nothing on a GPU, so there is nothing to compare with the CPU"
    advice = "; compare it against float64" if shadow == "float32" else ""
    return f"the program computes nothing in a format narrower than {shadow}{advice}"
