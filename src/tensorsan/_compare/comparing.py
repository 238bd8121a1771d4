"""The runs of one comparison, from the first recording to the report."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence

from tensorsan._analyses.blame.entries import with_entry
from tensorsan._analyses.blame.suppressor import Suppressor
from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.inputs import inputs_rounded_in
from tensorsan._analyses.compare.outcome import Outcome, summary
from tensorsan._analyses.compare.precision import Precision
from tensorsan._analyses.compare.programs import Programs, at_first_sight
from tensorsan._analyses.compare.repeats import judge_repeats
from tensorsan._analyses.compare.shadow_errors import measure
from tensorsan._analyses.compare.side import Side
from tensorsan._compare.progress import RunCounter
from tensorsan._compare.runner import RunFailedError, Runner
from tensorsan._report import Finding, Note, Report, Unchecked
from tensorsan._report.comparison import Comparison
from tensorsan._trace import thresholds
from tensorsan._trace.patterns import Suppressions
from tensorsan._trace.results import Kind, Lane, Recording, ResultTape

Tapes = Sequence[ResultTape]
_COLLECTIVES = "c10d.", "_c10d_functional."


class _DoesNotFitError(Exception):
    pass


class _FailedError(Exception):
    def __init__(self, runner: Runner, how: str) -> None:
        self.runner, self.how = runner, how


def compare(
    program: Runner, against: str, reference: Runner | None, suppressions: Suppressions, *, progress: bool = False
) -> Report:
    """`against` is one of the words, or else names `reference`."""
    return _Comparing(program, against, reference, suppressions, progress).report()


class _Comparing:
    def __init__(
        self, program: Runner, against: str, reference: Runner | None, suppressions: Suppressions, progress: bool
    ) -> None:
        self._program, self._against, self._reference = program, against, reference
        self._suppressions, self._suppressor = suppressions, Suppressor(suppressions, lambda: None)
        self._counter = RunCounter(5 if reference else 3, shown=progress)
        self._comparison = Comparison(against)
        self._gaps: dict[Unchecked, None] = {}
        self._reference_may_have_nan = self._gave_nan = False
        self._reference_notes: list[Note] = []

    def report(self) -> Report:
        failure = None
        try:
            try:
                outcome = self._judge()
            except _DoesNotFitError as error:
                outcome = Outcome().refuse(f"{error}; compare a smaller batch, or fewer layers")
            except _FailedError as error:
                outcome, failure = Outcome(), error
            reference_failed = failure is not None and failure.runner is self._reference
            in_reference = self._trace_reference() if reference_failed or self._reference_may_have_nan else ()
        finally:
            self._counter.close()
        last = Report() if reference_failed else self._run_unchanged()
        if failure:
            name = "reference" if reference_failed else "program"
            when = (
                ""
                if reference_failed or last.program_status or last.findings
                else " while it was recorded, though not alone"
            )
            outcome.refuse(f"the {name} failed{when}: {failure.how}")
        return self._joined(outcome, last, in_reference)

    def _judge(self) -> Outcome:
        if self._reference:
            return self._against_reference(self._reference)
        if self._against == "eager":
            return self._against_eager()
        if self._against == "itself":
            first, second = (
                self._record(self._program, Recording(kernels=True), "recording the program") for _ in "12"
            )
            return _of_ranks(judge_repeats, second, first)
        return self._against_shadow(self._against)

    def _against_shadow(self, shadow: str) -> Outcome:
        def rerun(lanes: tuple[Lane, ...]) -> Tapes:
            return self._record(self._program, Recording(shadow, lanes), "trying groups of lines")

        tapes = self._record(self._program, Recording(shadow), f"recording the program with a {shadow} shadow")
        return Precision(tapes, shadow, rerun, functools.cache(self._suppressor.count)).judge()

    def _against_eager(self) -> Outcome:
        compiled = self._record(self._program, Recording(kernels=True), "recording the compiled program")
        if not any(result.kind is Kind.KERNEL for tape in compiled for result in tape.results):
            return Outcome().refuse(
                "the program ran no code that torch.compile made with Inductor, so it is eager already"
            )
        doing = "recording the eager program"
        eager = self._record(self._program, Recording(eager=True), doing)
        first, is_settled = _first_sight(compiled, eager)
        if is_settled:
            return first
        try:
            eager, widened = (
                self._record(self._program, Recording("float64", close=True), f"{doing} with a shadow"),
                True,
            )
        except _DoesNotFitError as error:
            widened = self._judge_by_formats(error)

        def judge(ours: ResultTape, theirs: ResultTape) -> Outcome:
            return Programs(Side(ours, widened=False), Side(theirs, widened=widened), compiled=True).judge()

        return self._with_first_sight(_of_ranks(judge, compiled, eager), first)

    def _against_reference(self, reference: Runner) -> Outcome:
        theirs = self._record(reference, Recording(), "recording the reference")
        self._reference_may_have_nan = any(map(_may_have_nan, theirs))
        ours = self._record(self._program, Recording(), "recording the program")
        first, is_settled = _first_sight(ours, theirs)
        if is_settled:
            return first
        had_kernels = any(result.op == "compiled code" for tape in ours for result in tape.results)
        try:
            outcome = self._widened(reference, _rounded_inputs(ours, theirs))
        except _DoesNotFitError as error:
            widened = self._judge_by_formats(error)
            outcome = _of_ranks(
                lambda *tapes: Programs(*(Side(each, widened=widened) for each in tapes)).judge(), ours, theirs
            )
            return self._with_first_sight(outcome, first)
        outcome = self._with_first_sight(outcome, first)
        if outcome.findings or outcome.is_refused or not _is_beyond_healthy(first, ours):
            return outcome
        # The programs are the same, so the difference is one side's rounding, or its compiler's.
        narrowest = max(result.epsilon for tape in ours for result in tape.results)
        looks = [
            lambda: self._against_shadow("float32" if narrowest > 1e-6 else "float64"),
            *[self._against_eager] * had_kernels,
        ]
        for look in looks:
            if (found := look()).findings:
                return dataclasses.replace(outcome, findings=found.findings, curve=found.curve)
        outcome.warnings += self._reference_notes
        return outcome

    def _widened(self, reference: Runner, rounded: tuple[tuple[tuple[int, str], ...], ...]) -> Outcome:
        close = Recording("float64", close=True)
        theirs = self._record(reference, dataclasses.replace(close, rounded=rounded[1]), "widening the reference")
        ours = self._record(self._program, dataclasses.replace(close, rounded=rounded[0]), "widening the program")
        outcome = _of_ranks(
            lambda *tapes: Programs(*(Side(each, widened=True) for each in tapes)).judge(), ours, theirs
        )
        flips = [flip for tape in (*ours, *theirs) for flip in tape.flips[:1]]
        if flips and not outcome.flip:
            outcome.flip = wording.computed(flips[0].op, flips[0].place, flips[0].when)
        errors = [
            max((float(each.errors[0]) for each in measure(tapes).values() if each.output.kind == "value"), default=0)
            for tapes in (ours, theirs)
        ]
        if errors[1] > 4 * errors[0]:
            what = f"the reference's rounding is the larger: it is {wording.percent(errors[1])} off its own result in float64"
            self._reference_notes.append(Note(f"{what}, and the program {wording.percent(errors[0])}"))
        return outcome

    def _judge_by_formats(self, error: Exception) -> bool:
        why = f"{error}; so the noise was judged by the formats alone, and a fault within it would not show"
        self._gaps[Unchecked("differences as small as rounding", why)] = None
        return False

    def _with_first_sight(self, outcome: Outcome, first: Outcome) -> Outcome:
        """The sizes that a user sees are those of the plain runs, unless a flipped choice is most of them."""
        plain, held = (max((error for _, error in each.errors), default=0.0) for each in (first, outcome))
        if outcome.flip and plain > 3 * held:
            self._comparison = dataclasses.replace(self._comparison, error_after_flip=plain)
        else:
            outcome.errors, outcome.flip = first.errors or outcome.errors, None
        return outcome

    def _record(self, runner: Runner, recording: Recording, doing: str) -> Tapes:
        self._counter.begin(doing)
        start = time.monotonic()
        try:
            tapes = runner.record(recording)
        except RunFailedError as error:
            raise _FailedError(runner, str(error)) from error
        if failure := next((tape.failure for tape in tapes if tape.failure), None):
            raise _DoesNotFitError(failure)
        self._gaps |= dict.fromkeys(gap for tape in tapes for gap in tape.gaps)
        self._gave_nan |= any(map(_gave_nan, tapes))
        if recording.shadow and not recording.lanes and runner is self._program:
            self._comparison = dataclasses.replace(
                self._comparison,
                shadow=self._comparison.shadow or recording.shadow,
                shadow_bytes=self._comparison.shadow_bytes or max((tape.shadow_bytes for tape in tapes), default=0),
                shadow_seconds=self._comparison.shadow_seconds or time.monotonic() - start,
            )
        return tapes or [ResultTape()]

    def _trace_reference(self) -> tuple[Finding, ...]:
        assert self._reference is not None
        self._counter.begin("looking for the reference's NaN")
        findings = self._reference.trace(is_last=False).findings
        return tuple(
            dataclasses.replace(
                each, symptom=dataclasses.replace(each.symptom, what=f"In the reference: {each.symptom.what}")
            )
            for each in findings
        )

    def _run_unchanged(self) -> Report:
        start = time.monotonic()
        report = self._program.trace(is_last=True)
        self._counter.runs += 1
        self._comparison = dataclasses.replace(self._comparison, plain_seconds=time.monotonic() - start)
        return report

    def _joined(self, outcome: Outcome, last: Report, in_reference: tuple[Finding, ...]) -> Report:
        findings, warnings = list[Finding](), list(outcome.warnings)
        for finding, place in outcome.findings:
            if self._suppressor.count(place, finding.origin.op):
                what = "a suppressed difference starts here, and hides any other in the values that it reaches"
                warnings.append(Note(what, finding.origin.file, finding.origin.line))
            else:
                findings.append(with_entry(finding, self._suppressions.project))
        if self._gave_nan and not (last.findings or in_reference or last.ignored or last.warnings):
            self._gaps[
                Unchecked("the NaN in an output", "it was left out of the comparison, and no trace found its origin")
            ] = None
        comparison = dataclasses.replace(
            self._comparison,
            runs=self._counter.runs,
            compared=() if outcome.is_refused else summary(outcome.errors),
            identical=outcome.identical,
            widened_error=None if outcome.is_refused else outcome.widened_error,
            flip=outcome.flip,
            curve=() if outcome.is_refused else outcome.curve,
        )
        return dataclasses.replace(
            last,
            findings=(*last.findings, *in_reference, *findings),
            warnings=tuple(dict.fromkeys((*warnings, *last.warnings))),
            ignored=(*self._suppressor.rows(), *last.ignored),
            unchecked=tuple(dict.fromkeys((*outcome.unchecked, *self._gaps, *last.unchecked))),
            comparison=comparison,
        )


def _counterparts(ours: Tapes, theirs: Tapes) -> Iterator[tuple[ResultTape, ResultTape]]:
    """Each rank with its own. A reference in one process is the counterpart of them all."""
    return zip(ours, theirs * len(ours) if len(theirs) == 1 else theirs, strict=False)  # type: ignore[operator]


def _first_sight(ours: Tapes, theirs: Tapes) -> tuple[Outcome, bool]:
    settled: list[bool] = []

    def judge(one: ResultTape, other: ResultTape) -> Outcome:
        outcome, is_settled = at_first_sight(one, other)
        settled.append(is_settled)
        return outcome

    outcome = _of_ranks(judge, ours, theirs)
    return outcome, outcome.is_refused or all(settled)


def _of_ranks(judge: Callable[[ResultTape, ResultTape], Outcome], ours: Tapes, theirs: Tapes) -> Outcome:
    if len(theirs) not in (1, len(ours)):
        return Outcome().refuse(f"the program computes in {len(ours)} processes and the reference in {len(theirs)}")
    pairs = list(_counterparts(ours, theirs))
    # A rank that gives out nothing still shows in what it sends to those that do.
    outcomes = [judge(*pair) for pair in [pair for pair in pairs if pair[0].outputs and pair[1].outputs] or pairs]
    findings = [each for outcome in outcomes for each in outcome.findings]
    # A collective only brings another rank's difference, and that rank's own finding says more.
    findings.sort(key=lambda each: (str(each[0].origin.op).startswith(_COLLECTIVES), each[0].origin.step or 0))
    leading = next((outcome for outcome in outcomes if findings and findings[0] in outcome.findings), outcomes[0])
    return Outcome(
        findings[:1],
        [note for outcome in outcomes for note in outcome.warnings],
        [gap for outcome in outcomes for gap in outcome.unchecked],
        [error for outcome in outcomes for error in outcome.errors],
        all(outcome.identical for outcome in outcomes),
        max((each.widened_error for each in outcomes if each.widened_error is not None), default=None),
        next((outcome.flip for outcome in outcomes if outcome.flip), None),
        leading.curve,
    )


def _may_have_nan(tape: ResultTape) -> bool:
    given_out = [output.sketches[0] for output in tape.outputs]
    return bool(len(tape.sketches) and (tape.sketches["nan"].any() or tape.sketches["inf"][given_out].any()))


def _gave_nan(tape: ResultTape) -> bool:
    return any(tape.sketches["nan"][output.sketches[0]] for output in tape.outputs if output.kind == "value")


def _is_beyond_healthy(first: Outcome, tapes: Tapes) -> bool:
    epsilon = max((result.epsilon for tape in tapes for result in tape.results), default=0.0)
    return any(error > thresholds.healthy_error(kind, epsilon) for kind, error in first.errors)


def _rounded_inputs(ours: Tapes, theirs: Tapes) -> tuple[tuple[tuple[int, str], ...], ...]:
    """For each side: its inputs that the other side has in a narrower format. Its shadow starts from those."""
    found: tuple[dict[int, str], dict[int, str]] = {}, {}
    for pair in _counterparts(ours, theirs):
        for at, (wide, narrow) in enumerate((pair, pair[::-1])):
            found[at].update(inputs_rounded_in(narrow, wide))
    return tuple(tuple(each.items()) for each in found)
