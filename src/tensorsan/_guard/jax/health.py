"""Samples some updates for the analysis of training health. A JAX step shows its gradients only in Adam's moments."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tensorsan import formats
from tensorsan._analyses.health import Health
from tensorsan._checks.jitted import widened
from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._guard.jax import step_check
from tensorsan._guard.jax.layout import Layout
from tensorsan._guard.machine import Machine
from tensorsan._report import Note, Report
from tensorsan._trace.health_records import Floats, Settings, UpdateSample, WeightSamples

_MOST_WEIGHTS, _FITTED, _FEW = 64, 256, 8
_SAMPLED = 4096
"""Elements in all, of the weights that share their formats."""
_COPY = re.compile(r"(?<![a-z])(ema|target|average|avg|acc_grads|slow)(?![a-z])")
_BETAS = np.array(list(itertools.product((0.9, 0.95, 0.98, 0.99, 0.85, 0.8, 0.5, 0), (0.999, 0.99, 0.98, 0.95, 0.9))))
"""The usual decays of the two moments, the commonest first."""
_EPS = 1e-8
_MAY_PASS = "The guard cannot see the learning rate; if that is still warming up, this may pass."


class _Weight(NamedTuple):
    name: str
    pairs: Sequence[tuple[int, int]]
    """The indices of the weight, its first moment and its second, before the step and after it."""


class UpdateHealth:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._health = machine, Health()
        self._updates = 0
        self._weights: tuple[Layout, list[_Weight]] | None = None
        self.has_constant_rate = False

    def sample(self, layout: Layout, old: Sequence[Any], new: Sequence[Any], step: int) -> Callable[[], None] | None:
        """If a sample is due, queue it and return a function that judges it. That raises if weights are harmed."""
        if not layout.trains:
            return None
        if not self._health.is_due(0, self._updates):
            self._updates += 1
            return None
        if self._weights is None or self._weights[0] is not layout:
            self._weights = layout, _weights_in(layout)
        groups: dict[Any, dict[str, list[Any]]] = {}
        for name, pairs in self._weights[1]:
            arrays = [step_check.local(array) for i, j in pairs for array in (old[i], new[j])]
            if len({array.shape for array in arrays}) == 1:
                groups.setdefault(tuple(array.dtype for array in arrays[1::2]), {})[name] = arrays
        try:
            with jax.set_mesh(None):
                tables = _samples([list(group.values()) for group in groups.values()]) if groups else []
        except ValueError:  # the state lies on several devices, each with arrays of its own
            tables = []
        for table in tables:
            table.copy_to_host_async()
        return functools.partial(self._judge, list(zip(groups.values(), tables, strict=False)), step)

    def _judge(self, groups: Sequence[tuple[dict[str, list[Any]], Any]], step: int) -> None:
        with np.errstate(all="ignore"):
            weights = [found for group, table in groups if (found := _weight_samples(group, np.asarray(table)))]
        self._updates += 1
        if not weights:
            return
        self._health.take(UpdateSample(0, "Adam", step, JaxPlace(private.here()), weights, framework="jax"))
        if news := self._health.news():
            unsure = [each for each in news.findings if each.cause == "update_lost" and not self.has_constant_rate]
            notes = (
                Note(
                    f"{each.symptom.what}. {each.explanation} {_MAY_PASS} {each.fix}",
                    each.origin.file,
                    each.origin.line,
                )
                for each in unsure
            )
            findings = tuple(each for each in news.findings if each not in unsure)
            report = Report(findings=findings, warnings=(*news.warnings, *notes))
            self._machine.health(report, news.figures, step, harmful=news.harmful)


def has_constant_rate(objects: Sequence[Any]) -> bool:
    """Optax keeps a count in its state for each schedule."""
    names = [type(each).__name__ for each in objects if type(each).__module__.startswith("optax.")]
    return bool(names) and not any(re.search("Schedule|Inject|Plateau", name) for name in names)


def _weights_in(layout: Layout) -> list[_Weight]:
    """The path of a moment has `mu` or `nu` in it, and goes on like that of its weight."""
    names = {tuple(re.findall(r"(?<!\w)(?!value\b)[^\W_]\w*", name)): name for name in layout.pairs}
    endings: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for path, name in names.items():
        if "mu" not in path[:-1] and "nu" not in path[:-1] and not _COPY.search(name):
            for start in range(len(path) + 1):
                endings.setdefault(path[start:], []).append(path)
    found, taken = [], set()
    for first in (path for path in names if "mu" in path):
        at = first.index("mu")
        second = (*first[:at], "nu", *first[at + 1 :])
        candidates = [
            path for path in endings.get(first[at + 1 :], ()) if path not in taken and path not in (first, second)
        ]
        if second in names and candidates:
            weight = max(candidates, key=lambda path: (sum(map(str.__eq__, path, first)), -len(path)))
            taken.add(weight)
            found.append(_Weight(names[weight], [layout.pairs[names[path]] for path in (weight, first, second)]))
    return found[:: -(-len(found) // _MOST_WEIGHTS) or 1]


@jax.jit
def _samples(groups: list[list[list[Any]]]) -> list[Any]:
    """For each group, six rows: the weights and the two moments, before and after."""
    return [jnp.concatenate([_rows(arrays, _SAMPLED // len(group)) for arrays in group], 1) for group in groups]


def _rows(arrays: list[Any], most: int) -> Any:
    return jnp.stack([widened(step_check.sample(array, most)) for array in arrays])


def _weight_samples(group: dict[str, list[Any]], table: Floats) -> WeightSamples | None:
    """None if the moments did not move as Adam's do, as between two updates that accumulate gradients."""
    before, after, *moments = table
    arrays = next(iter(group.values()))
    weight, first, second = (formats.get(array.dtype) for array in arrays[1::2])
    if (fit := _gradient(np.array(moments, np.float64), first.eps, second.eps, second.smallest_normal)) is None:
        return None
    # Where no weight moves, none shows how large the step was meant to be.
    is_frozen = weight.bits <= 16 and np.array_equal(before, after)
    sizes = [arrays[1].size for arrays in group.values()]
    return WeightSamples(
        list(group),
        sizes,
        [min(size, _SAMPLED // len(group)) for size in sizes],
        weight,
        before,
        after,
        fit[0],
        dataclasses.replace(fit[1], rounds_to_nearest=is_frozen),
        wanted=_wanted(before, after, moments[1], moments[3], weight.eps) if weight.bits <= 16 else None,
        first_moment=moments[1],
        second_moment=moments[3],
        moment_format=second,
        moment_name="nu",
    )


def _wanted(before: Floats, after: Floats, first: Floats, second: Floats, eps: float) -> Floats | None:
    """Adam's step, at the rate that is shown by the weights which are too small for rounding to hide it."""
    direction = np.where(second > 0, np.abs(first) / np.sqrt(second), 0)
    made = np.abs(after - before)
    shows = (made > 4 * eps * np.abs(before)) & (direction > 0)
    if np.count_nonzero(shows) < _FEW:
        return None
    low, rate, high = np.quantile(made[shows] / direction[shows], (0.25, 0.5, 0.75))
    return rate * direction if high < 1.25 * low else None


def _gradient(moments: Any, first_eps: float, second_eps: float, tiny: float) -> tuple[Floats, Settings] | None:
    """The gradient that moved the first moment, by the decays which also explain the second."""
    if np.array_equal(moments[0], moments[1]):
        return None
    first, new_first, second, new_second = moments[:, :: -(-moments.shape[1] // _FITTED)]
    beta1, beta2 = _BETAS.T[:, :, None]
    gradients = (new_first - beta1 * first) / (1 - beta1)
    errors = np.abs(beta2 * second + (1 - beta2) * gradients**2 - new_second)
    misses = (errors > 8 * max(first_eps, second_eps) * new_second + tiny).mean(axis=1)
    if misses[best := int(np.argmin(np.round(misses, 1)))] > 0.1:
        return None
    beta1, beta2 = _BETAS[best].tolist()
    change = moments[1] - beta1 * moments[0]
    # What is left of a gradient of 0 is the rounding of the moment.
    gradient = np.where(np.abs(change) > 2 * first_eps * np.abs(moments[0]), change / (1 - beta1), 0)
    return gradient, Settings(beta1=beta1, beta2=beta2, eps=_EPS)
