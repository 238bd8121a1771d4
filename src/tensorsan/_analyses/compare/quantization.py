"""Finds where one of two programs quantizes: the lines that round, and the codes that it loads."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.folded_norms import Weight, folded_weights
from tensorsan._analyses.compare.pairing import Match, Pairing
from tensorsan._analyses.compare.side import FLOAT32_EPSILON, Side
from tensorsan._analyses.compare.substitution import is_affine, is_product
from tensorsan._analyses.compare.suspects import stem_of
from tensorsan._report import Unchecked
from tensorsan._trace.results import COLLECTIVES, OUTSIDE, Kind, Result, line_key
from tensorsan._trace.unrounding import ROUNDINGS, name_of, packs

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
    effect: float
    """The error of the first product that they take part in, or of the steps that finish it."""


class Quantization(NamedTuple):
    is_references: bool
    lines: tuple[str, ...]
    loaded: tuple[LoadedCodes, ...]
    weights: tuple[Weight, ...]
    """The other run's, from which the loaded codes may have been made."""
    lone_weights: frozenset[int]
    """Those of them that the quantized run has in no float format."""
    limits: tuple[tuple[float, int], ...]
    """At which the other run clamps, each with the size of that result."""
    unpacked: tuple[int, ...]
    """The sizes of the tensors of codes that it unpacks."""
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
        if not (own and (own := _reaching_outputs(match, own))):
            continue
        children: list[list[int]] = [[] for _ in side.results]
        for at, result in enumerate(side.results):
            for parent in result.parents:
                children[parent].append(at)
        origins = _integers_behind(side, own)
        unpacked = {at: way for at, way in origins.items() if any(packs(side.results[each].op) for each in way)}
        loaded = tuple(_with_factors(match, children, at) for at in _loaded(match, unpacked))
        sizes = {side.size[each.result] for each in loaded}
        weights = [at for at in range(len(other.side)) if other.side.size[at] in sizes and _is_given(other.side, at)]
        folded = [each for each in folded_weights(other.side) if other.side.size[each.result] in sizes]
        return Quantization(
            match is pairing.reference,
            _rounding_lines(side, own, [each for way in origins.values() for each in way]),
            loaded,
            (*map(Weight, weights), *folded),
            frozenset(at for at in weights if not other.is_explained[at]),
            _limits(other.side),
            tuple({int(side.size[at]) for at in unpacked}),
            tuple(dict.fromkeys(layer_of(side.results[at]) for at in own if not rounds_to_format(match, at))),
        )
    return None


def rounds_to_format(match: Match, at: int) -> bool:
    """Whether a result's coarse rounding is no more than that of a float of 16 bits or more, which it has or takes."""
    results = match.side.results
    epsilon = max(results[each].epsilon for each in (at, *results[at].parents))
    is_fine = match.roundings[at] <= min(epsilon, _BFLOAT16_EPSILON) and name_of(results[at].op) not in ROUNDINGS
    return is_fine or results[at].op == OUTSIDE


def layer_of(result: Result) -> str:
    module = result.place.module()
    return f"in {module}" if module and not result.place.node else wording.where(result.place)


def loaded_codes(match: Match) -> list[int]:
    """The inputs that hold narrow integers or float8, which the other run does not read."""
    side = match.side
    dequantized = {parent for at in match.roundings for parent in side.results[at].parents}

    def holds_codes(at: int) -> bool:
        dtype = side.results[at].dtype
        is_integers = "int" in dtype and at in dequantized
        return dtype.startswith(("int8", "uint8", "int4", "uint4", "float8")) or is_integers or at in side.tape.opened

    inputs = np.flatnonzero(side.is_source & (side.size > 1) & ~match.tight).tolist()
    return [at for at in inputs if side.results[at].kind is Kind.INPUT and holds_codes(at) and side.norm[at]]


def _reaching_outputs(match: Match, some: list[int]) -> list[int]:
    """A rounding after which the runs agree again is part of what both compute. Other ranks may give it out."""
    side = match.side
    behind = {each.result for each in side.tape.outputs}
    for at in reversed(range(len(side))):
        if (at in behind or side.results[at].op.startswith(COLLECTIVES)) and not (match.tight[at] and side.norm[at]):
            behind.update(side.results[at].parents)
    return [at for at in some if at in behind]


