"""Compares each rank of a program with its own counterpart, and joins what they show."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorsan._analyses.compare.outcome import Outcome
from tensorsan._trace.results import COLLECTIVES, ResultTape

Tapes = Sequence[ResultTape]


def counterparts(ours: Tapes, theirs: Tapes) -> list[tuple[ResultTape, ResultTape]]:
    """A reference in one process is the counterpart of all ranks."""
    return list(zip(ours, [*theirs] * len(ours) if len(theirs) == 1 else theirs, strict=False))


def judge_ranks(judge: Callable[[ResultTape, ResultTape], Outcome], ours: Tapes, theirs: Tapes) -> Outcome:
    if len(theirs) not in (1, len(ours)):
        return Outcome().refuse(f"the program computes in {len(ours)} processes and the reference in {len(theirs)}")
    pairs = counterparts(ours, theirs)
    # A rank that gives out nothing still shows in what it sends to those that do.
    outcomes = [judge(*pair) for pair in [pair for pair in pairs if pair[0].outputs and pair[1].outputs] or pairs]
    findings = [each for outcome in outcomes for each in outcome.findings]
    # A collective only brings another rank's difference, and that rank's own finding says more.
    findings.sort(key=lambda each: (str(each[0].origin.op).startswith(COLLECTIVES), each[0].origin.step or 0))
    leading = next((outcome for outcome in outcomes if findings and findings[0] in outcome.findings), outcomes[0])
    return Outcome(
        findings=findings[:1],
        warnings=[note for outcome in outcomes for note in outcome.warnings],
        unchecked=[gap for outcome in outcomes for gap in outcome.unchecked],
        errors=[error for outcome in outcomes for error in outcome.errors],
        identical=all(outcome.identical for outcome in outcomes),
        is_settled=all(outcome.is_settled for outcome in outcomes),
        widened_error=max((each.widened_error for each in outcomes if each.widened_error is not None), default=None),
        coarse=max(outcome.coarse for outcome in outcomes),
        hidden=next((outcome.hidden for outcome in outcomes if outcome.hidden), None),
        substitutes=tuple(each for outcome in outcomes for each in outcome.substitutes),
        reference_is_quantized=any(outcome.reference_is_quantized for outcome in outcomes),
        quantization=next((outcome.quantization for outcome in outcomes if outcome.quantization), None),
        flip=next((outcome.flip for outcome in outcomes if outcome.flip), None),
        curve=leading.curve,
    )
