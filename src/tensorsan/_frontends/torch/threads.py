"""Carries a trace or a recording into the threads that its code starts, and into the jobs that it gives to a pool."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from tensorsan._frontends.torch.patches import Patch, Watch
from tensorsan._patching import replace

Job = Callable[..., Any]


def watch_threads(carry: Callable[[Any, Job], Job], find: Any) -> list[Patch]:
    """`carry` takes what `find` gives and a function, and gives one that is watched in whichever thread calls it."""

    def thread_started(subject: Any, frame: FrameType, thread: threading.Thread) -> Watch:
        run = thread.run

        def run_once() -> None:
            undo()
            run()

        if thread.ident is None and "run" not in vars(thread):
            undo = replace(thread, "run", carry(subject, run_once))
        yield

    def job_submitted(subject: Any, frame: FrameType, pool: Any, job: Job, /, *args: Any, **kwargs: Any) -> Watch:
        """A pool's threads may be older than the trace."""
        yield pool, carry(subject, job), *args

    return [
        Patch("threading", "Thread.start", thread_started, find),
        Patch("concurrent.futures.thread", "ThreadPoolExecutor.submit", job_submitted, find),
    ]
