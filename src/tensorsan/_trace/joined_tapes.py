"""One tape from those of processes that share a program's work, such as a pool's workers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsan._trace.results import ResultTape


def joined(tapes: Sequence[ResultTape]) -> ResultTape:
    if len(tapes) == 1:
        return tapes[0]
    whole, slots = ResultTape(is_ordered=False), 0
    for tape in tapes:
        _append(whole, tape, slots)
        slots += len(tape.sketches)
    whole.sketches = np.concatenate([tape.sketches for tape in tapes])
    return whole


def _append(whole: ResultTape, tape: ResultTape, slots: int) -> None:
    first = len(whole.results)
    for each in tape.results:
        parents = tuple(parent + first for parent in each.parents)
        whole.results.append(each._replace(parents=parents, sketch=each.sketch + slots, wide=each.wide + slots))
    whole.outputs += (
        each._replace(
            result=each.result + first if each.result >= 0 else -1,
            sketches=tuple(slot + slots for slot in each.sketches),
            before=tuple(slot + slots for slot in each.before),
            weight=each.weight + slots if each.weight >= 0 else -1,
        )
        for each in tape.outputs
    )
    for name in ("rows", "weights", "coarse", "fused", "margins"):
        getattr(whole, name).update({result + first: item for result, item in getattr(tape, name).items()})
    whole.lines |= {line: each for line, each in tape.lines.items() if each.error >= whole.lines.get(line, each).error}
    whole.flips += tape.flips
    whole.steered |= tape.steered
    whole.shadow_bytes += tape.shadow_bytes
    whole.spare_bytes = min(whole.spare_bytes or tape.spare_bytes, tape.spare_bytes or whole.spare_bytes)
