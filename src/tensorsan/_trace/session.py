"""Hands the records of one run to its analyses, in order, and keeps the account of what was not seen."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from tensorsan._report import Report, Unchecked
from tensorsan._report.model import TRACER_FAILED
from tensorsan._trace import interests
from tensorsan._trace.ops import Rule
from tensorsan._trace.records import Forked, Gap, Record
from tensorsan._trace.tape_file import TapeWriter
from tensorsan._trace.values import Value

_MOST_GAPS = 1000


class Analysis:
    """Takes records, owns whatever it concludes from them, and adds that to the report."""

    inspects_every_op = False
    """Whether it wants every op, each with an inspector. That takes a wait for the GPU after each."""
    has_news = False
    """Whether it has found something that the program should be stopped for."""
    wants_reads = False
    """Whether it now needs to be told when the program reads a finite number."""

    def interests_in(self, rule: Rule) -> int:
        """The conditions of `interests.py` under which it needs such an op although all its values are finite."""
        return 0

    def follows(self, value: Value) -> bool:
        """Whether it needs every op and every use of a result that it has just seen, even if that is finite."""
        return False

    def take(self, record: Record) -> None:
        raise NotImplementedError

    def pack(self, value: Value) -> bytes:
        """What it knows of a value that is being sent to another process."""
        return b""

    def add_to(self, report: Report) -> Report:
        return report


class Session:
    """A frontend with several threads holds `lock` while it emits."""

    def __init__(self, *analyses: Analysis, tape: TapeWriter | None = None) -> None:
        self.lock = threading.RLock()
        self.inspects_every_op = any(analysis.inspects_every_op for analysis in analyses)
        self.has_news = self.wants_reads = False
        self.deliver: Callable[[], None] = lambda: None
        self.on_gap: Callable[[], None] = lambda: None
        self._analyses, self._tape = analyses, tape
        self._unchecked: dict[Unchecked, None] = {}

    def wants(self, rule: Rule, inputs: Sequence[Value], outputs: Sequence[Value], scalars: Sequence[float]) -> bool:
        """A frontend may leave out an op whose values are all finite, unless this says that it is wanted."""
        return self.inspects_every_op or interests.holds(self.interests_in(rule), inputs, outputs, scalars)

    def interests_in(self, rule: Rule) -> int:
        found = 0
        for analysis in self._analyses:
            found |= analysis.interests_in(rule)
        return found

    def follows(self, value: Value) -> bool:
        return any(analysis.follows(value) for analysis in self._analyses)

    def emit(self, record: Record) -> None:
        if self._tape is None:
            self._hand_out(record)
        else:
            with self._tape.writing(record) as watched:
                self._hand_out(watched)

    def deliver_news(self) -> None:
        """A frontend calls this wherever an error may be raised into the program."""
        if self.has_news:
            self.deliver()

    def pack(self, value: Value) -> tuple[bytes, ...]:
        """For a `Received` record in another process. A frontend carries it there unread."""
        return tuple(filter(None, (analysis.pack(value) for analysis in self._analyses)))

    def leave_unchecked(self, what: str, why: str) -> None:
        if Unchecked(what, why) not in self._unchecked:
            self.emit(Gap(what, why))

    def give_up(self, what: str, error: Exception) -> None:
        """A fault of the tracer's own goes into the report, and never reaches the program."""
        self.leave_unchecked(what, f"{TRACER_FAILED}: {type(error).__name__}: {error}")

    @contextlib.contextmanager
    def record_tracer_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.give_up(what, error)

    def forked(self) -> None:
        """Another thread may have held the lock."""
        self.lock = threading.RLock()
        self.emit(Forked())

    def report(self) -> Report:
        with self.lock:
            report = Report(unchecked=tuple(self._unchecked))
            for analysis in self._analyses:
                report = analysis.add_to(report)
            if self._tape is not None:
                self._tape.write_report(report)
            return report

    def _hand_out(self, record: Record) -> None:
        if isinstance(record, Gap) and len(self._unchecked) < _MOST_GAPS:
            self._unchecked[Unchecked(record.what, record.why)] = None
            self.on_gap()
        elif isinstance(record, Forked):
            self._unchecked.clear()
        try:
            for analysis in self._analyses:
                analysis.take(record)
        finally:
            self.has_news = any(analysis.has_news for analysis in self._analyses)
            self.wants_reads = any(analysis.wants_reads for analysis in self._analyses)
