"""Tells runs that were given different data, seeds or weights from runs that compute differently."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorsan._analyses.compare.layouts import nearest_by_moments
from tensorsan._analyses.compare.nearest import by_size, nearest
from tensorsan._analyses.compare.pairing import Match
from tensorsan._analyses.compare.quantization import loaded_codes
from tensorsan._analyses.compare.side import Side, norm, relative
from tensorsan._analyses.compare.stretch import Disagreement
from tensorsan._analyses.compare.wording import percent, where
from tensorsan._render.op_names import op_name
from tensorsan._trace import thresholds
from tensorsan._trace.results import Kind, ResultTape

_LARGEST_CONSTANT = 16
"""An input with no more elements may be a constant that is written in the code."""


class Draw(NamedTuple):
    """Random numbers that only one run draws."""

    result: int
    is_programs: bool


def different_input(disagreement: Disagreement) -> str | None:
    """Says which input is the first to differ, if that is why the runs disagree."""
    pairing = disagreement.pairing
    side, other = pairing.program.side, pairing.reference.side
    ours, theirs = _sources(pairing.program, disagreement.ours), _sources(pairing.reference, disagreement.theirs)
    weights, other_weights = _weights(side), _weights(other)
    codes = set(loaded_codes(pairing.program)) if pairing.program.roundings else set()
    # Codes and their scales have no counterparts, but the weights that they stand for have.
    match, counted = (pairing.reference, other_weights) if side.tape.is_unrounded else (pairing.program, weights)
    few_weights_differ = 2 * sum(not match.is_explained[each] for each in counted) <= len(counted)
    # Codes that round the reference's weights show that both have the same checkpoint.
    few_weights_differ |= bool(side.tape.restored)
    computed_alike = any(side.results[each].kind is Kind.COMPUTE for each in side.parents_outside(disagreement.ours))
    for source in ours:
        one = side.results[source]
        if source in weights and few_weights_differ:
            continue
        rivals = [each for each in theirs if (each in other_weights) == (source in weights)]
        same_size = [each for each in rivals if other.size[each] == side.size[source]]
        if one.kind is Kind.RANDOM:
            drawn = [other.results[each] for each in same_size if other.results[each].kind is Kind.RANDOM]
            if any(each.op.startswith("aten.") != one.op.startswith("aten.") for each in drawn):
                return (
                    f"the runs draw different random numbers, first in {op_name(one.op)} {where(one.place)}; no seed "
                    "gives the same ones in two frameworks, so make them with NumPy, or turn dropout off"
                )
            if any((each.op, each.arguments) == (one.op, one.arguments) for each in drawn):
                return (
                    f"the runs draw different random numbers, first in {op_name(one.op)} {where(one.place)}; give "
                    "both the same seed, and have them draw in the same order and format"
                )
            continue
        is_large = side.size[source] > _LARGEST_CONSTANT
        rivals = same_size or [each for each in rivals if is_large and other.size[each] > _LARGEST_CONSTANT]
        if rivals and (is_large or not computed_alike) and (same_size or not computed_alike):
            if source in codes and all(map(other.is_float, rivals)):
                name = f"the quantized weight {weights.get(source, '')}".strip()
                return (
                    f"{name}, first used {where(one.place)}, is no rounding of one of the reference's: it is from "
                    "another checkpoint, or is packed, fused or folded with a norm; compare against the very model "
                    "that was quantized"
                )
            error = min(pairing.error(source, each) for each in rivals)
            what = f"the weight {weights[source]}".strip() if source in weights else f"a {one.dtype} input"
            differs = f"is {percent(error)} off the reference's" if np.isfinite(error) else "has another size there"
            data = "weights" if source in weights else "data"
            return (
                f"the runs read different {data}: {what} of shape {list(one.shape)}, first used "
                f"{where(one.place)}, {differs}"
            )
    return None


def lone_draw(disagreement: Disagreement) -> Draw | None:
    """Dropout that is left on in one run is a fault wherever it is, whatever else differs before it."""
    pairing = disagreement.pairing
    draws = [
        [each for each in _sources(match, results) if match.side.results[each].kind is Kind.RANDOM]
        for match, results in ((pairing.program, disagreement.ours), (pairing.reference, disagreement.theirs))
    ]
    if bool(draws[0]) == bool(draws[1]):
        return None
    return Draw((draws[0] or draws[1])[0], bool(draws[0]))


def _sources(match: Match, results: list[int]) -> list[int]:
    found = np.array(results)[match.side.is_source[results]].tolist()
    return [each for each in found if not match.is_explained[each] and match.harmless[each] < 2]


def _weights(side: Side) -> dict[int, str]:
    """The inputs and draws that are weights, or were copied into weights, with the names."""
    found = {}
    for result, name in side.tape.weights.items():
        while side.rearranges(result) and side.results[result].parents:
            result = side.results[result].parents[0]
        if side.results[result].kind in (Kind.INPUT, Kind.RANDOM):
            found[result] = name
    return found


def inputs_rounded_in(narrow: ResultTape, wide: ResultTape) -> Iterator[tuple[int, str]]:
    """For each input of `wide` that `narrow` reads in a narrower format: both fingerprints, each with that format."""
    ours, theirs = (
        [each for each in tape.results if each.kind is Kind.INPUT and each.epsilon] for tape in (wide, narrow)
    )
    for dtype, epsilon in sorted({(each.dtype, each.epsilon) for each in theirs}, key=lambda each: each[1]):
        sides = [each for each in ours if each.epsilon < epsilon], [each for each in theirs if each.dtype == dtype]
        sizes = [np.array([math.prod(each.shape) for each in results], np.int64) for results in sides]
        for some, others in by_size(*sizes):
            sketches = wide.sketches[[sides[0][at].sketch for at in some]]
            rivals = narrow.sketches[[sides[1][at].sketch for at in others]]
            there, apart = nearest(sketches["sums"], rivals["sums"])
            errors = relative(apart, norm(sketches["sums"]), 0.0)
            if sizes[0][some[0]] > _LARGEST_CONSTANT:
                # A port may transpose its weights before the framework sees them.
                is_far = errors > thresholds.NEAR_MISS
                there[is_far], errors[is_far] = nearest_by_moments(sketches[is_far], rivals)
            is_rounded = (errors > 0) & (errors <= epsilon)
            both = np.concatenate([sketches[is_rounded], rivals[there[is_rounded]]])
            yield from ((int(each), dtype) for each in both["fingerprint"])
