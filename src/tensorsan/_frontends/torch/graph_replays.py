"""Judges each replay of a CUDA graph by its censuses. Only one that shows something new is turned into records."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tensorsan._census import Counts
from tensorsan._census.downloads import Download
from tensorsan._frontends.torch.graph_counter import Page
from tensorsan._frontends.torch.graph_memory import At, Input, Output, Source, leave, like
from tensorsan._frontends.torch.pending import Pending, resolved
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._trace.ops import RECOUNT
from tensorsan._trace.places import Place, When
from tensorsan._trace.thresholds import VARIANCE_OVERFLOW
from tensorsan._trace.values import NAN, NEGINF, POSINF, UNCOUNTED

_MOST_REMEMBERED = 32
# The low bits of a census's signs are about its non-finite values, and the high ones about large finite ones.
_NON_FINITE = bytes(signs & 15 for signs in range(256))
_LARGE = bytes(signs & ~15 for signs in range(256))
_NO_MASK = bytes(signs & (NAN | POSINF) for signs in range(256))

Event = Callable[["Replay"], None]
"""Emits what is no op, such as an optimizer's step."""
_Left = dict[TensorValue, tuple[TensorValue, TensorValue]]
"""For each stand-in of a non-finite value: the value in the capture, and in a replay."""


class Script(NamedTuple):
    """What a graph does. Its values have no counts, and its steps count from zero."""

    device: int
    obstacle: str | None
    """Why it has no censuses."""
    entries: list[PendingOp | Event]
    every_time: list[Event]
    """The entries that a healthy replay has too."""
    pages: list[Page]
    rows: dict[TensorValue, tuple[int, int]]
    inputs: list[Input]
    """Those that the graph also writes come first."""
    outputs: list[Output]
    steps: int
    backward_passes: int


class Graph:
    def __init__(self, script: Script, pool: object) -> None:
        self.script, self.pool = script, pool
        self.positions = {each.value: position for position, each in enumerate(script.inputs)}
        self.rewritten = sum(each.is_written for each in script.inputs)
        self.last = _Results(script)
        self.judged: dict[Hashable, _Left] = {}
        """What the replays with each kind of non-finite values have left."""
        self.large = 0
        """A bit for each sign of a large value that any replay has shown."""
        self._left: _Left = {}
        for output in script.outputs:
            output.counts_of = self.last.finite_counts

    def leave(self, left: _Left) -> None:
        for stand_in in self._left.keys() - left.keys():
            leave(stand_in, None)
        for stand_in, (_, value) in left.items():
            leave(stand_in, value)
        self._left = left


class _Results:
    def __init__(self, script: Script) -> None:
        self._pages, self._rows = script.pages, script.rows
        self.data: list[bytes] = []

    def counts(self, value: TensorValue) -> Counts | None:
        if not self.data or (row := self._rows.get(value)) is None:
            return None
        return self._pages[row[0]].censuses.counts(self.data[row[0]], row[1])

    def finite_counts(self, value: TensorValue) -> Counts:
        counts = self.counts(value.source or value)
        return UNCOUNTED if counts is None or counts.bad else counts

    def signs(self) -> list[bytes]:
        pairs = zip(self._pages, self.data, strict=True)
        return [page.censuses.signs(data, VARIANCE_OVERFLOW) for page, data in pairs]

    def damage(self, signs: list[bytes]) -> list[tuple[int, int, int]]:
        """How many NaNs and +Infs each tensor holds, and where."""
        found = (
            page.censuses.counts(data, row)
            for page, data, each in zip(self._pages, self.data, signs, strict=True)
            for row, sign in enumerate(each.translate(_NO_MASK))
            if sign
        )
        return [(counts.nan, counts.posinf, counts.first_bad) for counts in found]


