"""Reruns a quantized program with a shadow that does not round, which must then agree with the other program."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tensorsan._analyses.compare.loaded_codes import CodesCheck
from tensorsan._analyses.compare.outcome import Outcome
from tensorsan._analyses.compare.pairing import Pairing
from tensorsan._analyses.compare.quantization import Quantization, quantization_of
from tensorsan._analyses.compare.side import Side
from tensorsan._analyses.compare.wide_ranges import WideRanges
from tensorsan._compare.ranks import Tapes, counterparts
from tensorsan._compare.runs import Runs
from tensorsan._compare.substituting import Look, keep_results
from tensorsan._trace.results import Array, DoesNotFitError, ResultTape, Unrounded
from tensorsan._trace.unrounding import remainders_path

Judge = Callable[[Tapes, Tapes], Outcome]


@dataclasses.dataclass
class Attempt:
    """What came of undoing a quantization's rounding."""

    outcome: Outcome
    """If it failed: the weights that are wrong, or else what could not be undone."""
    tapes: tuple[Tapes, Tapes] | None = None
    """The program's and the reference's, unless it failed."""
    ranges: Outcome = dataclasses.field(default_factory=Outcome)
    """What there is to say of scales that are larger than their values need."""


def look_without_rounding(runs: Runs, plan: Quantization, ours: Look, theirs: Look, judge: Judge) -> Attempt:
    if not plan.layers:
        return Attempt(Outcome())
    gaps = dict(runs.gaps)
    try:
        with tempfile.TemporaryDirectory(prefix="tensorsan-", ignore_cleanup_errors=True) as folder:
            attempt = _Undoing(runs, plan, (ours, theirs), judge, folder).attempt()
    except DoesNotFitError:
        attempt = Attempt(Outcome())
    if not attempt.tapes:
        runs.gaps = gaps
        attempt.outcome.unchecked = attempt.outcome.unchecked or list(filter(None, [plan.gap()]))
    return attempt


