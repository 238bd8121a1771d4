"""Checkpoints whose weights are finite but running away. A run that resumes from one is lost all the same."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tensorsan._files import roles
from tensorsan._files.series import Member, model_files
from tensorsan._report import StoredTensor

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


def diverging(run: list[Member], rows: Sequence[StoredTensor]) -> Iterator[tuple[Member, StoredTensor, str]]:
    """Yield each such checkpoint in order, with its largest such weight and the sign. A run may be of one checkpoint.

    Each weight is compared only with itself, since a step may lack a shard, or have a layer that is new.
    """
    steps = [list(members) for _, members in groupby(run, key=lambda member: member.step)]
    signs: dict[int, tuple[StoredTensor, str]] = {}
    for history, peaks in _histories(steps, rows):
        for peak, base in _runaways(peaks):
            row = history[peak.position]
            # With no rise to show, only a weight's size speaks, and other data may be of any size.
            if base is None and not _is_weight(row, surely=True):
                continue
            if peak.position not in signs or row.max_abs > signs[peak.position][0].max_abs:
                since = f"from {base.magnitude:.3g} at step {steps[base.position][0].step:,}" if base else None
                signs[peak.position] = row, f"reaches {peak.magnitude:.3g}, {since or 'far beyond any trained weight'}"
    for position, (row, text) in sorted(signs.items()):
        yield from ((member, row, text) for member in steps[position])


def _histories(
    steps: list[list[Member]], rows: Sequence[StoredTensor]
) -> Iterator[tuple[dict[int, StoredTensor], list[_Peak]]]:
    """Those of the weights that are ever large: the row at each position, and the peaks."""
    positions = {file: at for at, members in enumerate(steps) for member in members for file in model_files(member)}
    rows = [row for row in rows if row.file in positions]
    large = {row.name for row in rows if row.max_abs > _ORDINARY}
    largest: dict[str, dict[int, StoredTensor]] = {}
    broken = {positions[row.file] for row in rows if not row.finite and _is_weight(row, surely=False)}
    for row in rows:
        if row.name in large and _is_weight(row, surely=False):
            history, at = largest.setdefault(row.name, {}), positions[row.file]
            history[at] = max(row, history.get(at, row), key=lambda each: each.max_abs)
    for history in largest.values():
        places = sorted({*history, *broken})
        yield history, [_Peak(math.inf if at in broken else history[at].max_abs, at) for at in places]


def _is_weight(row: StoredTensor, *, surely: bool) -> bool:
    """Masks, running statistics, counters and an optimizer's moments may be huge in a healthy run."""
    return len(row.shape) > 1 and row.dtype in _UNSCALED and roles.is_weight(row.name, surely=surely)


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
