"""Hands a worker's tape to its parent piece by piece, so that each piece goes on that tape when its batch is used."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorsan._report import Unchecked
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import Flip, Output, Result, Rounding

_BY_RESULT = "rows", "weights", "coarse", "fused", "margins"
_Timed = TypeVar("_Timed", Result, Output, Flip, Rounding)


@dataclasses.dataclass
class Piece:
    """Ids and slots are the worker's."""

    results: dict[int, Result]
    outputs: list[Output]
    sketches: dict[int, np.void]
    by_result: dict[str, dict[int, Any]]
    lines: dict[str, Rounding]
    flips: list[Flip]
    gaps: list[Unchecked]
    steered: bool


class Cutter:
    """In the worker. The parent has the first `results` results and the first `slots` sketches too."""

    def __init__(self, writer: ResultWriter, results: int = 0, slots: int = 0) -> None:
        self._writer, self._results, self._slots = writer, results, slots
        self._sent: set[int] = set()
        self._lines = dict(writer.tape.lines)

    @classmethod
    def after_fork(cls, writer: ResultWriter) -> Cutter:
        writer.tape.outputs.clear()
        writer.tape.flips.clear()
        return cls(writer, len(writer.tape.results), writer.sketcher.count)

    def cut(self, wanted: Iterable[int]) -> Piece:
        """The new outputs, and what the parent lacks of the results behind them and behind those that are wanted."""
        tape = self._writer.tape
        outputs, flips = _taken(tape.outputs), _taken(tape.flips)
        results = self._behind([*wanted, *(each.result for each in outputs)])
        slots = {slot for each in results.values() for slot in (each.sketch, each.wide)}
        slots.update(slot for each in outputs for slot in (*each.sketches, *each.before, each.weight))
        sketches = {slot: self._writer.sketcher.get(slot) for slot in slots if slot >= self._slots}
        notes = {name: getattr(tape, name) for name in _BY_RESULT}
        by_result = {name: {at: known[at] for at in results if at in known} for name, known in notes.items()}
        lines = {line: each for line, each in tape.lines.items() if self._lines.get(line) is not each}
        self._lines |= lines
        return Piece(results, outputs, sketches, by_result, lines, flips, list(tape.gaps), tape.steered)

    def _behind(self, wanted: list[int]) -> dict[int, Result]:
        found = {}
        while wanted:
            if (at := wanted.pop()) >= self._results and at not in self._sent:
                self._sent.add(at)
                found[at] = self._writer.tape.results[at]
                wanted += found[at].parents
        return dict(sorted(found.items()))


class Splicer:
    """In the parent, one for each worker. It takes every piece, in the order in which they were cut."""

    def __init__(self, writer: ResultWriter) -> None:
        self._writer = writer
        self._ids: dict[int, int] = {}

    def id_of(self, result: int) -> int:
        return self._ids.get(result, result)

    def splice(self, piece: Piece, step: int, *, is_used: bool) -> None:
        """A batch that was fetched ahead and never used has no outputs, but later ones may depend on its results."""
        writer, tape = self._writer, self._writer.tape
        slots = {slot: writer.sketcher.adopt(sketch) for slot, sketch in piece.sketches.items()}

        def slot_of(slot: int) -> int:
            return slots.get(slot, slot)

        def now(each: _Timed, **changes: Any) -> _Timed:
            return each._replace(when=each.when._replace(step=step), **changes)

        for at, result in piece.results.items():
            parents = _mapped(self.id_of, result.parents)
            tape.results.append(now(result, parents=parents, sketch=slot_of(result.sketch), wide=slot_of(result.wide)))
            self._ids[at] = len(tape.results) - 1
        for name, known in piece.by_result.items():
            getattr(tape, name).update({self._ids[at]: item for at, item in known.items()})
        for line, rounding in piece.lines.items():
            if line not in tape.lines or rounding.error > tape.lines[line].error:
                tape.lines[line] = now(rounding)
        for gap in piece.gaps:
            writer.leave_unchecked(gap.what, gap.why)
        if not is_used:
            return
        tape.steered |= piece.steered
        tape.flips += map(now, piece.flips)
        for each in piece.outputs:
            sketches, before = _mapped(slot_of, each.sketches), _mapped(slot_of, each.before)
            own, weight = self.id_of(each.result), slot_of(each.weight)
            tape.outputs.append(now(each, result=own, sketches=sketches, before=before, weight=weight))


def _mapped(function: Callable[[int], int], numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(function, numbers))


def _taken(items: list[_Timed]) -> list[_Timed]:
    """Another thread may be adding to them."""
    taken = items[:]
    del items[: len(taken)]
    return taken
