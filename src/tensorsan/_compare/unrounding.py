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
from tensorsan._analyses.compare.quantization import Quantization
from tensorsan._compare.ranks import Tapes
from tensorsan._compare.runs import Runs
from tensorsan._compare.substituting import Look, keep_results
from tensorsan._trace.results import Array, DoesNotFitError, Unrounded
from tensorsan._trace.unrounding import remainders_path


def look_without_rounding(
    runs: Runs, plan: Quantization, ours: Look, theirs: Look, judge: Callable[[Tapes, Tapes], Outcome]
) -> tuple[Outcome, tuple[Tapes, Tapes] | None]:
    """Returns the tapes too, unless some rounding could not be undone. The outcome then tells only of that."""
    outcome, both = _undo(runs, plan, ours, theirs, judge)
    if not (both or outcome.unchecked):
        outcome.unchecked += filter(None, [plan.gap()])
    return outcome, both


def _undo(
    runs: Runs, plan: Quantization, ours: Look, theirs: Look, judge: Callable[[Tapes, Tapes], Outcome]
) -> tuple[Outcome, tuple[Tapes, Tapes] | None]:
    order = -1 if plan.is_references else 1
    (quantized, other), outcome = (ours, theirs)[::order], Outcome()
    if len(ours.tapes) + len(theirs.tapes) > 2 or not (plan.lines or plan.loaded):
        return outcome, None
    gaps = dict(runs.gaps)
    try:
        with tempfile.TemporaryDirectory(prefix="tensorsan-", ignore_cleanup_errors=True) as folder:
            if (loaded := _save_remainders(runs, plan, quantized, other, folder, outcome)) is None:
                return outcome, None
            unrounded = Unrounded(plan.lines, loaded, plan.limits)
            recording = dataclasses.replace(quantized.recording, folder=folder, unrounded=unrounded)
            tapes = runs.record(quantized.runner, recording, "undoing the quantization's rounding")
    except DoesNotFitError:
        return outcome, None
    both = (other.tapes, tapes) if plan.is_references else (tapes, other.tapes)
    if tapes[0].is_unrounded and not (judged := judge(*both)).quantization:
        return judged, both
    runs.gaps = gaps
    return outcome, None


def _save_remainders(
    runs: Runs, plan: Quantization, quantized: Look, other: Look, folder: str, outcome: Outcome
) -> tuple[int, ...] | None:
    """Returns the fingerprints of the loaded codes, or None unless all are roundings of the other's weights."""
    if not plan.loaded:
        return ()
    if not plan.weights:
        return None
    own = {at for each in plan.loaded for at in (each.result, *each.factors)}
    with tempfile.TemporaryDirectory(dir=folder) as codes, tempfile.TemporaryDirectory(dir=folder) as weights:
        (tape,) = keep_results(runs, quantized, own, codes, "keeping the quantized weights")
        (other_tape,) = keep_results(runs, other, plan.weights, weights, "keeping the unquantized weights")
        check = CodesCheck(plan, (tape, other_tape), functools.partial(_load, codes), functools.partial(_load, weights))
        fingerprints = []
        try:
            for at, remainders in check.remainders():
                fingerprints.append(int(tape.sketches["fingerprint"][tape.results[at].sketch]))
                np.save(remainders_path(folder, fingerprints[-1]), remainders.astype(np.float32))
        except LookupError:  # a run took another path than before
            return None
    outcome.findings += filter(None, [check.finding()])
    outcome.unchecked += filter(None, [check.gap()])
    return tuple(fingerprints) if check.is_whole else None


def _load(folder: str, result: int) -> Array:
    found: Array = np.load(sorted(Path(folder).glob(f"*/{result}.npy"))[0]).astype(np.float64)
    return found