def _integers_behind(side: Side, roundings: list[int]) -> dict[int, list[int]]:
    """For each tensor of codes that one of these makes floats of: the integers from which it was computed."""

    def is_integer(at: int) -> bool:
        return "int" in side.results[at].dtype and not side.results[at].dtype.startswith("q")

    operands = (filter(is_integer, side.results[at].parents) for at in roundings if side.is_float(at))
    codes = {max(each, key=side.size.__getitem__, default=-1) for each in operands} - {-1}
    return {at: side.ancestors(at, is_integer) for at in sorted(codes)}


def _rounding_lines(side: Side, roundings: list[int], integers: list[int]) -> tuple[str, ...]:
    """Those of `round`, `floor` and the like, and of casts that truncate. Stochastic rounding cannot be skipped."""
    results = side.results

    def is_rounded(at: int) -> bool:
        near = side.ancestors(
            at, lambda each: side.size[each] == side.size[at] and side.depth[at] - side.depth[each] < 4
        )
        return any(name_of(results[each].op) in ROUNDINGS for each in near)

    def is_stochastic(at: int) -> bool:
        terms = [each for parent in results[at].parents for each in results[parent].parents]
        is_sum = all(stem_of(results[each].op) == "add" for each in results[at].parents)
        return is_sum and any(results[each].kind is Kind.RANDOM for each in terms)

    found = [at for at in roundings if name_of(results[at].op) in ROUNDINGS]
    casts = (at for at in integers if side.rearranges(at) and any(map(side.is_float, results[at].parents)))
    found += [at for at in casts if not is_rounded(at)]
    return tuple(dict.fromkeys(line_key(results[at].place, results[at].when) for at in found if not is_stochastic(at)))


def _loaded(match: Match, unpacked: dict[int, list[int]]) -> list[int]:
    """The results with codes that were rounded before the run, once each. Packed ones count as they are unpacked."""
    side = match.side
    found = [at for at, way in unpacked.items() if not any(map(side.is_float, side.parents_outside(way)))]
    packed = {each for at in found for each in unpacked[at]}
    found = _reaching_outputs(match, found + [at for at in loaded_codes(match) if at not in packed])
    fingerprints = side.field("fingerprint")
    return sorted({fingerprints[at]: at for at in sorted(found, reverse=True)}.values())


def _is_given(side: Side, at: int) -> bool:
    return side.is_float(at) and (at in side.tape.weights or side.results[at].kind is Kind.INPUT)


def _with_factors(match: Match, children: list[list[int]], codes: int) -> LoadedCodes:
    """Follows the codes' first use, and takes the other operands on that way."""
    side, way = match.side, [codes]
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
    # An op may take many weights, each with its factors.
    near = sorted(factors, key=lambda each: abs(each - codes))[:_MOST_FACTORS]
    return LoadedCodes(codes, tuple(near), tuple(dict.fromkeys(numbers)), _effect(match, way))


def _effect(match: Match, way: list[int]) -> float:
    side, errors = match.side, list[float]()
    for at in way:
        result = side.results[at]
        is_residual = sum(side.size[each] == side.size[at] for each in result.parents) > 1
        goes_on = is_product(result.op) or is_affine(result.op) or side.rearranges(at)
        if errors and (is_residual or not goes_on):
            break
        if errors or (is_product(result.op) and not result.op.endswith("(dequantized)")):
            errors.append(float(match.error[at]))
    return min(errors, default=math.inf)


def _limits(side: Side) -> tuple[tuple[float, int], ...]:
    found: set[tuple[float, int]] = set()
    for result, size in zip(side.results, side.size.tolist(), strict=True):
        limits = list(_LIMITS.get(stem := stem_of(result.op), ()))
        if stem in _CLAMPS:
            limits += (float(side.sketch(each)["total"]) for each in result.parents if side.size[each] == 1)
            limits += (float(each) for each in result.arguments if isinstance(each, int | float))
        elif stem in ("max", "min"):
            # JAX clamps with these. Whole numbers are the axes of a reduction.
            limits += (each for each in result.arguments if isinstance(each, float))
        found.update((limit, size) for limit in limits if math.isfinite(limit))
    return tuple(sorted(found))
