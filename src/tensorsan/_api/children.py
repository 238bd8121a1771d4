"""Carries a `ts.trace` into the processes that its block starts, and their reports back, by a temporary folder."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import Any

from tensorsan._api.exit_handlers import call_before_exit
from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.patches import Patch, Patches, Watch
from tensorsan._frontends.torch.recorder import Recorder, current_recorder
from tensorsan._patching import replace
from tensorsan._report import Report
from tensorsan._report.atomic import write_atomically
from tensorsan._report.codec import decode, encode
from tensorsan._tracers.frameworks import Tracers

TraceInChild = Callable[[str], contextlib.AbstractContextManager[object]]
"""Makes a spawned child's trace from the folder. It can be pickled."""

_OLDER = "they were started outside the trace; start them inside it, or use `tensorsan run`"

_following: dict[Recorder, Children] = {}


class Children:
    """A child is given its parent's `folder`."""

    def __init__(self, tracers: Tracers, trace_in_child: TraceInChild, folder: str | None = None) -> None:
        assert tracers.torch is not None
        self._tracers, self._tracer, self._trace_in_child, self._folder = tracers, tracers.torch, trace_in_child, folder
        self._is_child = folder is not None
        self._reports: list[Report] = []
        self._started: weakref.WeakSet[BaseProcess] = weakref.WeakSet()

    def follow(self) -> None:
        self._tracer.call_on_note(self.send)
        _following[self._tracer.frontend.recorder] = self
        _PATCHES.acquire()

    def close(self) -> None:
        _PATCHES.release()
        del _following[self._tracer.frontend.recorder]
        self.send()
        if self._folder and not self._is_child:
            self.reports()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def reports(self) -> list[Report]:
        """What the children have sent so far."""
        if self._folder and not self._is_child:
            files = sorted(Path(self._folder).glob("*.json"))
            self._reports = [decode(Report, json.loads(file.read_bytes()), "report") for file in files]
        return self._reports

    def outlived_trace(self) -> bool:
        """Whether this is a worker whose parent has left the block."""
        return self._is_child and not (self._folder and os.path.isdir(self._folder))

    def send(self) -> None:
        """A child sends each piece of news at once, since a worker is terminated without notice."""
        if self._is_child and self._folder:
            # The folder is gone if the child has outlived the trace.
            with contextlib.suppress(OSError):
                write_atomically(Path(self._folder, f"{os.getpid()}.json"), json.dumps(encode(self._tracers.report())))

    def _open_folder(self) -> str | None:
        try:
            self._folder = self._folder or tempfile.mkdtemp(prefix="tensorsan-")
        except OSError as error:
            self._tracer.session.leave_unchecked("the child processes", f"they cannot report: {error}")
        return self._folder

    def _go_on_in_fork(self) -> None:
        self._is_child, self._reports = True, []
        call_before_exit(self._finish_fork)

    def _finish_fork(self) -> None:
        self._tracers.stop()
        self.send()


def _process_started(recorder: Recorder, frame: FrameType, process: BaseProcess) -> Watch:
    children = _following.get(recorder)
    if children is None or "run" in vars(process) or not (folder := children._open_folder()):
        yield
        return
    children._started.add(process)
    undo = replace(process, "run", functools.partial(_run, process, children._trace_in_child, folder))
    try:
        yield
    finally:
        undo()


def _run(process: BaseProcess, trace_in_child: TraceInChild, folder: str) -> None:
    del process.run
    is_fork = any(children._folder == folder for children in _following.values())
    with contextlib.nullcontext() if is_fork else trace_in_child(folder):
        process.run()


def _uses_workers(
    attribute: str, recorder: Recorder, frame: FrameType, pool: object, /, *args: Any, **kwargs: Any
) -> Watch:
    workers = getattr(pool, attribute) or ()
    workers = workers.values() if isinstance(workers, dict) else workers
    children = _following.get(recorder)
    if children and any(isinstance(each, BaseProcess) and each not in children._started for each in workers):
        kind = type(pool).__name__.removeprefix("_MultiProcessing").removesuffix("Iter")
        recorder.session.leave_unchecked(f"the worker processes of a {kind}", _OLDER)
    yield


def _before_fork() -> None:
    for children in list(_following.values()):
        children._open_folder()


def _after_fork() -> None:
    for children in _following.values():
        children._go_on_in_fork()


_PATCHES = Patches(
    [
        Patch("multiprocessing.process", "BaseProcess.start", _process_started, current_recorder),
        *(
            Patch(module, path, functools.partial(_uses_workers, attribute), current_recorder)
            for module, path, attribute in private.WORKER_POOLS
        ),
    ]
)

os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
