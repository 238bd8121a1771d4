"""One call of a JAX program in a session with the blame, from its arguments to its report."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tensorsan._analyses.blame.jax_blame import JaxBlame
from tensorsan._frontends.jax.frontend import JaxFrontend
from tensorsan._report import Report
from tensorsan._trace.jax_records import FailedStep
from tensorsan._trace.places import When
from tensorsan._trace.records import End, Program
from tensorsan._trace.session import Session
from tensorsan._trace.tape_file import TapeWriter
from tensorsan._trace.values import Value


class JaxTracer:
    """`step` numbers the call, if it is the replay of a step that failed."""

    def __init__(self, ignore: Iterable[str] = (), step: int | None = None) -> None:
        self._step = step
        self._blame = JaxBlame(ignore)
        self._session = Session(self._blame, tape=TapeWriter.if_asked(frontend="jax", ignore=ignore))
        self.frontend = JaxFrontend(self._session, step, self._check_failed)

    @property
    def traced(self) -> bool:
        return self.frontend.traced

    def report(self) -> Report:
        session, frontend = self._session, self.frontend
        if self._step is not None:
            session.emit(FailedStep(When("forward", self._step)))
        session.emit(End(failed=frontend.failed, has_optimizer=frontend.trains))
        session.emit(Program(has_optimizer=self._step is not None))
        return session.report()

    def _check_failed(self, value: Value, raise_at_flush: Callable[[], None]) -> None:
        """A check in compiled code raises at the next flush, unless the report already has the fault."""
        if not self._blame.has_reported(value):
            raise_at_flush()
