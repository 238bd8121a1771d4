"""Folds a batch norm into the weight and the bias of the layer before it, as exporters and quantizers do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorsan._analyses.compare.side import Side
from tensorsan._analyses.compare.substitution import is_inner
from tensorsan._analyses.compare.suspects import stem_of
from tensorsan._trace.results import Array

_USUAL_EPSILON = 1e-5


class Norm(NamedTuple):
    """All but the epsilon are results."""

    gain: int
    shift: int
    mean: int
    variance: int
    epsilon: float


class Weight(NamedTuple):
    """Something that the other program may have quantized."""

    result: int
    """For the folded bias of a layer that has none: the norm's shift."""
    norm: Norm | None = None

    @property
    def parts(self) -> tuple[int, ...]:
        return self.result, *(self.norm[:-1] if self.norm else ())

    def values(self, load: Callable[[int], Array]) -> Array:
        values, *statistics = map(load, self.parts)
        if self.norm is None:
            return values
        gain, shift, mean, variance = statistics
        factors = gain / np.sqrt(variance + self.norm.epsilon)
        if values.ndim == 1:
            values = (values * (self.result != self.norm.shift) - mean) * factors + shift
        else:
            values = (values.T * factors).T
        return values


def folded_weights(side: Side) -> Iterator[Weight]:
    for layer, norm in dict.fromkeys(_norms(side)):
        while side.rearranges(layer) and side.results[layer].parents:
            layer = side.results[layer].parents[0]
        if stem_of(side.results[layer].op) == "conv":
            _, weight, *bias = side.results[layer].parents
            if side.results[weight].shape[0] == side.size[norm.gain]:
                yield from (Weight(each, norm) for each in (weight, *(bias or [norm.shift])))


def _norms(side: Side) -> Iterator[tuple[int, Norm]]:
    """Those with running statistics, each with its operand."""
    results = side.results
    for result in results:
        if result.op == "BatchNormalization" and len(result.parents) == 5:
            epsilons = [each for each in result.arguments if isinstance(each, float) and each < 0.1]
            operand, gain, shift, mean, variance = result.parents
            yield operand, Norm(gain, shift, mean, variance, min(epsilons, default=_USUAL_EPSILON))
        elif result.op.endswith("batch_norm") and len(result.parents) == 3:
            # PyTorch's is on the tape with its inner values.
            normalized, gain, shift = result.parents
            if results[normalized].op.endswith("(normalized)"):
                centred, reciprocal = (results[each] for each in results[normalized].parents)
                (operand, mean), deviation = centred.parents, results[reciprocal.parents[0]]
                if not is_inner(results[mean].op):
                    (variance,), (epsilon,) = deviation.parents, deviation.arguments
                    yield operand, Norm(gain, shift, mean, variance, float(epsilon))  # type: ignore[arg-type]
