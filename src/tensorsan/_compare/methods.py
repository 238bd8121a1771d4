"""For each kind of reference: which runs are made, and which analysis judges them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from tensorsan import formats
from tensorsan._analyses.compare import printed, wording, written
from tensorsan._analyses.compare.first_sight import at_first_sight
from tensorsan._analyses.compare.inputs import inputs_rounded_in
from tensorsan._analyses.compare.outcome import SUPPRESSED, Outcome
from tensorsan._analyses.compare.precision import Precision
from tensorsan._analyses.compare.programs import Programs
from tensorsan._analyses.compare.repeats import judge_repeats
from tensorsan._analyses.compare.rounded_inputs import judge_rounded_inputs
from tensorsan._analyses.compare.shadow_errors import loses_updates, measure
from tensorsan._analyses.compare.side import FLOAT32_EPSILON, Side
from tensorsan._analyses.compare.wording import percent
from tensorsan._compare.ranks import Tapes, counterparts, judge_ranks
from tensorsan._compare.runner import Runner
from tensorsan._compare.runs import Runs
from tensorsan._compare.substituting import Look, look_past_quantization
from tensorsan._compare.unrounding import Attempt, look_without_rounding
from tensorsan._invocation import option
from tensorsan._render.phrases import count
from tensorsan._report import Note, Unchecked
from tensorsan._trace import thresholds
from tensorsan._trace.places import Place
from tensorsan._trace.results import DoesNotFitError, Kind, Lane, Recording, ResultTape

_CLOSE_LOOK = Recording("float64", close=True)


class Methods:
    """A line for which `is_allowed` holds is never blamed."""

    def __init__(self, runs: Runs, is_allowed: Callable[[Place], bool]) -> None:
        self._runs, self._program, self._is_allowed = runs, runs.program, is_allowed

    def against(self, word: str) -> Outcome:
        if self._runs.reference:
            return self._against_reference(self._runs.reference)
        if word == "itself":
            first, second = (self._runs.record(self._program, Recording(kernels=True), "recording it") for _ in "12")
            return judge_ranks(judge_repeats, second, first)
        return self._against_eager() if word == "eager" else self._against_shadow(word)

    def _against_shadow(self, shadow: str) -> Outcome:
        def rerun(lanes: tuple[Lane, ...]) -> Tapes:
            return self._runs.record(self._program, Recording(shadow, lanes), "trying groups of lines")

        tapes = self._runs.record(self._program, Recording(shadow), f"recording it with a {shadow} shadow")
        return Precision(tapes, shadow, rerun, self._is_allowed).judge()

    def _against_eager(self) -> Outcome:
        runs = self._runs
        compiled = runs.record(self._program, Recording(kernels=True), "recording it compiled")
        if not _ran_kernels(compiled):
            return Outcome().refuse("the program ran no compiled code (Inductor's or JAX's), so it is eager already")
        eager = runs.record(self._program, Recording(eager=True), "recording it eagerly")
        if (first := judge_ranks(at_first_sight, compiled, eager)).is_settled:
            return first
        try:
            eager, widened = runs.record(self._program, _CLOSE_LOOK, "measuring its rounding"), True
        except DoesNotFitError as error:
            widened = False
            self._note_unmeasured(error)
        return _with_sizes(self._judge(compiled, eager, (False, widened), compiled=True), first)

    def _against_reference(self, reference: Runner) -> Outcome:
        runs = self._runs
        theirs = runs.record(reference, Recording(), "recording the reference")
        ours = runs.record(self._program, Recording(), "recording the program")
        if (first := judge_ranks(at_first_sight, ours, theirs)).is_settled:
            return self._with_printed(first, reference, (ours, theirs), (ours, theirs))
        wide = _starting_alike(ours, theirs)
        try:
            other = Look(reference, wide, runs.record(reference, wide, "widening the reference"))
            own = Look(self._program, wide, runs.record(self._program, wide, "widening the program"))
        except DoesNotFitError as error:
            self._note_unmeasured(error)
            return _with_sizes(self._judge(ours, theirs, (False, False)), first)
        outcome, last = self._judge_widened(own, other)
        outcome = self._explain_real_errors(outcome, first, ours, own.tapes, other)
        return self._with_printed(outcome, reference, (ours, theirs), last)

    def _judge_widened(self, own: Look, other: Look) -> tuple[Outcome, Sequence[Tapes]]:
        """Returns the outcome, and the pair of runs whose results agreed best."""
        judge = functools.partial(self._judge, widened=(True, True))
        outcome = judge(own.tapes, other.tapes)
        if not outcome.quantization:
            return outcome, (own.tapes, other.tapes)
        attempt = look_without_rounding(self._runs, outcome.quantization, own, other, judge)
        if attempt.tapes:
            return self._judge_undone(outcome, attempt, own, other), attempt.tapes
        return self._judge_still_rounded(outcome, attempt.outcome, own, other)

    def _judge_undone(self, rounded: Outcome, attempt: Attempt, own: Look, other: Look) -> Outcome:
        """`rounded` is the outcome with the quantization's rounding."""
        exact, ranges = attempt.outcome, attempt.ranges
        if exact.findings or exact.is_refused:
            has_named = any(finding.cause == "different_computation" for finding, _ in rounded.findings)
            is_uncertain = any(finding.uncertain for finding, _ in exact.findings)
            return rounded if has_named and is_uncertain else exact
        # Only the rounding differs, so nothing hides in it. It may still be too coarse.
        judge = functools.partial(self._judge, widened=(True, True), only_rounds=True)
        rounded = judge(own.tapes, other.tapes) if rounded.findings or rounded.is_refused else rounded
        outcome, *_ = look_past_quantization(self._runs, rounded, own, other, judge)
        too_coarse = [each for each in outcome.findings if rounded.findings or each[0].cause == "lost_precision"]
        return dataclasses.replace(
            outcome,
            findings=ranges.findings or too_coarse,
            unchecked=exact.unchecked + ranges.unchecked,
            warnings=exact.warnings + ranges.warnings,
        )

    def _judge_still_rounded(
        self, rounded: Outcome, attempt: Outcome, own: Look, other: Look
    ) -> tuple[Outcome, Sequence[Tapes]]:
        """`attempt` has the wrong weights, or else the rounding that could not be undone."""
        if attempt.findings:
            return dataclasses.replace(rounded, findings=attempt.findings, unchecked=[]), (own.tapes, other.tapes)
        judge = functools.partial(self._judge, widened=(True, True))
        outcome, *last = look_past_quantization(self._runs, rounded, own, other, judge)
        # Outputs that agree in spite of the rounding, as tokens may, hide nothing.
        if not outcome.findings and (rounded.hidden or rounded.flip or outcome.unchecked):
            outcome.unchecked += attempt.unchecked
        return outcome, last

    def _explain_real_errors(
        self, outcome: Outcome, first: Outcome, ours: Tapes, wide_ours: Tapes, other: Look
    ) -> Outcome:
        """`outcome` is that of the widened runs, and `first` that of the plain ones."""
        wide_theirs = other.tapes
        if flip := next((tape.flips[0] for tape in (*wide_ours, *wide_theirs) if tape.flips), None):
            outcome.flip = outcome.flip or wording.computed(flip.op, flip.place, flip.when)
        held, was_steered = outcome.worst_error, any(tape.steered for tape in (*wide_ours, *wide_theirs))
        if skipped := max(tape.skipped_steps for tape in (*wide_ours, *wide_theirs)):
            what = f"a loss scaler skips {count(skipped, 'step')}; the runs were compared as if it skipped none"
            first = dataclasses.replace(first, warnings=[*first.warnings, Note(what)], errors=outcome.errors)
        outcome = _with_sizes(outcome, first)
        epsilon = max(result.epsilon for tape in ours for result in tape.results)
        is_healthy = all(
            error <= thresholds.healthy_error(kind, max(epsilon, 2 * outcome.coarse)) for kind, error in first.errors
        )
        is_decided = outcome.findings or outcome.is_refused or any(each.what == SUPPRESSED for each in outcome.warnings)
        if is_decided or (is_healthy and not loses_updates(wide_ours)):
            return outcome
        # The programs are the same, so the difference is one side's rounding, or its compiler's.
        found = self._against_shadow("float32" if epsilon > FLOAT32_EPSILON else "float64")
        if not (found.findings or is_healthy) and _ran_kernels(ours, "compiled code"):
            found = self._against_eager()
        if found.findings:
            return dataclasses.replace(outcome, findings=found.findings, curve=found.curve)
        outcome.unchecked += [] if found.is_refused else found.unchecked
        if is_healthy:
            return outcome
        if lost := self._lost_in_inputs(wide_ours, other):
            return dataclasses.replace(outcome, findings=lost.findings, unchecked=outcome.unchecked + lost.unchecked)
        _judge_references_rounding(outcome, wide_ours, wide_theirs)
        if first.worst_error > 10 * held and not (outcome.flip or was_steered):
            why = (
                f"op by op the runs are only {percent(held)} apart, so it comes from a fused or compiled kernel, or "
                f"they do not repeat; try {option('against', 'eager')} and {option('against', 'itself')} on each"
            )
            outcome.unchecked.append(Unchecked(f"a difference of {percent(first.worst_error)}", why))
        return outcome

    def _lost_in_inputs(self, wide_ours: Tapes, other: Look) -> Outcome | None:
        """Both shadows started from rounded inputs, so neither has shown what that rounding costs."""
        if not (dtypes := {dtype for _, dtype in other.recording.rounded}):
            return None
        exact = self._runs.record(other.runner, _CLOSE_LOOK, "measuring what narrow inputs cost")
        narrowest = max(dtypes, key=lambda each: formats.get(each).eps)
        judge = functools.partial(judge_rounded_inputs, program=wide_ours, dtype=narrowest)
        lost = judge_ranks(judge, other.tapes, exact)
        if not (lost.findings or lost.unchecked):
            return None
        return dataclasses.replace(lost, findings=[each for each in lost.findings if not self._is_allowed(each[1])])

    def _with_printed(
        self, outcome: Outcome, reference: Runner, plain: Sequence[Tapes], closest: Sequence[Tapes]
    ) -> Outcome:
        """Each has the program's tapes and the reference's. In `closest`, Python got the most alike values."""
        if outcome.findings or outcome.is_refused:
            return outcome
        if found := list(written.mismatches(closest[0][0], closest[1][0])):
            again = [self._runs.record(each, Recording(), "writing again") for each in (self._program, reference)]
            twice = ((first[0], second[0]) for first, second in zip(plain, again, strict=True))
            if mismatch := next(written.repeated(found, *twice), None):
                same = list(printed.on_other_text(plain[0][0].printed, plain[1][0].printed))
                warnings = [each for each in outcome.warnings if each not in same]
                unchecked = [*outcome.unchecked, mismatch.unchecked]
                return dataclasses.replace(outcome, warnings=warnings, unchecked=unchecked, identical=False)
        return outcome

    def _judge(
        self,
        ours: Tapes,
        theirs: Tapes,
        widened: tuple[bool, bool],
        *,
        compiled: bool = False,
        only_rounds: bool = False,
    ) -> Outcome:
        def judge(one: ResultTape, other: ResultTape) -> Outcome:
            sides = Side(one, widened=widened[0]), Side(other, widened=widened[1])
            return Programs(*sides, compiled=compiled, only_rounds=only_rounds, is_allowed=self._is_allowed).judge()

        return judge_ranks(judge, ours, theirs)

    def _note_unmeasured(self, error: DoesNotFitError) -> None:
        why = f"{error}; so the noise was judged by the formats alone, and a fault within it would not show"
        self._runs.gaps[Unchecked("differences as small as rounding", why)] = None


