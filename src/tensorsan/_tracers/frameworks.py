"""The tracers of one process or block, one for each framework that it loads, with one report."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tensorsan._analyses.health import stops_run
from tensorsan._report import Finding, Report
from tensorsan._report.merging import merge_reports
from tensorsan._trace.options import TraceOptions

if TYPE_CHECKING:
    from tensorsan._tracers.jax_program import JaxProgramTracer
    from tensorsan._tracers.torch import Tracer


def stopping(report: Report) -> tuple[Finding, ...]:
    """The findings for which a program is stopped. That it does not learn is no reason to."""
    return tuple(filter(stops_run, report.findings))


def _without_imports(report: Report, other: Tracer | JaxProgramTracer) -> Report:
    """A bad input that came from the other framework has its finding there, at its true origin."""
    own = (
        each
        for each in report.findings
        if not (each.cause == "bad_input" and each.values and other.has_exported(each.values))
    )
    return dataclasses.replace(report, findings=tuple(own))


class Tracers:
    """`on_finding` is called inside the program, and may raise. `on_stall` gets the findings that do not stop it."""

    def __init__(
        self, options: TraceOptions, on_finding: Callable[[Report], None], on_stall: Callable[[Sequence[Finding]], None]
    ) -> None:
        self._options, self._on_finding, self._on_stall = options, on_finding, on_stall
        self.torch: Tracer | None = None
        self.jax: JaxProgramTracer | None = None

    def start_torch(self) -> Tracer:
        from tensorsan._tracers.torch import Tracer

        tracer = Tracer(self._options, lambda _: self._on_finding(self.report()), on_stall=self._on_stall)
        tracer.start()
        self.torch = tracer
        return tracer

    def start_jax(self) -> JaxProgramTracer:
        from tensorsan._tracers.jax_program import JaxProgramTracer

        tracer = JaxProgramTracer(self._options, lambda: self._on_finding(self.report()), lambda: self._on_stall(()))
        tracer.start()
        self.jax = tracer
        return tracer

    @property
    def traced(self) -> bool:
        return any(tracer.traced for tracer in self._started())

    @property
    def steps(self) -> int:
        return max((tracer.steps for tracer in self._started()), default=0)

    @property
    def ran_model(self) -> bool:
        return bool((self.torch and self.torch.frontend.ran_model) or (self.jax and self.jax.ran_model))

    def in_own_thread(self) -> bool:
        """Whether an error raised here reaches the code that started the trace."""
        return self.torch.frontend.in_own_thread() if self.torch else bool(self.jax and self.jax.in_own_thread())

    def stop(self, *, failed: bool = False) -> Report:
        reports = []
        try:
            if self.jax:
                self.jax.stop(failed=failed)
        finally:
            if self.torch:
                reports.append(self.torch.stop(failed=failed))
        return self._with_jax(reports)

    def report(self) -> Report:
        return self._with_jax([self.torch.report()] if self.torch else [])

    def report_with_jax_settled(self) -> Report:
        """For a process that may end without notice. JAX's calls are judged late on every device."""
        if self.jax:
            self.jax.settle()
        return self.report()

    def settled_report(self) -> Report:
        """The report, once the devices have caught up."""
        if self.jax:
            self.jax.settle()
        return self._with_jax([self.torch.settled_report()] if self.torch else [])

    def findings_if_failed(self) -> tuple[Finding, ...]:
        return tuple(finding for tracer in self._started() for finding in tracer.findings_if_failed())

    def _started(self) -> list[Tracer | JaxProgramTracer]:
        return [tracer for tracer in (self.torch, self.jax) if tracer]

    def _with_jax(self, reports: list[Report]) -> Report:
        if self.jax and (report := self.jax.report()) != Report():
            if self.torch and reports:
                reports, report = [_without_imports(reports[0], self.jax)], _without_imports(report, self.torch)
            reports.append(report)
        return reports[0] if len(reports) == 1 else merge_reports(reports)
