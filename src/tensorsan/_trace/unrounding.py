"""Follows a quantization's codes in a run whose shadow does not round them, and so should equal the other program."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tensorsan._trace.places import Place, When
from tensorsan._trace.results import Array, Kind, Recording, ResultTape, line_key

EPSILON = 2.0**-3
"""That of codes. It tells an analysis that their real values are far noisier than a float32's."""
_MOST_STEPS = 1.5
"""By which a code is clipped whose scale spans all the values."""
_CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "clip", "max", "min", "maximum", "minimum"})


def name_of(op: str) -> str:
    return op.rpartition(".")[2].strip("_").lower()


def remainders_path(folder: str, fingerprint: int) -> Path:
    return Path(folder, f"{fingerprint}.npy")


class Unrounding:
    """Codes are the results of the planned roundings, also once shifted, clamped or moved, and the loaded ones."""

    def __init__(self, recording: Recording, tape: ResultTape) -> None:
        assert recording.unrounded is not None
        self._tape, self._folder, self._lines = tape, recording.folder, set(recording.unrounded.lines)
        self._unread = set(recording.unrounded.loaded)
        self.limits = recording.unrounded.limits
        self._codes: set[int] = set()
        tape.is_unrounded = True

    def skips(self, op: str, at: tuple[Place, When], operand: int, shape: tuple[int, ...]) -> bool:
        """Whether the shadow of the op's result, which has this shape, is simply that of this operand."""
        if name_of(op) in _CLAMPS:
            return operand in self._codes and self._tape.results[operand].shape == shape
        return name_of(op) == "round" and line_key(*at) in self._lines

    def holds_codes(self, result: int) -> bool:
        return result in self._codes

    def note(self, *, has_fractions: bool) -> None:
        """Of the last result on the tape. `has_fractions` if it is of integers, and its shadow is not."""
        results = self._tape.results
        result, name = results[-1], name_of(results[-1].op)
        passes_on = result.kind in (Kind.VIEW, Kind.MOVE) or name in _CLAMPS or name in ("add", "sub")
        is_planned = name == "round" and line_key(result.place, result.when) in self._lines
        if has_fractions or is_planned or (passes_on and not self._codes.isdisjoint(result.parents)):
            self._codes.add(len(results) - 1)
            results[-1] = result._replace(epsilon=EPSILON)
            if result.kind is Kind.INPUT:
                self._tape.unclipped.append((len(results) - 1, result.wide))
            elif name in _CLAMPS:
                given = (results[each] for each in result.parents if each in self._codes)
                self._tape.unclipped += [
                    (len(results) - 1, each.sketch) for each in given if each.shape == result.shape
                ]

    def remainders_of(self, fingerprint: int) -> Array | None:
        """What rounding took from these loaded codes."""
        if not (path := remainders_path(self._folder, fingerprint)).exists():
            return None
        self._unread.discard(fingerprint)
        found: Array = np.load(path).astype(np.float64)
        return found

    def note_skipped(self, before: tuple[float, float], after: tuple[float, float]) -> None:
        """Each has the least and the largest of the real codes."""
        clips = max(after[0] - before[0], before[1] - after[1]) > _MOST_STEPS
        # It may stand for the other program's clamp or ReLU, and then must not be left out.
        if clips and (any(self.limits) or (self.limits and after[0] == 0)):
            self.give_up()

    def give_up(self) -> None:
        self._tape.is_unrounded = False

    def finish(self) -> None:
        if self._unread:
            self.give_up()
