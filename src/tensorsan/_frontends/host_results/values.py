"""What is known of an array besides its values: its result on the tape, and its shadows."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorsan._frontends.host_results.arrays import contents, numbers_of
from tensorsan._frontends.host_results.choices import Ranking
from tensorsan._trace.places import Place, When
from tensorsan._trace.results import Array, Kind


@dataclass(eq=False, slots=True, weakref_slot=True)
class Shadowed:
    result: int = -1
    """-1 if it is not on the tape."""
    shadows: tuple[Array, ...] = ()
    """The wide shadow and then each lane's, or nothing if they all equal the real value."""
    at: tuple[Place, When] | None = None
    """Where it was made, which is known also when results are not recorded."""


class Operand(NamedTuple):
    real: Any
    """An array, unless the op takes something else."""
    known: Shadowed


class WideResults(NamedTuple):
    arrays: Sequence[Any]
    epsilon: float = 0.0
    """That of the format in which they were computed, if the shadow's own has no kernel."""


WideRun = Callable[[Sequence[Any]], WideResults | None]
"""Runs an op on its operands' shadows. It gives None if it cannot."""


@dataclass(slots=True)
class HostOp:
    """An op that has run."""

    name: str
    kind: Kind
    """For a choice: that of its indices. The values that come with them are moved."""
    at: tuple[Place, When]
    operands: Sequence[Operand]
    results: list[Any]
    """A close look puts the shadow's choices here, and the frontend hands them to the program."""
    arguments: tuple[object, ...] = ()
    run_wide: WideRun | None = None
    run_unrounded: WideRun | None = None
    """For a quantized op: runs it on codes that have fractions, and does not round."""
    casts: bool = False
    discrete: bool = False
    """Whether its floats jump, as those of `floor` do."""
    step: float = 0.0
    """For a quantization: its relative step."""
    quantizes: bool = False
    """Whether it rounds its operands to that step itself."""
    ranking: Ranking | None = None
    recorded: bool = True
    parents: Sequence[int] | None = None
    """If they are not just its operands, as for a fused op whose inside is recorded."""


class KnownArrays:
    """What is known of the NumPy arrays that the program holds, for as long as it leaves them unchanged."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], Hashable, Shadowed]] = {}

    def get(self, array: Any) -> Shadowed | None:
        entry = self._known.get(id(array))
        return entry[2] if entry and entry[1] == contents(numbers_of(array)) else None

    def put(self, array: Any, known: Shadowed) -> None:
        if isinstance(array, np.ndarray):
            key, entries = id(array), self._known
            entries[key] = weakref.ref(array, lambda _: entries.pop(key, None)), contents(numbers_of(array)), known