def _with_sizes(outcome: Outcome, first: Outcome) -> Outcome:
    """The sizes that a user sees are those of the plain runs, unless a flipped choice is most of them."""
    outcome.warnings += first.warnings
    outcome.unchecked += first.unchecked
    if outcome.flip and first.worst_error > 3 * outcome.worst_error:
        return dataclasses.replace(outcome, error_after_flip=first.worst_error)
    return dataclasses.replace(outcome, errors=first.errors or outcome.errors, flip=None)


def _starting_alike(ours: Tapes, theirs: Tapes) -> Recording:
    """A close look in which both shadows start from rounded inputs, where one side has only those."""
    pairs = (each for pair in counterparts(ours, theirs) for each in (pair, pair[::-1]))
    rounded = (found for narrow, wide in pairs for found in inputs_rounded_in(narrow, wide))
    return dataclasses.replace(_CLOSE_LOOK, rounded=tuple(dict(rounded).items()))


def _ran_kernels(tapes: Tapes, op: str | None = None) -> bool:
    return any(each.kind is Kind.KERNEL and op in (None, each.op) for tape in tapes for each in tape.results)


def _judge_references_rounding(outcome: Outcome, ours: Tapes, theirs: Tapes) -> None:
    own, others = (
        max((float(each.errors[0]) for each in measure(tapes).values() if each.output.kind == "value"), default=0)
        for tapes in (ours, theirs)
    )
    if others <= 4 * own:
        return
    what = f"is {percent(others)} off its own result in float64, and the program {percent(own)}"
    epsilon = max(result.epsilon for tape in theirs for result in tape.results)
    if min(others, outcome.worst_error) > thresholds.spread_error(epsilon):
        why = f"the reference {what}; compare the reference against float64 to get the line that loses it"
        outcome.unchecked.append(Unchecked(f"a difference of {percent(outcome.worst_error)}", why))
    else:
        outcome.warnings.append(Note(f"the reference's rounding is the larger: it {what}"))
