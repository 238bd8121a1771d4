"""Finds where one of two programs quantizes: the lines that round, and the codes that it loads."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.pairing import Match, Pairing
from tensorsan._analyses.compare.side import FLOAT32_EPSILON, Side
from tensorsan._analyses.compare.suspects import stem_of
from tensorsan._report import Unchecked
from tensorsan._trace.results import OUTSIDE, Kind, Result, line_key

_MOST_STEPS, _MOST_FACTORS = 8, 12
"""How far on from the codes their scale and zero point are looked for, and how many are tried."""
_MOST_NAMED = 4
_BFLOAT16_EPSILON = 2.0**-7
_LIMITS = {"relu": (0.0,), "relu6": (0.0, 6.0)}
_CLAMPS = frozenset({"clip", "clamp", "clamp_min", "clamp_max", "hardtanh"})


class LoadedCodes(NamedTuple):
    result: int
    factors: tuple[int, ...]
    """The results that may be their scales or zero points."""
    numbers: tuple[float, ...]
    """The same among the ops' arguments."""


class Quantization(NamedTuple):
    is_references: bool
    lines: tuple[str, ...]
    loaded: tuple[LoadedCodes, ...]
    weights: tuple[int, ...]
    """The other run's results from which the loaded codes may have been made."""
    lone_weights: frozenset[int]
    """Those of them that the quantized run has in no float format."""
    limits: tuple[float, ...]
    """At which the other run clamps."""
    layers: tuple[str, ...]
    """The names of those that quantize. A kernel that only rounds to its float format is not among them."""

    def gap(self) -> Unchecked | None:
        """For when the rounding cannot be undone."""
        if not self.layers:
            return None
        more = len(self.layers) - _MOST_NAMED
        named = ", ".join(self.layers[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
        why = (
            "its rounding could not be undone, so a fault of a few steps could hide in it; compare without the "
            "quantization, or against a model that has the dequantized weights and rounds its activations alike"
        )
        return Unchecked(f"the quantization {named}", why)


def quantization_of(pairing: Pairing) -> Quantization | None:
    """None if neither run has a coarse rounding of its own."""
    for match, other in ((pairing.program, pairing.reference), (pairing.reference, pairing.program)):
        side, own = match.side, [at for at, size in match.roundings.items() if size > FLOAT32_EPSILON]
        if not (own and (own := _reaching_outputs(side, own))):
            continue
        rounds = (side.results[at] for at in own if stem_of(side.results[at].op) == "round")
        children: list[list[int]] = [[] for _ in side.results]
        for at, result in enumerate(side.results):
            for parent in result.parents:
                children[parent].append(at)
        loaded = tuple(_with_factors(side, children, at) for at in loaded_codes(match))
        sizes = {side.size[each.result] for each in loaded}
        weights = [at for at in range(len(other.side)) if other.side.size[at] in sizes and _is_given(other.side, at)]
        return Quantization(
            match is pairing.reference,
            tuple(dict.fromkeys(line_key(each.place, each.when) for each in rounds)),
            loaded,
            tuple(weights),
            frozenset(at for at in weights if not other.is_explained[at]),
            _limits(other.side),
            tuple(dict.fromkeys(_layer_of(side.results[at]) for at in own if not rounds_to_format(match, at))),
        )
    return None


def rounds_to_format(match: Match, at: int) -> bool:
    """Whether a result's coarse rounding is no more than that of a float of 16 bits or more, which it has or takes."""
    results = match.side.results
    epsilon = max(results[each].epsilon for each in (at, *results[at].parents))
    return results[at].op == OUTSIDE or match.roundings[at] <= min(epsilon, _BFLOAT16_EPSILON)


def _layer_of(result: Result) -> str:
    module = result.place.module()
    return f"in {module}" if module and not result.place.node else wording.where(result.place)


def loaded_codes(match: Match) -> list[int]:
    """The inputs that hold narrow integers or float8, which the other run does not read."""
    side = match.side
    dequantized = {parent for at in match.roundings for parent in side.results[at].parents}

    def holds_codes(at: int) -> bool:
        dtype = side.results[at].dtype
        return dtype.startswith(("int8", "uint8", "int4", "uint4", "float8")) or ("int" in dtype and at in dequantized)

    inputs = np.flatnonzero(side.is_source & (side.size > 1) & ~match.tight).tolist()
    return [at for at in inputs if side.results[at].kind is Kind.INPUT and holds_codes(at) and side.norm[at]]


def _reaching_outputs(side: Side, some: list[int]) -> list[int]:
    behind = {each.result for each in side.tape.outputs}
    for at in reversed(range(len(side))):
        if at in behind:
            behind.update(side.results[at].parents)
    return [at for at in some if at in behind]


def _is_given(side: Side, at: int) -> bool:
    return side.is_float(at) and (at in side.tape.weights or side.results[at].kind is Kind.INPUT)


def _with_factors(side: Side, children: list[list[int]], codes: int) -> LoadedCodes:
    """Follows the codes' first use, and takes the other operands on that way."""
    way = [codes]
    while len(way) <= _MOST_STEPS and children[way[-1]]:
        following = children[way[-1]]
        way.append(next((each for each in following if children[each]), following[0]))
    operands = [each for at in way[1:] for each in side.results[at].parents if each not in way]
    fitting = [each for each in dict.fromkeys(operands) if side.size[each] and not side.size[codes] % side.size[each]]
    small = [each for each in fitting if side.size[each] < side.size[codes]]
    # A weight's scale may have been multiplied with the activation's.
    sources = [each for at in small for each in side.results[at].parents if side.is_source[each]]
    # A bias may have one scale for each element, but a weight has not.
    whole = [each for each in fitting if each not in small and len(side.results[codes].shape) == 1]
    factors = [each for each in dict.fromkeys((*whole, *small, *sources)) if not side.size[codes] % side.size[each]]
    arguments = (each for at in way[1:] for each in side.results[at].arguments)
    numbers = [float(each) for each in arguments if type(each) in (int, float) and each]  # type: ignore[arg-type]
    return LoadedCodes(codes, tuple(factors[:_MOST_FACTORS]), tuple(dict.fromkeys(numbers)))


def _limits(side: Side) -> tuple[float, ...]:
    found: set[float] = set()
    for result in side.results:
        found.update(_LIMITS.get(stem := stem_of(result.op), ()))
        if stem in _CLAMPS:
            found.update(float(side.sketch(each)["total"]) for each in result.parents if side.size[each] == 1)
            found.update(float(each) for each in result.arguments if isinstance(each, int | float))
        elif stem in ("max", "min"):
            # JAX clamps with these. Whole numbers are the axes of a reduction.
            found.update(each for each in result.arguments if isinstance(each, float))
    return tuple(sorted(filter(math.isfinite, found)))
