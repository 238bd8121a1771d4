"""Judges each quantized layer by itself, in a run that went on from the other's values after each."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.output_pairs import Pair, Sketched
from tensorsan._analyses.compare.pairing import LEAST_TELLING_SIZE, Match, Pairing
from tensorsan._analyses.compare.quantization import rounds_to_format
from tensorsan._analyses.compare.side import FLOAT32_EPSILON, Side, norm, relative
from tensorsan._analyses.compare.substitution import is_affine, is_inner, is_product
from tensorsan._analyses.compare.suspects import stem_of
from tensorsan._analyses.compare.wording import percent, shown
from tensorsan._render.op_names import op_name
from tensorsan._report import Finding, Symptom, Unchecked
from tensorsan._report.comparison import Difference
from tensorsan._trace import thresholds
from tensorsan._trace.places import Place
from tensorsan._trace.results import Kind, Output, Substituted, Trend

_LEAST_WEIGHT = 256
_MOST_OF_ROUNDED_WEIGHTS = 1.0
"""In epsilons. They cost a product about a fifth of one, and more where its terms cancel."""
_LEAST_SHARE, _LEAST_SHRINKING = 0.25, 0.75
"""Of a layer's error. Sound quantizers have smaller trends. They clip the largest weights by up to half a step, and
where those make most of a result, it shrinks: in SmolLM2-135M by up to 0.45 of the error."""


class QuantizedLayers:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing, self._is_programs = pairing, not pairing.reference.side.tape.substituted
        matches = pairing.program, pairing.reference
        self._match, self._other = matches if self._is_programs else matches[::-1]
        self._side = self._match.side
        self._substituted = {
            result: found._replace(trends=tuple(each for each in found.trends if not self._was_taken(result, each)))
            for result, found in self._side.tape.substituted.items()
        }

    def operands(self) -> Iterator[Pair]:
        """What the layers were given, where it is not the other run's. Replacing their results has hidden that."""
        side, other = self._side, self._other.side
        for result, found in self._substituted.items():
            layer = _layer(self._match, result)
            # Where only an activation is rounded, its counterpart is also that of the operand, unless one agrees.
            theirs = [each for each in _layer(self._other, found.theirs) if self._other.coarse[each] <= FLOAT32_EPSILON]
            if self._starts_from(layer, found.theirs):
                theirs = theirs[:-1]
            for at in filter(self._is_unrounded, layer[:-1]) if theirs else ():
                error, nearest = min((self._error(at, each), each) for each in theirs)
                # A larger difference did not reach the result, so the layer undoes it, as with smoothed weights.
                if error <= 2 * found.error:
                    pair = _as_output(side, at), _as_output(other, nearest)
                    yield Pair(*pair) if self._is_programs else Pair(*pair[::-1])

    def biased(self) -> Iterator[tuple[Finding, Place, int]]:
        """A finding for each layer whose error has a trend, with the place and the result of its origin."""
        for layer in self._substituted.items():
            for result, found in (*self._weights(layer[0]), layer):
                of_weight = result != layer[0]
                if trends := [each for each in found.trends if _is_fault(each, found.error, of_weight=of_weight)]:
                    yield self._finding(result, found, max(trends, key=_how_telling))

    def undecided(self) -> Unchecked | None:
        """The first layer in whose rounding a fault may hide."""
        for result, found in self._substituted.items():
            what, layer = _named(self._side, result), _layer(self._match, result)
            if self._count_layers(layer) > 1:
                return hidden_by_rounding(f"the layers before {what}", found.error)
            if step := next(self._lone_steps(layer, found), None):
                why = (
                    f"only one program takes this step, and it is too small to tell whether the quantized {what} makes "
                    "up for it; compare without the quantization, or on more data"
                )
                return Unchecked(step, why)
            if found.error > self._allowed_to_weights(layer):
                why = (
                    f"the programs hold other weights for it, and it is {percent(found.error)} off, which is more than "
                    "their format's rounding, so a fault could hide there; compare with both programs in float32"
                )
                return Unchecked(what, why)
            if found.error > self._allowed_to_kernel(layer):
                why = (
                    f"its kernel cannot run in float64, and is {percent(found.error)} off, which is more than its "
                    "format's rounding, so a fault could hide there; compare with both programs in float32"
                )
                return Unchecked(what, why)
        return None

    def _allowed_to_weights(self, layer: list[int]) -> float:
        """Inf unless all its rounding is that of weights which were folded or merged, and then cast to a float."""
        match, side = self._match, self._side
        rounding = [at for at in layer if match.roundings.get(at, 0.0) > FLOAT32_EPSILON]
        if not (rounding and all(side.is_source[at] and rounds_to_format(match, at) for at in rounding)):
            return math.inf
        return _MOST_OF_ROUNDED_WEIGHTS * max(match.roundings[at] for at in rounding)

    def _allowed_to_kernel(self, layer: list[int]) -> float:
        """One unit in the last place, and the noise of the real operands. Inf if the layer quantizes."""
        match, side = self._match, self._side
        rounding = [at for at in layer if match.roundings.get(at, 0.0) > FLOAT32_EPSILON and not side.is_source[at]]
        if not (rounding and all(rounds_to_format(match, at) for at in rounding)):
            return math.inf
        operands = [each for at in rounding for each in side.results[at].parents]
        noise = relative(side.noise[operands], side.norm[operands], 0.0).max(initial=0)
        return max(match.roundings[at] for at in rounding) + 2 * float(noise)

    def _error(self, at: int, other: int) -> float:
        return self._pairing.error(*((at, other) if self._is_programs else (other, at)))

    def _starts_from(self, layer: list[int], theirs: int) -> bool:
        """Whether one of the layer's operands is this result of the other run."""
        return any(
            self._error(each, theirs) <= self._match.tolerance[each] for each in self._side.parents_outside(layer)
        )

    def _was_taken(self, result: int, trend: Trend) -> bool:
        """Whether it is a step of the other run that this one took before it rounded."""
        return trend.pattern == "their step" and self._starts_from(_layer(self._match, result), trend.result)

    def _is_unrounded(self, at: int) -> bool:
        tells = self._side.is_float(at) and self._side.size[at] >= LEAST_TELLING_SIZE
        return bool(tells and self._match.coarse[at] <= FLOAT32_EPSILON)

    def _weights(self, result: int) -> Iterator[tuple[int, Substituted]]:
        """The layer's dequantized weights. Their elements round independently, so their moments show any trend."""
        match, other = self._match, self._other.side
        for at in _layer(match, result)[:-1]:
            theirs, error, size = int(match.nearest[at]), float(match.error[at]), int(self._side.size[at])
            is_near = error < thresholds.MOST_ERROR_OF_ROUNDING and match.coarse[at] > FLOAT32_EPSILON
            if is_near and other.is_weight[theirs] and not self._side.rearranges(at) and size >= _LEAST_WEIGHT:
                one, two = self._side.sketch(at), other.sketch(theirs)
                spread, rms = 2 * error / size**0.5, (two["squares"] / size) ** 0.5
                scale = Trend("scale", at, (one["squares"] / two["squares"] - 1 - error**2) / 2, spread, 1.0)
                shift = Trend("shift", at, (one["total"] - two["total"]) / size, spread * rms, 1 / rms)
                # A factor that another step takes out again, as with a folded norm, does not reach the result.
                seen = {each.pattern: each for each in self._substituted[result].trends}["scale"]
                is_seen = abs(seen.slope - scale.slope) < abs(seen.slope)
                yield at, Substituted(theirs, error, (scale, shift) if is_seen else (shift,))

    def _count_layers(self, layer: list[int]) -> int:
        """How many products, or other ops after a product, there are in a row with rounded operands."""
        side, counts = self._side, dict[int, int]()
        for at in layer:
            result = side.results[at]
            before = max((counts.get(each, 0) for each in result.parents), default=0)
            is_rounded = self._match.coarse[at] > FLOAT32_EPSILON or at == layer[-1]
            multiplies = is_product(result.op) or result.kind is Kind.KERNEL
            follows = before > 0 and not (is_affine(result.op) or side.rearranges(at))
            counts[at] = before + (is_rounded and not is_inner(result.op) and (multiplies or follows))
        return counts[layer[-1]]

    def _lone_steps(self, layer: list[int], found: Substituted) -> Iterator[str]:
        """Small steps before or after the layer that only one run takes, and that the values do not clear."""
        side, other = self._side, self._other.side
        for at in filter(self._is_unrounded, layer[:-1]):
            sources = (each for each in side.results[at].parents if side.size[each] == side.size[at])
            apart = (relative(norm(side.sums(at) - side.sums(each)), side.norm[at], 0.0) for each in sources)
            is_small = thresholds.LEAST_DIFFERENCE < min(apart, default=1.0) <= found.error
            if is_small and stem_of(side.results[at].op) in ("add", "sub", "mul", "div"):
                yield _named(side, at)
        for trend in found.trends:
            is_cleared = trend.size <= thresholds.LEAST_DIFFERENCE or abs(trend.slope - 1) > 3 * trend.standard_error
            if trend.pattern == "own step" and not (is_cleared or self._adds_their_bias(trend.result, found.theirs)):
                yield _named(side, trend.result)
            elif trend.pattern == "their step" and not (is_cleared or is_product(other.results[trend.result].op)):
                yield _named(other, trend.result)

    def _adds_their_bias(self, step: int, theirs: int) -> bool:
        """Whether the step takes a value that the other run's layer takes too."""
        operands = self._other.side.results[theirs].parents
        ours = self._side.results[step].parents
        return any(self._error(at, each) <= self._match.tolerance[at] for at in ours for each in operands)

    def _finding(self, result: int, found: Substituted, trend: Trend) -> tuple[Finding, Place, int]:
        side, other = self._pairing.program.side, self._pairing.reference.side
        ours, theirs = (result, found.theirs) if self._is_programs else (found.theirs, result)
        size = percent(abs(trend.slope) * trend.size)
        if trend.pattern.endswith("step"):
            is_programs = (trend.pattern == "own step") == self._is_programs
            ours, theirs = (trend.result, theirs) if is_programs else (ours, trend.result)
            name, step = ("program", side.results[ours]) if is_programs else ("reference", other.results[theirs])
            where = wording.where(step.place)
            how = f"Only the {name} takes the step of {op_name(step.op)} {where}, which makes {size}."
        elif trend.pattern == "scale":
            factor = 1 + trend.slope if self._is_programs else 1 / (1 + trend.slope)
            how = f"The program's values are {factor:.4g} times the reference's."
        else:
            sign = "plus" if (trend.slope > 0) == self._is_programs else "minus"
            how = f"The program's values are the reference's {sign} {abs(trend.slope):.3g}."
        origin = side.results[ours]
        errors = abs(trend.slope) / max(trend.standard_error, 1e-9 * abs(trend.slope))
        proof = f"That is {errors:,.0f} standard errors of this layer's rounding, which has no such trend."
        finding = Finding(
            wording.origin_of(origin.op, origin.place, origin.when, side.tape),
            "different_computation",
            "From operands that agree, this quantized layer's result is off in one direction, which rounding is not.",
            "Check this layer's scales, zero points and bias, and what is done to its operand and its result.",
            Symptom("difference", f"A quantized layer's result is {size} off the reference, beside its rounding"),
            stack=origin.place.frames,
            difference=Difference((), (shown(origin, found.error),), (shown(other.results[theirs]),), how, proof),
        )
        return finding, origin.place, ours


