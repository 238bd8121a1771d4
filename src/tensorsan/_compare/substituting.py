"""Reruns a quantized program so that it goes on from the other's values after each quantized layer."""

from __future__ import annotations

import dataclasses
import math
import shutil
import tempfile
from collections.abc import Callable, Collection
from typing import NamedTuple

from tensorsan._analyses.compare.outcome import Outcome
from tensorsan._compare.ranks import Tapes
from tensorsan._compare.runner import Runner
from tensorsan._compare.runs import Runs
from tensorsan._trace.results import DoesNotFitError, Recording, Substitute

_MOST_ROUNDS = 3
"""Deep in a coarse model the results are too far off to be paired, until the layers before them have been replaced."""


class Look(NamedTuple):
    """A close look at one side."""

    runner: Runner
    recording: Recording
    tapes: Tapes


def look_past_quantization(
    runs: Runs, outcome: Outcome, ours: Look, theirs: Look, judge: Callable[[Tapes, Tapes], Outcome]
) -> tuple[Outcome, Tapes, Tapes]:
    """`outcome` is that of these looks, and keeps its sizes. Returns the last tapes too."""
    last, planned, order = outcome, dict[int, Substitute](), -1 if outcome.reference_is_quantized else 1
    for _ in range(_MOST_ROUNDS):
        new = {each.result: each for each in last.substitutes if each.result not in planned}
        if not new or last.reference_is_quantized != outcome.reference_is_quantized:
            break
        planned |= new
        try:
            ours, theirs = _rerun(runs, tuple(planned.values()), *(ours, theirs)[::order])[::order]
        except DoesNotFitError:
            if outcome.findings:
                break
            raise
        last = judge(ours.tapes, theirs.tapes)
        if last.findings:
            break
        applied = {result for tape in (*ours.tapes, *theirs.tapes) for result in tape.substituted}
        planned = {result: each for result, each in planned.items() if result in applied}
    if outcome.findings and not last.findings:
        last = outcome
    judged = dataclasses.replace(
        outcome,
        findings=last.findings,
        warnings=last.warnings,
        unchecked=[*last.unchecked, *filter(None, [last.hidden])],
        curve=last.curve if last.findings else outcome.curve,
    )
    return judged, ours.tapes, theirs.tapes


def keep_results(runs: Runs, look: Look, kept: Collection[int], folder: str, doing: str) -> Tapes:
    """Run it again, and have it leave the values of these results in the folder."""
    size = sum(8 * math.prod(tape.results[at].shape) for tape in look.tapes for at in kept if at < len(tape.results))
    if 2 * size > shutil.disk_usage(folder).free:
        raise DoesNotFitError(f"the quantized layers' values take {size / 2**30:.1f} GiB, too much for {folder}")
    return runs.record(look.runner, dataclasses.replace(look.recording, folder=folder, kept=tuple(kept)), doing)


def _rerun(runs: Runs, substitutes: tuple[Substitute, ...], quantized: Look, other: Look) -> tuple[Look, Look]:
    kept = {result for each in substitutes for result in each.candidates}
    with tempfile.TemporaryDirectory(prefix="tensorsan-", ignore_cleanup_errors=True) as folder:
        taking = dataclasses.replace(quantized.recording, folder=folder, substitutes=substitutes)
        gaps = dict(runs.gaps)
        other = other._replace(tapes=keep_results(runs, other, kept, folder, "keeping the unquantized layers' results"))
        quantized = quantized._replace(tapes=runs.record(quantized.runner, taking, "judging each quantized layer"))
    # The earlier runs have the true gaps. This one is meant to part from what its compiled code gives.
    runs.gaps = gaps
    return quantized, other
