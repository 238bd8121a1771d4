"""Lists a thread that was already running when a trace began, unless it stays idle."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from tensorsan._frontends.torch import private, workers
from tensorsan._frontends.torch.recorder import watching
from tensorsan._saves import current_frames
from tensorsan._trace.frames import OWN_CODE
from tensorsan._trace.session import Session

_WHY = "it was already running when tracing began"
_WHY_WITHOUT_HOOK = f"{_WHY}, and only the native hook can tell whether it ran ops since"
# The threads of these modules wake often, and run none of the program's code.
_HOUSEKEEPING = frozenset(
    [
        "tqdm._monitor",
        "multiprocessing.queues",
        "multiprocessing.resource_sharer",
        "concurrent.futures.process",
        "ipykernel.iostream",
        "ipykernel.heartbeat",
        "ipykernel.parentpoller",
        "IPython.core.history",
        "torch._inductor.compile_worker.subproc_pool",
        "torch._inductor.compile_worker.timer",
    ]
)

_older: dict[Session, dict[int | None, threading.Thread]] = {}


def list_when_they_compute(session: Session, hook: Any) -> Callable[[], None]:
    if not (threads := _other_threads()):
        return lambda: None
    _older[session] = threads
    handle = hook.watch_other_threads(_op_ran)

    def undo() -> None:
        hook.stop_watching(handle)
        del _older[session]

    return undo


def list_if_they_run(session: Session) -> Callable[[], None]:
    """Without the native hook no op of theirs can be seen. So list, at the end, each that has used the CPU at all."""
    frames, process = current_frames(), os.getpid()
    before = {
        thread: _cpu_time(thread)
        for ident, thread in _other_threads().items()
        if ident and not _is_traced(thread) and _may_compute(frames.get(ident))
        # These share their first function with threads that do run cells.
        if type(thread).__module__ not in ("ipykernel.control", "ipykernel.shellchannel")
    }

    def finish() -> None:
        for thread, used in before.items() if os.getpid() == process else ():
            if used is None or _cpu_time(thread) != used:
                with session.lock:
                    session.leave_unchecked(f"thread {thread.name}", _WHY_WITHOUT_HOOK)

    return finish


def _other_threads() -> dict[int | None, threading.Thread]:
    # A thread that Python did not start, such as the autograd engine's for a GPU, works for the others.
    others = (each for each in threading.enumerate() if not isinstance(each, threading._DummyThread))
    return {each.ident: each for each in others if each is not threading.current_thread()}


def _is_traced(thread: threading.Thread) -> bool:
    return workers.is_traced(thread) or any(each.thread == thread.ident for each in watching)


def _may_compute(top: FrameType | None) -> bool:
    """Judged by the function that the thread was started for."""
    frames = [frame for frame, _ in traceback.walk_stack(top)] if top else []
    # A recording for `compare` may have been carried into it.
    theirs = (frame for frame in frames if not frame.f_code.co_filename.startswith(OWN_CODE))
    own = [frame for frame in theirs if frame.f_globals.get("__name__") != threading.__name__]
    if not own:
        return True
    module = str(own[-1].f_globals.get("__name__"))
    if module == "concurrent.futures.thread" and len(own) == 1:
        # A pool's later jobs are traced, or come from a thread that is listed itself.
        jobs = own[0].f_locals.get("work_queue")
        return jobs is None or not jobs.empty() or "work_item" in own[0].f_locals
    if module == "multiprocessing.pool":
        # The others only pass jobs and results on.
        return own[-1].f_code.co_name == "worker"
    return module not in _HOUSEKEEPING


def _cpu_time(thread: threading.Thread) -> int | None:
    """None if it has ended, or if the system does not tell."""
    if sys.platform != "linux" or thread.native_id is None:
        return None
    try:
        # Linux's clock for a thread. `pthread_getcpuclockid` gives the same, but may crash if the thread has ended.
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    except OSError:
        return None


@private.uncompiled
def _op_ran() -> None:
    """Called for a thread's first op outside the hook. A traced thread has such ops while its trace is paused."""
    for session, threads in list(_older.items()):
        # A new thread may have got the number of one that has ended.
        if (thread := threads.get(threading.get_ident())) and thread.is_alive() and not _is_traced(thread):
            with session.lock:
                session.leave_unchecked(f"thread {thread.name}", _WHY)
