"""Matches the codes that a program loads with the other's weights, from which each must be half a step at most."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorsan import formats
from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.folded_norms import Weight
from tensorsan._analyses.compare.quantization import LoadedCodes, Quantization
from tensorsan._analyses.compare.weight_ranges import Reach, least_used, reach_of
from tensorsan._report import Finding, Symptom, Unchecked
from tensorsan._report.comparison import Difference
from tensorsan._trace import thresholds
from tensorsan._trace.places import Place
from tensorsan._trace.results import Array, Kind, ResultTape

Load = Callable[[int], Array]
Factor = Callable[[Array], Array | float]
"""Gives a scale or a zero point for each of some flat positions among the codes."""
WEIGHTS_FIX = "Compute each scale from the largest of the weights that share it."
_SAMPLE = 256
_FEW = 0.02
"""A quantizer that makes up for its errors, as GPTQ does, moves a larger share of the codes."""
_MOST_IN_FLOAT16 = 0.7
"""In steps. A quantizer may work in float16 although the model does not, as that of bitsandbytes does."""
_OFFSET = 4
"""A product is about as far off as its weight. If it is this many times nearer, the weight was changed on purpose."""


class _Decoding(NamedTuple):
    """The weight is `(codes - zero) * scale`."""

    scale: Factor
    zero: Factor
    sources: tuple[int, ...]
    groups: Callable[[Array], Array]
    """Which of the scales each position has."""


class _Misrounded(NamedTuple):
    codes: int
    weight: int
    wrong: int
    share: float
    position: tuple[int, ...]
    steps: float
    """The worst code's distance from the weight, which is at `position`."""
    is_offset: bool
    """Whether another step takes most of the error out again, as with smoothed weights."""

    @property
    def is_fault(self) -> bool:
        return self.steps > _MOST_IN_FLOAT16 and not (self.is_offset and self.share > _FEW)