class Replay(PendingOp):
    """Stands in the queue for all the ops of one replay."""

    is_many = True

    def __init__(
        self,
        graph: Graph,
        pending: Pending,
        owner: object,
        at: At,
        passes: int,
        sources: list[Source],
        downloads: list[Download],
    ) -> None:
        super().__init__("CUDA graph", RECOUNT, *at, ())
        self.pending, self.results = pending, _Results(graph.script)
        self.is_unfolded = False
        self.passes = passes
        """The backward passes before it."""
        self._graph, self._owner, self._sources, self._downloads = graph, owner, sources, downloads
        self._values: dict[TensorValue, TensorValue] = {}
        self._bad_inputs: tuple[tuple[int, int, object], ...] | None = None

    def is_ready(self, wait: bool) -> bool:
        """All that comes before it has been emitted, so its inputs can be looked at while the GPU works."""
        if self._bad_inputs is None:
            self._bad_inputs = self._find_bad_inputs()
        self.results.data = [data for each in self._downloads if (data := each.take(wait=wait)) is not None]
        return len(self.results.data) == len(self._downloads)

    def at(self, place: Place, when: When) -> At:
        ignored = getattr(place, "ignored", place) if self.place.deliberate else place
        return ignored, _in_replay(when, self.when.step)

    def value(self, captured: TensorValue) -> TensorValue:
        """What a value of the capture is in this replay. One without a census is counted when its op is emitted."""
        if captured.counted:
            return captured
        if (value := self._values.get(captured)) is None:
            if (position := self._graph.positions.get(captured)) is not None:
                value = self._input(captured, self._sources[position])
            else:
                value = like(captured, self._owner)
                if (counts := self.results.counts(captured)) is not None:
                    value.settle(counts)
            self._values[captured] = value
        return value

    def unfold(self) -> None:
        graph = self._graph
        signs = self.results.signs()
        together = b"".join(signs)
        large = int.from_bytes(together.translate(_LARGE)) & ~graph.large
        graph.large |= large
        kind = self._kind(together.translate(_NON_FINITE), signs)
        left = {} if kind is None else graph.judged.pop(kind, None)
        if left is None or large:
            left = self._emit_ops()
        else:
            for stand_in, (captured, value) in left.items():
                left[stand_in] = captured, self._with_new_counts(captured, value)
            for event in graph.script.every_time:
                event(self)
        if kind is not None:
            graph.judged[kind] = left
            if len(graph.judged) > _MOST_REMEMBERED:
                del graph.judged[next(iter(graph.judged))]
        graph.leave(left)
        graph.last.data = self.results.data

    def _kind(self, non_finite: bytes, signs: list[bytes]) -> Hashable | None:
        """Equal for replays that get the same verdict, and None if all is finite. The size of a mask is no matter."""
        inputs = self._bad_inputs or ()
        if not inputs and non_finite.count(0) == len(non_finite):
            return None
        kind = non_finite, inputs, self.place.deliberate
        only_masks = non_finite.translate(_NO_MASK).count(0) == len(non_finite)
        if only_masks and all(kinds == NEGINF for _, kinds, _ in inputs):
            return kind
        return kind, hash(tuple(self.results.damage(signs))), self.when.step

    def _find_bad_inputs(self) -> tuple[tuple[int, int, object], ...]:
        found = []
        for position, source in enumerate(self._sources if self.pending.non_finite else ()):
            for held in source.stand_ins if isinstance(source, Output) else source:
                if not held.finite and (value := held if held.counted else held.source or held).bad:
                    # A graph makes a new value of its own state at each replay, as a program does of a mask.
                    renewed = value.kinds == NEGINF or position < self._graph.rewritten
                    found.append((position, value.kinds, value.place if renewed else value))
        return tuple(found)

    def _emit_ops(self) -> _Left:
        self.is_unfolded = True
        for entry in self._graph.script.entries:
            if isinstance(entry, PendingOp):
                self.pending.emit(self._op(entry))
            else:
                entry(self)
        left: _Left = {}
        for output in self._graph.script.outputs:
            for _, captured, stand_in in output.marks:
                if (value := self.value(captured)).counted and value.suspect:
                    # Rows of padding are meant to stay unread.
                    value.used |= value.census().is_bad_only_at_the_end
                    left[stand_in] = captured, value
        return left

    def _op(self, captured: PendingOp) -> PendingOp:
        op = copy.copy(captured)
        op.place, op.when = self.at(captured.place, captured.when)
        op.inputs, op.outputs = list(map(self.value, captured.inputs)), list(map(self.value, captured.outputs))
        if writer := captured.writer:
            place, when = self.at(writer.place, writer.when)
            op.writer = writer._replace(place=place, when=when, inputs=tuple(map(self.value, writer.inputs)))
        return op

    def _input(self, captured: TensorValue, source: Source) -> TensorValue:
        held = source.values() if isinstance(source, Output) else source
        values = [each for each in resolved(held) if each.format is captured.format]
        if len(values) == 1 and values[0].size == captured.size:
            return values[0]
        return self._recounted(like(captured, self._owner), values)

    def _with_new_counts(self, captured: TensorValue, old: TensorValue) -> TensorValue:
        counts = self.results.counts(captured.source or captured)
        if counts is None or counts.bad == old.bad or (captured.source and captured.source.shape != captured.shape):
            return old
        return self._recounted(like(old, self._owner).settle(counts), [old])

    def _recounted(self, value: TensorValue, records: Sequence[TensorValue]) -> TensorValue:
        self.pending.emit(PendingOp("", RECOUNT, self.place, self.when, records, [value]))
        return value


@functools.lru_cache(maxsize=64)
def _in_replay(when: When, first_step: int) -> When:
    return when._replace(step=first_step + when.step, replayed=True)
