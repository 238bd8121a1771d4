"""One trace of a JAX program in a session with the blame, from start to report."""

from __future__ import annotations

import threading
from collections.abc import Callable

from tensorsan._analyses.blame.jax_program import JaxProgramBlame
from tensorsan._frontends.jax.program.frontend import ProgramFrontend
from tensorsan._frontends.numpy import frontend as numpy_frontend
from tensorsan._frontends.saved_files import SavedFiles
from tensorsan._report import Finding, Report, Values
from tensorsan._trace.options import TraceOptions
from tensorsan._trace.records import Program
from tensorsan._trace.session import Session
from tensorsan._tracers.findings import word_findings


class JaxProgramTracer:
    """`on_finding` is called inside the program, and may raise. `on_note` is for a finding that cannot stop it yet."""

    def __init__(self, options: TraceOptions, on_finding: Callable[[], None], on_note: Callable[[], None]) -> None:
        self._on_finding, self._on_note = on_finding, on_note
        self._blame = JaxProgramBlame(options.ignore, keep_going=options.keep_going)
        self.session = Session(self._blame)
        self.frontend = ProgramFrontend(self.session, options, self._blame)
        self.frontend.on_news = self._deliver
        self._saved_files = SavedFiles()
        self._end_numpy_watch: Callable[[], object] = lambda: None
        self._is_untold = False

    @property
    def traced(self) -> bool:
        return self.frontend.traced

    @property
    def steps(self) -> int:
        return self.frontend.counter.passes

    @property
    def ran_model(self) -> bool:
        return self.steps > 0 or self.frontend.counter.ran_layers

    def in_own_thread(self) -> bool:
        return threading.get_ident() == self.frontend.thread

    def call_on_note(self, listener: Callable[[], None]) -> None:
        self._blame.ledger.on_note = self.session.on_gap = listener

    def start(self) -> None:
        self.frontend.start()
        self._end_numpy_watch = numpy_frontend.watch()

    def stop(self, *, failed: bool = False) -> None:
        if not self.frontend.stopped:
            self.frontend.stop(failed=failed)
            self._end_numpy_watch()
            self._word_findings()

    def settle(self) -> None:
        if not self.frontend.stopped:
            self.frontend.settle()
            self._word_findings()

    def report(self) -> Report:
        with self.session.lock:
            return self._saved_files.add_to(self.session.report(), self._blame.findings)

    def has_exported(self, values: Values) -> bool:
        return self._blame.has_exported(values)

    def findings_if_failed(self) -> tuple[Finding, ...]:
        """What the program caught last with a test of its own. Only its exit status tells what came of that."""
        with self.session.record_tracer_errors("the program's last tests"), self.session.lock:
            return tuple(self._blame.finding(symptom, self._program()) for symptom in self._blame.tests.last())
        return ()

    def _deliver(self, can_raise: bool) -> None:
        if self._word_findings():
            self._is_untold = True
            with self.session.record_tracer_errors("the file that was being saved"):
                self._saved_files.add(self._blame.findings[-1])
            if not can_raise:
                self._on_note()
        if can_raise and self._is_untold:
            self._is_untold = False
            self._on_finding()

    def _word_findings(self) -> bool:
        return word_findings(self.session, self._blame, self._program)

    def _program(self) -> Program:
        return Program(has_optimizer=self.steps > 0)
