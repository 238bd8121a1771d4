"""Checkpoints whose weights are finite but running away. A run that resumes from one is lost all the same."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tensorsan._files.series import Member
from tensorsan._report import StoredTensor

# Masks, running statistics, counters and an optimizer's moments may be huge in a healthy run.
_WEIGHT = re.compile(r"(weight|kernel|embedding)([./]value)?$")
_OF_AN_OPTIMIZER = re.compile(r"(?<![a-z])(optim(izer)?s?|opt_state)(?![a-z])")
# Training takes weights from near 0 to about here, which is no divergence.
_ORDINARY = 10.0
_BEYOND_ANY_MODEL = 1e5
_FACTOR, _FACTOR_BEFORE_A_NAN, _FACTOR_A_CHECKPOINT = 100, 10, 2


class _Peak(NamedTuple):
    """The largest weight of one step. It is infinite if any is not finite."""

    magnitude: float
    name: str
    members: list[Member]

    @property
    def level(self) -> float:
        return max(self.magnitude, _ORDINARY)


def diverging(run: list[Member], rows: Sequence[StoredTensor]) -> Iterator[tuple[Member, str]]:
    """Yield each such checkpoint, with the sign."""
    for base, *risen in _rises(_peaks(run, rows)):
        finite = [peak for peak in risen if peak.magnitude < math.inf]
        top = max(peak.level for peak in (base, *finite))
        factor = _FACTOR if len(finite) == len(risen) else _FACTOR_BEFORE_A_NAN
        since = f", from {base.magnitude:.3g} at step {base.members[0].step:,}"
        signs = [(base, "")] if _BEYOND_ANY_MODEL < base.magnitude < math.inf else []
        if top >= base.level * factor or top > _BEYOND_ANY_MODEL:
            signs += [(peak, since) for peak in finite]
        for peak, before in signs:
            yield from ((member, f"{peak.name} reaches {peak.magnitude:.3g}{before}") for member in peak.members)


def _peaks(run: list[Member], rows: Sequence[StoredTensor]) -> Iterator[_Peak]:
    largest: dict[str, tuple[float, str]] = {}
    files = {listing.shown for member in run for listing in member.listings if not _is_an_optimizers(listing.shown)}
    for row in (row for row in rows if row.file in files and _is_weight(row)):
        found = row.max_abs if row.finite else math.inf, row.name
        largest[row.file] = max(found, largest.get(row.file, found))
    for _, group in groupby(run, key=lambda member: member.step):
        members = list(group)
        if held := [largest[each.shown] for member in members for each in member.listings if each.shown in largest]:
            yield _Peak(*max(held), members)


def _is_weight(row: StoredTensor) -> bool:
    is_matrix = len(row.shape) > 1 and "float" in row.dtype
    return is_matrix and bool(_WEIGHT.search(row.name)) and not _OF_AN_OPTIMIZER.search(row.name)


def _is_an_optimizers(file: str) -> bool:
    return bool(_OF_AN_OPTIMIZER.search(os.path.basename(file)))


def _rises(peaks: Iterable[_Peak]) -> list[list[_Peak]]:
    """Each is a step, with the next ones for as long as they keep growing or stay far above it."""
    rises: list[list[_Peak]] = []
    for peak in peaks:
        if rises and peak.level >= min(rises[-1][-1].level * _FACTOR_A_CHECKPOINT, rises[-1][0].level * _FACTOR):
            rises[-1].append(peak)
        else:
            rises.append([peak])
    return rises