class CodesCheck:
    """`own` loads the values of a result of the quantized run, and `other` those of the other run."""

    def __init__(self, plan: Quantization, tapes: tuple[ResultTape, ResultTape], own: Load, other: Load) -> None:
        self._plan, (self._tape, self._other_tape), self._own, self._other = plan, tapes, own, other
        self._epsilon = max((each.epsilon for each in self._tape.results if "float8" not in each.dtype), default=0.0)
        self._samples: dict[tuple[int, ...], tuple[list[tuple[Weight, bool]], Array]] = {}
        self._misrounded: list[_Misrounded] = []
        self._matched: dict[int, int] = {}
        self._factors: set[int] = set()
        self._reaches: dict[int, Reach] = {}

    def remainders(self) -> Iterator[tuple[int, Array]]:
        """For each result that is matched, what rounding took from its codes."""
        for loaded in self._plan.loaded:
            codes = self._own(loaded.result)
            if found := self._best(loaded, codes):
                decoding, weight, is_transposed = found
                values = weight.values(self._other).T if is_transposed else weight.values(self._other)
                everywhere = np.arange(codes.size)
                scale, zero = decoding.scale(everywhere), decoding.zero(everywhere)
                with np.errstate(all="ignore"):
                    exact = (values.ravel() / scale + zero).reshape(codes.shape)
                exact = np.where(np.isfinite(exact), exact, codes)
                self._matched[loaded.result] = weight.result
                self._factors.update(each for at in decoding.sources for each in self._copied_from(at))
                error = np.linalg.norm((exact - codes).ravel() * scale) / np.linalg.norm(values)
                self._check(loaded.result, weight.result, codes, exact, is_offset=loaded.effect < error / _OFFSET)
                if "int" in self._tape.results[loaded.result].dtype and codes.ndim > 1:
                    self._reaches[loaded.result] = reach_of(codes, exact, scale, zero, decoding.groups(everywhere))
                yield loaded.result, exact - codes
        for loaded in self._plan.loaded:
            if loaded.result in self._factors - set(self._matched):
                # Zero points are exact.
                yield loaded.result, np.zeros(self._tape.results[loaded.result].shape)

    @property
    def is_whole(self) -> bool:
        """Whether all codes are roundings of the other run's weights."""
        return not (self._misrounded or self._unmatched())

    def finding(self) -> tuple[Finding, Place] | None:
        """For a weight with wrong codes, unless most weights have many, which is then the quantizer's way."""
        widely = [each for each in self._misrounded if each.share > _FEW]
        bad = next((each for each in self._misrounded if each.is_fault), None)
        if bad is None or 2 * len(widely) > len(self._matched):
            return None
        results = self._tape.results[bad.codes], self._other_tape.results[bad.weight]
        (ours, theirs), tape = results[:: -1 if self._plan.is_references else 1], self._tape
        name = (self._other_tape.weights.get(bad.weight) or tape.weights.get(bad.codes)) or None
        how = f"The code at {list(bad.position)} is {bad.steps:.3g} steps from the unquantized weight."
        proof = "Rounding moves a weight by half a step at most."
        what = f"{bad.wrong:,} of the codes of {name or 'a quantized weight'}"
        finding = Finding(
            wording.origin_of(ours.op, ours.place, ours.when, tape, name),
            "different_computation",
            "This quantized weight is not a rounding of the unquantized one.",
            "Check this weight's scales and zero points, and that it was quantized from the same checkpoint.",
            Symptom("difference", f"{what} {'is' if bad.wrong == 1 else 'are'} further off than rounding explains"),
            stack=ours.place.frames,
            difference=Difference((), (wording.shown(ours),), (wording.shown(theirs),), how, proof),
        )
        return finding, ours.place

    def too_coarse(self) -> tuple[Finding, Place] | None:
        """For the weight whose codes leave most of their range unused."""
        if not (found := least_used(self._reaches)):
            return None
        at, used = found
        ours, theirs = self._tape.results[at], self._other_tape.results[self._matched[at]]
        name = self._other_tape.weights.get(self._matched[at]) or self._tape.weights.get(at) or None
        finding = Finding(
            wording.origin_of(ours.op, ours.place, ours.when, self._tape, name),
            "lost_precision",
            f"This weight's scale is too large: its codes span only {used:.0%} of their range.",
            WEIGHTS_FIX,
            Symptom("difference", f"Rounding costs {name or 'a weight'} {1 / used:.2g} times as much as it need"),
            stack=ours.place.frames,
            difference=Difference((), (wording.shown(ours),), (wording.shown(theirs),)),
        )
        return finding, ours.place

    def gap(self) -> Unchecked | None:
        sizes = {each.result: math.prod(self._tape.results[each.result].shape) for each in self._plan.loaded}
        # Small tensors match by chance.
        if self._misrounded and max(map(sizes.__getitem__, self._matched)) == max(sizes.values()):
            bad = self._misrounded[0]
            why = (
                f"{bad.share:.0%} of its codes are not the nearest to the unquantized weight, as after GPTQ or "
                "smoothing, so a fault could hide among them; compare against a model with the dequantized weights"
            )
            return Unchecked(self._named(bad.codes), why)
        left = self._plan.lone_weights - set(self._matched.values())
        left_sizes = {math.prod(self._other_tape.results[each].shape) for each in left}
        for at in self._unmatched():
            if sizes[at] in left_sizes and self._matched:
                why = "it is no rounding of the other program's weight of that size, although other weights are"
                return Unchecked(self._named(at), why)
        return None

    def _copied_from(self, at: int) -> Iterator[int]:
        """It, and all that it is a view, a cast or an unpacking of."""
        yield at
        if (result := self._tape.results[at]).kind in (Kind.VIEW, Kind.MOVE) or not result.epsilon:
            for parent in result.parents:
                yield from self._copied_from(parent)

    def _named(self, at: int) -> str:
        name = self._tape.weights.get(at) or wording.where(self._tape.results[at].place)
        return f"the quantized weight {name}"

    def _unmatched(self) -> list[int]:
        known = {*self._matched, *self._factors}
        return [each.result for each in self._plan.loaded if each.result not in known]

    def _check(self, at: int, weight: int, codes: Array, exact: Array, *, is_offset: bool) -> None:
        if count := int(np.count_nonzero(off := self._wrong_steps(at, codes, exact))):
            index = tuple(map(int, np.unravel_index(off.argmax(), codes.shape)))
            self._misrounded.append(
                _Misrounded(at, weight, count, count / codes.size, index, float(off[index]), is_offset)
            )

    def _wrong_steps(self, at: int, codes: Array, exact: Array) -> Array:
        """How many steps each code is off; 0 for those that rounding or clipping explains."""
        step, largest = np.ones(()), np.maximum(abs(exact), abs(codes))
        if (dtype := self._tape.results[at].dtype) == "float32":
            # They are the levels of a table.
            levels = np.unique(codes)
            codes, exact = (np.interp(each, levels, np.arange(len(levels))) for each in (codes, exact))
            largest = np.array(len(levels))
        elif "float" in dtype:
            format = formats.get(dtype, "numpy")
            step = format.eps * np.maximum(largest, format.smallest_normal)
        else:
            largest = largest.max()
        off = abs(exact - codes) / step
        is_clipped = ((codes == codes.max()) & (exact > codes)) | ((codes == codes.min()) & (exact < codes))
        # The quantizer divides in the model's own format.
        return np.where((off > 0.501 + 2 * self._epsilon * largest / step) & ~is_clipped, off, 0)

    def _best(self, loaded: LoadedCodes, codes: Array) -> tuple[_Decoding, Weight, bool] | None:
        """On a sample: the decoding that gives the fewest wrong codes, its weight, and whether that is transposed."""
        some = _sample(codes.size)
        given = codes.ravel()[some]
        weights, samples = self._weights_like(codes.shape)
        best, least = None, (math.inf, math.inf)
        for decoding in self._decodings(loaded, codes.shape) if weights else ():
            with np.errstate(all="ignore"):
                scale, zero = decoding.scale(some), decoding.zero(some)
                errors = np.linalg.norm(samples - (given - zero) * scale, axis=1) / np.linalg.norm(samples, axis=1)
                if not (errors < thresholds.MOST_ERROR_OF_ROUNDING).any():
                    continue
                at = int(np.nanargmin(errors))
                wrong = int(np.count_nonzero(self._wrong_steps(loaded.result, given, samples[at] / scale + zero)))
            if (wrong, errors[at]) < least:
                best, least = (decoding, *weights[at]), (wrong, errors[at])
            if not wrong:
                break
        return best

    def _weights_like(self, shape: tuple[int, ...]) -> tuple[list[tuple[Weight, bool]], Array]:
        if shape not in self._samples:
            size, weights, samples = int(np.prod(shape)), [], []
            shapes = ((each, self._other_tape.results[each.result].shape) for each in self._plan.weights)
            for weight in (each for each, its_shape in shapes if math.prod(its_shape) == size):
                values = weight.values(self._other)
                for is_transposed in (False, True)[: 1 + (values.ndim == 2)]:
                    weights.append((weight, is_transposed))
                    samples.append((values.T if is_transposed else values).flat[_sample(size)])
            self._samples[shape] = weights, np.array(samples)
        return self._samples[shape]

    def _decodings(self, loaded: LoadedCodes, shape: tuple[int, ...]) -> Iterator[_Decoding]:
        arrays: list[tuple[Array, tuple[int, ...]]] = [(self._own(at).ravel(), (at,)) for at in loaded.factors]
        arrays += [(np.array([number]), ()) for number in loaded.numbers]
        scales = [(values, at) for values, at in arrays if not at or self._tape.results[at[0]].epsilon]
        if len(shape) == 1:
            # The scale of a bias is that of the weight times that of the operand.
            pairs = itertools.combinations(scales, 2)
            scales += [(one * other, ()) for (one, _), (other, _) in pairs if 1 in (one.size, other.size)]
        for values, source in scales:
            zeros = [(np.zeros(1), ()), *(each for each in arrays if each[0].size in (1, values.size))]
            for spread, (zero, zero_source) in itertools.product(_spreads(values.size, shape), zeros):
                with np.errstate(all="ignore"):
                    # It may divide by the scale, or add an offset after it has multiplied.
                    forms = (values, zero), (1 / values, zero), (values, -zero / values)
                for scale, point in forms:
                    yield _Decoding(_factor(scale, spread), _factor(point, spread), (*source, *zero_source), spread)


def _sample(size: int) -> Array:
    return np.arange(size) if size <= _SAMPLE else np.random.default_rng(0).integers(size, size=_SAMPLE)


def _factor(values: Array, spread: Callable[[Array], Array]) -> Factor:
    return lambda positions: values[spread(positions)] if values.size > 1 else float(values[0])


def _spreads(count: int, shape: tuple[int, ...]) -> Iterator[Callable[[Array], Array]]:
    """The ways in which so many scales may cover the codes: in runs along the rows, or down the columns."""
    group, width = int(np.prod(shape)) // count, shape[-1]
    yield lambda positions: positions // group
    if count % width == 0 and group > 1 and count > 1:
        yield lambda positions: positions // (group * width) * width + positions % width