class _Undoing:
    def __init__(self, runs: Runs, plan: Quantization, looks: tuple[Look, Look], judge: Judge, folder: str) -> None:
        self._runs, self._looks, self._judge, self._folder = runs, looks, judge, folder
        self._order = -1 if plan.is_references else 1
        self._quantized, self._other = looks[:: self._order]
        self._plans = _plans_of_ranks(looks[0].tapes, looks[1].tapes, plan)
        self._loaded: dict[int, set[int]] = {}
        """For each rank, the fingerprints of its loaded codes."""

    def attempt(self) -> Attempt:
        plans = self._plans.values()
        if any(plan.is_references != (self._order < 0) or (plan.loaded and not plan.weights) for plan in plans):
            return Attempt(Outcome())
        try:
            checks = self._save_remainders()
        except LookupError:  # a run took another path than before
            return Attempt(Outcome())
        if not all(check.is_whole for check in checks):
            findings, gaps = [check.finding() for check in checks], [check.gap() for check in checks]
            return Attempt(Outcome(list(filter(None, findings))[:1], unchecked=list(filter(None, gaps))[:1]))
        unrounded = Unrounded(
            tuple({line for plan in plans for line in plan.lines}),
            tuple(sorted({limit for plan in plans for limit in plan.limits})),
            tuple({size for plan in plans for size in plan.unpacked}),
        )
        attempt = self._run(unrounded)
        clipping = {at for tapes in attempt.tapes or () for tape in tapes for at in tape.clipping}
        if clipping and _differs(attempt.outcome):
            # Those clamps may be the other program's. If the runs differ either way, they may still be the reason.
            attempt = self._run(unrounded := dataclasses.replace(unrounded, clipping=tuple(clipping)))
            attempt = Attempt(Outcome()) if _differs(attempt.outcome) else attempt
        if attempt.tapes and self._order > 0 and not _differs(attempt.outcome):
            attempt.ranges = self._judge_ranges(unrounded, attempt.tapes[0], checks)
        return attempt

    def _run(self, unrounded: Unrounded) -> Attempt:
        tapes = self._record(unrounded, "undoing the quantization's rounding")
        ours, theirs = (tapes, self._other.tapes)[:: self._order]
        pairs = counterparts(ours, theirs)
        if not all(tape.is_unrounded for tape in tapes) or len(tapes) != len(self._quantized.tapes):
            return Attempt(Outcome())
        if any(loaded - pairs[rank][:: self._order][0].restored for rank, loaded in self._loaded.items()):
            return Attempt(Outcome())
        outcome = self._judge(ours, theirs)
        if left := _plans_of_ranks(ours, theirs, outcome.quantization):
            return Attempt(Outcome(unchecked=list(filter(None, (plan.gap() for plan in left.values())))[:1]))
        return Attempt(outcome, (ours, theirs))

    def _judge_ranges(self, unrounded: Unrounded, tapes: Tapes, checks: list[CodesCheck]) -> Outcome:
        if finding := next(filter(None, (check.too_coarse() for check in checks)), None):
            return Outcome([finding])
        if not (ranges := WideRanges(tapes)).suspects:
            return Outcome()
        unrounded = dataclasses.replace(unrounded, rounding=ranges.suspects)
        alone = self._record(unrounded, "measuring what wide ranges cost")
        return ranges.judge(*(counterparts(each, self._other.tapes) for each in (alone, self._quantized.tapes)))

    def _record(self, unrounded: Unrounded, doing: str) -> Tapes:
        recording = dataclasses.replace(self._quantized.recording, folder=self._folder, unrounded=unrounded)
        return self._runs.record(self._quantized.runner, recording, doing)

    def _save_remainders(self) -> list[CodesCheck]:
        """Leave in the folder what rounding took from the loaded codes. Returns each rank's check of them."""
        if not (plans := {rank: plan for rank, plan in self._plans.items() if plan.loaded}):
            return []
        own = {at for plan in plans.values() for each in plan.loaded for at in (each.result, *each.factors)}
        weights, checks = {at for plan in plans.values() for each in plan.weights for at in each.parts}, []
        with tempfile.TemporaryDirectory(dir=self._folder) as one, tempfile.TemporaryDirectory(dir=self._folder) as two:
            kept = (
                keep_results(self._runs, self._quantized, own, one, "keeping the quantized weights"),
                keep_results(self._runs, self._other, weights, two, "keeping the unquantized weights"),
            )
            pairs = counterparts(*kept[:: self._order])
            for rank, plan in plans.items():
                tape, other = pairs[rank][:: self._order]
                checks.append(
                    CodesCheck(plan, (tape, other), functools.partial(_load, tape), functools.partial(_load, other))
                )
                for at, remainders in checks[-1].remainders():
                    fingerprint = int(tape.sketches["fingerprint"][tape.results[at].sketch])
                    self._loaded.setdefault(rank, set()).add(fingerprint)
                    np.save(remainders_path(self._folder, fingerprint), remainders.astype(np.float32))
        return checks


def _plans_of_ranks(ours: Tapes, theirs: Tapes, known: Quantization | None) -> dict[int, Quantization]:
    """`known` is that of an only rank. Of several, even one that gives out nothing may quantize what it sends."""
    pairs, plans = counterparts(ours, theirs), [known]
    if len(pairs) > 1:
        plans = [quantization_of(Pairing(*(Side(tape, widened=True) for tape in pair))) for pair in pairs]
    return {rank: plan for rank, plan in enumerate(plans) if plan}


def _differs(outcome: Outcome) -> bool:
    return bool(outcome.findings or outcome.is_refused)


def _load(tape: ResultTape, result: int) -> Array:
    if not (path := Path(tape.kept_in, f"{result}.npy")).exists():
        raise LookupError(result)
    found: Array = np.load(path).astype(np.float64)
    return found
