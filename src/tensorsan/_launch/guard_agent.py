"""Inside one process of the program under `run --guard`: guards its training, and keeps its part of the report."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorsan._api.exit_handlers import call_before_exit
from tensorsan._guard import machine
from tensorsan._guard.options import GuardEvent, Options
from tensorsan._guard.torch.automatic import AutomaticGuard
from tensorsan._guard.torch.guard import finish_all
from tensorsan._launch.mailbox import Mailbox
from tensorsan._launch.process_report import GuardSettings, PartFile, new_part
from tensorsan._patching import wrap
from tensorsan._render import headline, plain_text
from tensorsan._report import Note, NumericsError, Report
from tensorsan._report.merging import merge_reports
from tensorsan._streams import print_to_stderr

_MOST_STEPS_NAMED = 20


class GuardAgent:
    def __init__(self, mailbox: Mailbox, settings: GuardSettings) -> None:
        self._mailbox = mailbox
        dump = None if settings.dump is None else Path(settings.dump)
        self._options = Options(settings.on_fault, settings.max_skips, dump, settings.spikes)
        self._open_part()

    def start(self) -> None:
        machine.observers.append(self._on_event)
        AutomaticGuard(self._options, self._on_optimizer).start()
        os.register_at_fork(after_in_child=self._open_part)
        atexit.register(self._finish)
        call_before_exit(self._finish)
        wrap(sys, "excepthook", self._leaving_findings_to_the_launcher)
        self._write()

    def _open_part(self) -> None:
        """A process with no optimizer, such as a data loader's worker, has nothing to finish."""
        self._lock = threading.RLock()
        self._file, self._part = PartFile(self._mailbox), replace(new_part(), finished=True, guarded=True)
        self._skipped: list[int] = []
        self._last_report: list[Report] = []

    def _on_optimizer(self) -> None:
        with self._lock:
            if self._part.finished:
                self._part = replace(self._part, finished=False)
                self._write()

    def _on_event(self, event: GuardEvent) -> None:
        if (report := event.report) is None:
            return
        self._last_report[:] = [report]
        if event.kind == "spike" and not event.skipped:
            notes = (Note(headline(each), each.origin.file, each.origin.line) for each in report.findings)
            report = Report(warnings=tuple(notes))
        with self._lock:
            merged = merge_reports([self._part.report, report])
            # The same fault may come thousands of times, each with a note of its dump.
            if not report.findings or len(merged.findings) > len(self._part.report.findings):
                self._part = replace(self._part, report=merged)
            self._skipped += [event.step] * event.skipped
            self._write()
        if report.findings:
            self._mailbox.announce_finding()

    def _finish(self) -> None:
        # A fork made in C runs no fork handler, and its child must not close its parent's part.
        if self._part.pid == os.getpid() and not self._part.finished:
            finish_all()
            with self._lock:
                self._part = replace(self._part, finished=True)
                self._write()

    def _write(self) -> None:
        report, steps = self._part.report, machine.Machine.steps_in_process
        report = replace(report, warnings=(*self._skipped_note(), *report.warnings))
        self._file.write(replace(self._part, report=report, steps=steps, traced=steps > 0, ran_model=steps > 0))

    def _skipped_note(self) -> tuple[Note, ...]:
        """Faults of one origin are one finding, so this says how many there were."""
        steps = ", ".join(map(str, self._skipped[:_MOST_STEPS_NAMED]))
        more = f" and {len(self._skipped) - _MOST_STEPS_NAMED:,} more" if len(self._skipped) > _MOST_STEPS_NAMED else ""
        return (Note(f"the guard skipped step{'s' * (len(self._skipped) > 1)} {steps}{more}"),) if steps else ()

    def _leaving_findings_to_the_launcher(self, original: Callable[..., None]) -> Callable[..., None]:
        def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
            if not (isinstance(error, NumericsError) and error.report in self._last_report):
                original(kind, error, traceback)
            # What follows the report is why the guard did not skip the step.
            elif reason := str(error).removeprefix(plain_text(error.report)).strip():
                print_to_stderr(f"tensorsan: {reason}")

        return excepthook
