"""Inside one process of the program: runs the tracer and keeps that process's part of the report up to date."""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from tensorsan._analyses.blame.entries import with_entry
from tensorsan._api.exit_handlers import call_before_exit
from tensorsan._frontends.saved_files import is_computing
from tensorsan._launch.mailbox import STOP_STATUS, Mailbox
from tensorsan._launch.process_report import Part, PartFile, new_part, read_settings
from tensorsan._log import log
from tensorsan._patching import wrap
from tensorsan._render import headline, printable
from tensorsan._report import Finding, Report
from tensorsan._saves import SaveWatch
from tensorsan._streams import print_to_stderr
from tensorsan._tracers.frameworks import Tracers, stopping
from tensorsan.status import Explanation


def start(folder: str) -> None:
    """The process has loaded PyTorch."""
    mailbox = Mailbox(folder)
    if (guard := read_settings(mailbox).guard) is None:
        _agent(folder).trace_torch()
    else:
        from tensorsan._launch.guard_agent import GuardAgent

        GuardAgent(mailbox, guard).start()


def start_jax(folder: str) -> None:
    _agent(folder).trace_jax()


@functools.cache
def _agent(folder: str) -> Agent:
    agent = Agent(folder)
    agent.start()
    return agent


class Agent:
    _part: Part

    def __init__(self, folder: str) -> None:
        self._mailbox = Mailbox(folder)
        self._settings = read_settings(self._mailbox)
        self._tracer = Tracers(self._settings.trace, self._on_finding, self._on_stall)

    def start(self) -> None:
        self._open_part()
        # Handlers run last in, first out, so the program's own are still traced.
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._after_fork)
        call_before_exit(self._finish)
        # These two leave without running exit handlers as well.
        wrap(os, "execv", self._handing_over)
        wrap(os, "execve", self._handing_over)
        wrap(ForkingPickler, "dumps", self._saving_after)

    def trace_torch(self) -> None:
        from tensorsan._frontends.torch import failures

        frontend = self._tracer.start_torch().frontend
        if self._settings.steps:
            frontend.end_after(self._settings.steps)
        failures.listeners.append(self._on_gpu_error)
        if earlier := self._earlier_threads():
            with self._lock:
                self._part = replace(self._part, earlier_threads=earlier)
                self._file.write(self._part)

    def trace_jax(self) -> None:
        # If PyTorch came first, JAX's own exit handler closes its devices before `_finish` runs.
        atexit.register(self._tracer.start_jax().settle)

    def _earlier_threads(self) -> tuple[str, ...]:
        # The native hook lists only those that compute.
        torch = self._tracer.torch
        threads = () if torch is None or torch.frontend.hook else threading.enumerate()
        return tuple(thread.name for thread in threads if thread is not threading.current_thread())

    def _open_part(self) -> None:
        """Write a part at once, so that the process is missed if it is killed."""
        self._lock = threading.RLock()
        self._file = PartFile(self._mailbox)
        self._part = replace(new_part(), earlier_threads=self._earlier_threads())
        self._file.write(self._part)
        log.debug("tracing process %d (%s)", os.getpid(), self._part.program)

    def _after_fork(self) -> None:
        # `subprocess` runs fork handlers for the sake of `preexec_fn`, in a child that goes on to exec from C.
        forker = sys._getframe().f_back
        if forker is None or forker.f_globals.get("__name__") != "subprocess":
            self._open_part()

    def _on_stall(self, findings: Sequence[Finding]) -> None:
        self._save(self._tracer.report())
        self._mailbox.announce_finding()
        # The end may be hours away. With --keep-going the launcher says this.
        for finding in () if self._settings.trace.keep_going else findings:
            print_to_stderr(f"tensorsan: {printable(headline(finding))}; going on")

    def _on_finding(self, report: Report) -> None:
        self._save(report)
        self._mailbox.announce_finding()
        go_on = self._settings.trace.keep_going
        if self._settings.pdb:
            from tensorsan._launch.debugger import debug

            go_on &= debug(stopping(report)[-1], self._mailbox)
        if not go_on:
            saves = SaveWatch()
            stop = functools.partial(self._stop_program, saves)
            saves.stop_after_save(sys._getframe(), stop, computing=is_computing(stopping(report)[-1]))
            if threading.current_thread() is not threading.main_thread():
                # The stop was put off. This thread may end or go idle before the save does, if the save is another's.
                self._mailbox.request_stop()

    def _on_gpu_error(self, statuses: tuple[Explanation, ...]) -> None:
        # At once, since a destructor that meets the same error aborts the process.
        with self._lock:
            if not any(status.sticky for status in self._part.statuses):
                self._part = replace(self._part, statuses=statuses)
                self._file.write(self._part)

    def _stop_program(self, saves: SaveWatch) -> None:
        # The report can now name the file that was saved.
        self._save(self._tracer.report())
        saving = saves.in_process()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main:
            self._mailbox.answer(saving=saving)
        self._mailbox.request_stop()
        if saving and not is_main:
            # Another thread's save may be waiting for this one. The launcher will stop the main thread.
            return
        parent = multiprocessing.parent_process()
        is_worker = multiprocessing.current_process().daemon
        if parent and parent.pid and is_worker:
            # A DataLoader answers a failed worker with an error of its own, even in the midst of a `finally`.
            os.kill(parent.pid, signal.SIGURG)
        self._mailbox.wait_until_all_have_saved()
        raise SystemExit(0 if is_worker else STOP_STATUS)

    def _finish(self) -> None:
        # A fork made in C runs no fork handler, and its child must not close its parent's part.
        if self._part.pid == os.getpid():
            self._save(self._tracer.stop(), finished=True)

    def _save(self, report: Report, *, finished: bool = False) -> None:
        with self._lock:
            # Another thread may have saved a later report between the making of this one and now.
            if len(report.findings) < len(self._part.report.findings):
                report = self._part.report
            tracer = self._tracer
            part = replace(self._part, report=report, traced=tracer.traced, steps=tracer.steps, finished=finished)
            project = self._settings.trace.ignore.project
            caught = tuple(with_entry(each, project) for each in tracer.findings_if_failed()) if finished else ()
            part = replace(part, ran_model=tracer.ran_model, findings_if_failed=caught)
            if part != self._part:
                self._part = part
                self._file.write(self._part)

    def _handing_over(self, execute: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        @functools.wraps(execute)
        def save_and_execute(*args: Any, **kwargs: Any) -> NoReturn:
            # The tracer is left running, since an exec may fail and the program go on.
            self._save(self._tracer.report_with_jax_settled(), finished=True)
            try:
                execute(*args, **kwargs)
            finally:
                self._save(self._tracer.report())

        # Pickle finds a function by its module and name, and `posix` still has the original.
        save_and_execute.__module__ = "os"
        return save_and_execute

    def _saving_after(self, dumps: Callable[..., Any]) -> Callable[..., Any]:
        """A daemonic worker is terminated without notice, so it saves its part before each result that it sends."""

        @functools.wraps(dumps)
        def dump_and_save(*args: Any, **kwargs: Any) -> Any:
            message = dumps(*args, **kwargs)
            if multiprocessing.current_process().daemon and not self._part.finished:
                self._save(self._tracer.report_with_jax_settled())
            return message

        return dump_and_save
