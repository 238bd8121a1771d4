"""Checkpoints whose weights are finite but running away. A run that resumes from one is lost all the same."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tensorsan._files.patterns import Patterns
from tensorsan._files.series import Member
from tensorsan._report import StoredTensor

# Masks, running statistics, counters and an optimizer's moments may be huge in a healthy run.
_WEIGHT = re.compile(r"(weight|kernel|embeddings?)([./]value|:0)?$")
_OF_AN_OPTIMIZER = re.compile(r"(?<![a-z])(optim(izer)?s?|opt_state)(?![a-z])")
_STATISTIC = re.compile(r"(^|[./])(opt|exp_avg_sq|nu|fisher)[./]")
# A narrower format holds codes, which a scale stretches over all of its range.
_UNSCALED = ("float16", "bfloat16", "float32", "float64")
# Training takes weights from near 0 to about here, which is no divergence.
_ORDINARY = 10.0
_BEYOND_ANY_MODEL = 1e5
_FACTOR, _FACTOR_BEFORE_A_NAN, _FACTOR_A_CHECKPOINT = 100, 10, 2


class _Peak(NamedTuple):
    """The largest magnitude in one weight at one step. It is infinite if any weight of that step is not finite."""

    magnitude: float
    position: int

    @property
    def level(self) -> float:
        return max(self.magnitude, _ORDINARY)


def diverging(run: list[Member], rows: Sequence[StoredTensor], allowed: Patterns) -> Iterator[tuple[Member, str]]:
    """Yield each such checkpoint in order, with the sign.

    Each weight is compared only with itself, since a step may lack a shard, or have a layer that is new.
    """
    steps = [list(members) for _, members in groupby(run, key=lambda member: member.step)]
    signs: dict[int, tuple[float, str]] = {}
    for name, peaks in _histories(steps, rows, allowed):
        for peak, base in _runaways(peaks):
            since = f", from {base.magnitude:.3g} at step {steps[base.position][0].step:,}" if base else ""
            sign = peak.magnitude, f"{name} reaches {peak.magnitude:.3g}{since}"
            signs[peak.position] = max(sign, signs.get(peak.position, sign))
    for position, (_, text) in sorted(signs.items()):
        yield from ((member, text) for member in steps[position])


def _histories(
    steps: list[list[Member]], rows: Sequence[StoredTensor], allowed: Patterns
) -> Iterator[tuple[str, list[_Peak]]]:
    """Those of the weights that are ever large."""
    positions = {file: at for at, members in enumerate(steps) for member in members for file in _model_files(member)}
    largest: dict[str, dict[int, float]] = {}
    broken = set()
    for row in rows:
        if row.file in positions and _is_weight(row) and not allowed.match(row.name):
            history, at = largest.setdefault(row.name, {}), positions[row.file]
            history[at] = max(row.max_abs, history.get(at, 0.0))
            if not row.finite:
                broken.add(at)
    for name, history in largest.items():
        if max(history.values()) > _ORDINARY:
            yield name, [_Peak(math.inf if at in broken else history[at], at) for at in sorted({*history, *broken})]


def _is_weight(row: StoredTensor) -> bool:
    is_matrix = len(row.shape) > 1 and row.dtype in _UNSCALED
    if not (is_matrix and _WEIGHT.search(row.name)):
        return False
    return not (_OF_AN_OPTIMIZER.search(row.name) or _STATISTIC.search(row.name))


def _model_files(member: Member) -> Iterator[str]:
    """All but the optimizer's own. Megatron's `model_optim_rng.pt` holds both."""
    for listing in member.listings:
        folder, name = os.path.dirname(listing.path).removeprefix(member.path), os.path.basename(listing.path)
        in_its_folder = listing.path != member.path and _OF_AN_OPTIMIZER.search(folder)
        if not in_its_folder and ("model" in name or not _OF_AN_OPTIMIZER.search(name)):
            yield listing.shown


def _runaways(peaks: Iterable[_Peak]) -> Iterator[tuple[_Peak, _Peak | None]]:
    """Each with the peak from which it rose, if that is known."""
    for base, *risen in _rises(peaks):
        finite = [peak for peak in risen if peak.magnitude < math.inf]
        top = max(peak.level for peak in (base, *finite))
        factor = _FACTOR if len(finite) == len(risen) else _FACTOR_BEFORE_A_NAN
        if _BEYOND_ANY_MODEL < base.magnitude < math.inf:
            yield base, None
        if top >= base.level * factor or top > _BEYOND_ANY_MODEL:
            yield from ((peak, base) for peak in finite)


def _rises(peaks: Iterable[_Peak]) -> list[list[_Peak]]:
    """Each is a step, with the next ones for as long as they keep growing or stay far above it."""
    rises: list[list[_Peak]] = []
    for peak in peaks:
        if rises and peak.level >= min(rises[-1][-1].level * _FACTOR_A_CHECKPOINT, rises[-1][0].level * _FACTOR):
            rises[-1].append(peak)
        else:
            rises.append([peak])
    return rises