def hidden_by_rounding(what: str, error: float) -> Unchecked:
    why = (
        f"a quantization, a kernel or NumPy leaves an error of {percent(error)} there, and the runs share no values on "
        "the way that would tell it from a fault; compare without that rounding first, and then the program with "
        "it against the same program without"
    )
    return Unchecked(what, why)


def _is_fault(trend: Trend, error: float, *, of_weight: bool) -> bool:
    if not abs(trend.slope) > thresholds.STANDARD_ERRORS * trend.standard_error:
        return False
    if trend.pattern.endswith("step"):
        # All of the step is in the error, and not only something that looks a little like it.
        return abs(trend.slope - 1) < 0.25 and trend.size > thresholds.LEAST_DIFFERENCE
    size = abs(trend.slope) * trend.size
    rest = math.sqrt(max(error**2 - size**2, 0))
    if trend.pattern == "shift" or trend.slope > 0:
        return size > _LEAST_SHARE * rest
    # A quantizer that minimizes its error shrinks the values by the square of that error.
    return size > (_LEAST_SHARE if of_weight else _LEAST_SHRINKING) * rest + 2 * rest**2


def _how_telling(trend: Trend) -> tuple[bool, float]:
    """A step says more than the scale or shift that it makes."""
    return trend.pattern.endswith("step"), abs(trend.slope) * trend.size


def _layer(match: Match, result: int) -> list[int]:
    """A replaced result, after all that led to it since the last agreements."""
    return match.side.ancestors(
        result, lambda at: not (match.tight[at] or match.rearranged[at] or at in match.substituted)
    )


def _named(side: Side, at: int) -> str:
    return f"{op_name(side.results[at].op)} {wording.where(side.results[at].place)}"


def _as_output(side: Side, at: int) -> Sketched:
    result = side.results[at]
    slots = result.sketch, result.wide
    output = Output(
        "value", "quantized layer's input", at, result.place, result.when, result.shape, result.dtype, slots
    )
    return Sketched(output, *side.tape.sketches_of(output))
