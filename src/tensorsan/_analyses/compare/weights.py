"""Pairs the weights of two runs by their first values, so that each gradient and update is compared with its own."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorsan._analyses.compare.layouts import nearest_by_moments
from tensorsan._analyses.compare.nearest import by_size, nearest
from tensorsan._analyses.compare.side import FLOAT32_EPSILON, norm
from tensorsan._trace.results import Output, ResultTape

_ROUNDING = 0.05
"""One run may hold a weight in a narrower format."""


class Alignment(NamedTuple):
    """The inner product of a gradient or an update with its weight. Transposing both leaves it the same."""

    product: float
    squares: float
    """The weight's."""
    rounding: float
    """Of the product."""


def alignment_of(tape: ResultTape, output: Output) -> Alignment | None:
    if output.before:
        before, after = (float(tape.sketches["squares"][slots[1]]) for slots in (output.before, output.sketches))
        # That is the update's inner product with the weight, halfway through the update.
        return Alignment((after - before) / 2, max(before, after), FLOAT32_EPSILON * before)
    if output.alignment is None or output.weight < 0:
        return None
    return Alignment(output.alignment, float(tape.sketches["squares"][output.weight]), 0.0)


def transposed_weights(program: ResultTape, reference: ResultTape, paired: dict[int, int]) -> dict[int, int]:
    """Of those that are not `paired`: the ones that hold the same values in another order, as Flax's kernels do."""
    left = [
        {each.weight: math.prod(each.shape) for each in tape.outputs if each.weight >= 0 and each.weight not in taken}
        for tape, taken in ((program, paired), (reference, set(paired.values())))
    ]
    slots = [np.array(list(each), np.intp) for each in left]
    found: dict[int, int] = {}
    for some, others in by_size(*(np.array(list(each.values()), np.int64) for each in left)):
        ours, theirs = program.sketches[slots[0][some]], reference.sketches[slots[1][others]]
        (there, error), (back, _) = nearest_by_moments(ours, theirs), nearest_by_moments(theirs, ours)
        is_moved = norm(ours["sums"] - theirs["sums"][there]) > _ROUNDING * norm(ours["sums"])
        is_pair = (back[there] == np.arange(len(some))) & (error <= _ROUNDING / 10) & is_moved
        found |= zip(slots[0][some[is_pair]].tolist(), slots[1][others[there[is_pair]]].tolist(), strict=True)
    return found


def paired_weights(program: ResultTape, reference: ResultTape) -> dict[int, int]:
    """By `Output.weight`. Only weights whose elements are in the same order in both runs."""
    shapes = [{each.weight: each.shape for each in tape.outputs if each.weight >= 0} for tape in (program, reference)]
    if not all(shapes):
        return {}
    slots = [np.array(sorted(each)) for each in shapes]
    ours, theirs = (tape.sketches["sums"][at] for tape, at in zip((program, reference), slots, strict=True))
    listed = [[shape[slot] for slot in at.tolist()] for shape, at in zip(shapes, slots, strict=True)]
    if listed[0] == listed[1] and (norm(ours - theirs) <= _ROUNDING * norm(ours)).all():
        return dict(zip(slots[0].tolist(), slots[1].tolist(), strict=True))
    # In another order, only a weight whose values tell it from all others can be paired. Zeros and ones do not.
    fields = program.sketches[slots[0]]
    sizes = [np.array(list(map(math.prod, each))) for each in listed]
    sizes[0][fields["squares"] * sizes[0] <= 1.001 * fields["total"] ** 2] = -1
    found: dict[int, int] = {}
    for some, others in by_size(*sizes):
        (there, apart), (back, _) = nearest(ours[some], theirs[others]), nearest(theirs[others], ours[some])
        is_pair = (back[there] == np.arange(len(some))) & (apart <= _ROUNDING * norm(ours[some]))
        copies = np.unique(ours[some], axis=0, return_inverse=True, return_counts=True)
        is_pair &= copies[2][copies[1].ravel()] == 1
        found |= zip(slots[0][some[is_pair]].tolist(), slots[1][others[there[is_pair]]].tolist(), strict=True)
    return found
