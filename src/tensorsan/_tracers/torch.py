"""One trace of a PyTorch program in a session with the blame, from start to report."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from tensorsan._analyses.blame.analysis import Blame
from tensorsan._analyses.blame.origin_calls import BlameWithCalls
from tensorsan._analyses.health import Health, stops_run
from tensorsan._analyses.peaks import PeakHistory
from tensorsan._frontends.numpy import frontend as numpy_frontend
from tensorsan._frontends.numpy.entry_points import mark_entry_points
from tensorsan._frontends.saved_files import SavedFiles
from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.frontend import TorchFrontend
from tensorsan._frontends.torch.storages import FIRST_USE
from tensorsan._report import Finding, Report, Values
from tensorsan._trace.inspector import SavedCall
from tensorsan._trace.options import TraceOptions
from tensorsan._trace.records import End, Program
from tensorsan._trace.session import Session
from tensorsan._trace.tape_file import TapeWriter
from tensorsan._tracers.findings import word_findings

Curve = Iterable[tuple[int, float]]


def stopping(report: Report) -> tuple[Finding, ...]:
    """The findings for which a program is stopped. That it does not learn is no reason to."""
    return tuple(filter(stops_run, report.findings))


class Tracer:
    """`on_finding` is called inside the program, and may raise.

    With `on_stall`, the health of training is judged too. It gets the findings that are no reason to stop.
    """

    def __init__(
        self,
        options: TraceOptions,
        on_finding: Callable[[Report], None] | None = None,
        *,
        on_stall: Callable[[Sequence[Finding]], None] | None = None,
        keep_calls: bool = False,
    ) -> None:
        self._options, self._on_finding, self._on_stall = options, on_finding, on_stall
        self._blame = (BlameWithCalls if keep_calls else Blame)(options.ignore, keep_going=options.keep_going)
        tape = TapeWriter.if_asked(frontend="torch", ignore=options.ignore, keep_going=options.keep_going)
        self._health = Health(options.ignore)
        self.session = Session(self._blame, PeakHistory(), self._health, tape=tape)
        self.session.deliver = self._deliver
        self.frontend = TorchFrontend(self.session, options)
        if on_stall:
            self.frontend.training.measure_health(self._health.is_due)
        self._saved_files = SavedFiles()
        self._end_numpy_watch: Callable[[], object] = lambda: None
        self._numbered: bool | None = None
        """Whether there are optimizer steps to number, if a guard has said so."""

    @property
    def traced(self) -> bool:
        return self.frontend.recorder.traced

    @property
    def steps(self) -> int:
        return self.frontend.training.steps

    def call_on_note(self, listener: Callable[[], None]) -> None:
        """After each new warning, suppressed place or unchecked part."""
        self._blame.ledger.on_note = self.session.on_gap = listener

    def start(self) -> None:
        self.frontend.start()
        mark_entry_points(private.uncompiled)
        self._end_numpy_watch = numpy_frontend.watch()

    def stop(self, *, failed: bool = False) -> Report:
        """`failed` says that the traced code ended with an error."""

        def end() -> None:
            # Looking for an optimizer walks the heap, and only an open test needs the answer.
            self.session.emit(End(self.steps, failed, bool(self._blame.tests.open) and self._trains()))

        if not self.frontend.recorder.stopped:
            self.frontend.stop(end)
            self._end_numpy_watch()
            self._word_findings()
            self._tell_of_health()
        return self.report()

    def report(self) -> Report:
        with self.session.lock:
            report = self._saved_files.add_to(self.session.report(), self._blame.findings)
            return dataclasses.replace(report, findings=tuple(map(self._mind_late_start, report.findings)))

    def origin_call(self, position: int) -> SavedCall | None:
        """With `keep_calls`: the op and the operands of the origin of one of the report's findings."""
        return self._blame.calls[position] if isinstance(self._blame, BlameWithCalls) else None

    def settled_report(self) -> Report:
        """The report, once the devices have caught up."""
        if self.frontend.recorder.records():
            self.frontend.settle()
            if health := self.frontend.training.health:
                with self.session.lock:
                    health.collect(wait=True)
            self._word_findings()
        return self.report()

    def has_exported(self, values: Values) -> bool:
        return self._blame.has_exported(values)

    def findings_if_failed(self) -> tuple[Finding, ...]:
        """What the program caught last with a test of its own. Only its exit status tells what came of that."""
        session, blame = self.session, self._blame
        with session.record_tracer_errors("the program's last tests"), session.lock, private.no_torch_function():
            return tuple(blame.finding(symptom, self._program()) for symptom in blame.tests.last())
        return ()

    def resume(self, step: int | None, losses: Curve, weights: Curve) -> None:
        """What follows is one step of a run that a guard has watched so far."""
        self._numbered = step is not None
        self.frontend.training.resume(step or 0)
        for history, curve in ((self._blame.ledger.losses, losses), (self._blame.ledger.weights, weights)):
            for point in curve:
                history.add(*point)

    def _deliver(self) -> None:
        if is_blamed := self._word_findings():
            with self.session.record_tracer_errors("the file that was being saved"):
                self._saved_files.add(self._blame.findings[-1])
        if (self._tell_of_health() or is_blamed) and self._on_finding:
            with self.frontend.recorder.paused():
                self._on_finding(self.report())

    def _tell_of_health(self) -> bool:
        """Returns whether it has newly found that the weights are being harmed."""
        if not (self._health.has_news and self._on_stall):
            return False
        with self.session.lock:
            news, self.session.has_news = self._health.news(), self._blame.has_news
            reported = self.report().findings
        with self.frontend.recorder.paused():
            self._on_stall([each for each in news.findings if each in reported and not stops_run(each)])
        return news.harmful

    def _word_findings(self) -> bool:
        with private.no_torch_function():
            return word_findings(self.session, self._blame, self._program)

    def _program(self) -> Program:
        program = self.frontend.training.program()
        return program if self._numbered is None else dataclasses.replace(program, has_optimizer=self._numbered)

    def _trains(self) -> bool:
        return self.frontend.training.trains() if self._numbered is None else self._numbered

    def _mind_late_start(self, finding: Finding) -> Finding:
        first = self._options.from_step
        if first <= 0 or finding.origin.op != FIRST_USE:
            return finding
        fix = f"It was there when tracing began at step {first}. Run again with a smaller --from-step."
        return dataclasses.replace(finding, fix=fix)
