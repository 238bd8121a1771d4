"""How far a run's outputs are from their shadow's, and how far they would be with only some lines rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorsan._analyses.compare.side import norm
from tensorsan._trace.results import Array, Output, ResultTape, line_key

_LEAST_SIZE_ALONE = 8
"""Smaller values from one place count together, since any one of them may be near zero by chance."""
_ONLY_NOISE = 1e-2
_MOST_METRICS = 16
_MOST_ERROR = 1e3
_MUCH_LOST = 0.25
ONE_WEIGHT = "one weight"
"""Begins the key of one weight's update, which is in the group of all updates too."""

Key = tuple[object, ...]


class Measured(NamedTuple):
    output: Output
    """The worst of the group."""
    errors: Array
    """The real run's, then each lane's."""
    members: int
    remains: float = 1.0
    """The size of its shadow over its own. Next to nothing remains of a value that is zero but for rounding."""


def measure(tapes: Sequence[ResultTape]) -> dict[Key, Measured]:
    """By keys that are the same in every run of the program. Of several ranks, the worst counts."""
    found: dict[Key, Measured] = {}
    for tape in tapes:
        for key, members in _groups(tape).items():
            measured = _joined(members)
            if known := found.get(key):
                worst = max(known, measured, key=lambda each: each.errors[0])
                measured = worst._replace(errors=np.maximum(known.errors, measured.errors))
            found[key] = measured
    return found


class _Member(NamedTuple):
    output: Output
    apart: Array
    size: float
    real_size: float
    kept: float = 1.0
    """How much of the shadow's values the real ones hold, whatever noise they add."""

    @property
    def errors(self) -> Array:
        found: Array = np.minimum(self.apart / (self.size or self.real_size or 1.0), _MOST_ERROR)
        return found


def _groups(tape: ResultTape) -> dict[Key, list[_Member]]:
    last_updates = {output.before: output for output in tape.outputs if output.kind == "update"}
    groups, calls = dict[Key, list[_Member]](), dict[str, dict[object, int]]()
    only_noise: set[str] = set()
    for output in tape.outputs:
        sketches = tape.sketches_of(output)
        bad = sketches["nan"] + sketches["inf"]
        # A loss scaler skips such a step. An update is counted from the first step, so the last says it all.
        if (output.kind == "gradient" and bad[0]) or (
            output.kind == "update" and last_updates[output.before] is not output
        ):
            continue
        others = [0, *range(2, len(sketches))]
        apart = norm(sketches["sums"][others] - sketches["sums"][1])
        size = float(norm(sketches["sums"][1]))
        apart[bad[others] > bad[1]] = _MOST_ERROR * (size or 1.0)
        key: Key = (output.kind,)
        if output.kind not in ("gradient", "update"):
            line = line_key(output.place, output.when)
            places = calls.setdefault(line, {})
            shape = () if output.how == "saved" or output.kind == "scores" else output.shape
            key = output.kind, line, places.setdefault(output.place, len(places)), output.how, shape
        member = _Member(output, apart, size, float(norm(sketches["sums"][0])), _kept(*sketches["sums"][:2]))
        # A weight to which the loss is indifferent gets a gradient of pure noise, and Adam makes steps of that.
        if output.kind == "gradient" and member.size < _ONLY_NOISE * member.real_size:
            only_noise.add(output.how)
        elif not (output.kind == "update" and output.how in only_noise):
            groups.setdefault(key, []).append(member)
    # Among all weights a small one counts for nothing, so one that stays behind is judged alone too.
    for number, member in enumerate(groups.get(("update",), ())):
        if _stays_behind(member):
            groups[ONE_WEIGHT, number] = [member]
    return groups


def _kept(real: Array, wide: Array) -> float:
    return float(real @ wide / squares) if (squares := wide @ wide) else 1.0


def _stays_behind(update: _Member) -> bool:
    """Steps that round away leave a weight short of its way. Noise in a gradient only sends it elsewhere."""
    # The steps of a few elements may cancel by chance, so those must hardly move.
    most = 0.9 if math.prod(update.output.shape) >= _LEAST_SIZE_ALONE else 0.1
    return update.kept < 1 - _MUCH_LOST and update.real_size < most * update.size


def _joined(members: list[_Member]) -> Measured:
    first = members[0].output
    # A checkpoint holds an optimizer's averages of gradients, which are as noisy as those.
    if first.kind in ("gradient", "update") or (first.how == "saved" and first.when.step):
        sizes = np.array([math.prod(each.output.shape) for each in members], float)
        squares = np.array([np.minimum(each.errors, 1.0) ** 2 for each in members])
        worst = members[int((sizes * squares[:, 0]).argmax())]
        return Measured(worst.output, np.sqrt(sizes @ squares / sizes.sum()), len(members))
    small = [
        each for each in members if each.output.kind != "value" or math.prod(each.output.shape) < _LEAST_SIZE_ALONE
    ]
    judged = [
        each for each in members if each.output.kind == "value" and math.prod(each.output.shape) >= _LEAST_SIZE_ALONE
    ]
    if small:
        size, real_size = math.hypot(*(each.size for each in small)), math.hypot(*(each.real_size for each in small))
        apart = norm(np.array([each.apart for each in small]).T)
        judged.append(_Member(max(small, key=lambda each: each.apart[0]).output, apart, size, real_size))
    if first.kind == "value" and len(small) <= _MOST_METRICS:
        # A few numbers from one loop may be unrelated, and chance seldom leaves nothing of one.
        judged += (each for each in small if each.errors[0] > 0.5)
    worst = max(judged, key=lambda each: each.errors[0])
    errors = np.max([each.errors for each in judged], 0)
    return Measured(worst.output, errors, len(members), worst.size / worst.real_size if worst.real_size else 1.0)


def loses_updates(tapes: Sequence[ResultTape]) -> bool:
    return any(key[0] == ONE_WEIGHT for key in measure(tapes))
