"""Lists a thread that was already running when a trace began, once it runs an op."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from tensorsan._frontends.torch import private, workers
from tensorsan._frontends.torch.recorder import watching
from tensorsan._trace.session import Session

_WHY = "it was already running when tracing began"

_older: dict[Session, dict[int | None, threading.Thread]] = {}


def list_when_they_compute(session: Session, hook: Any) -> Callable[[], None]:
    # A thread that Python did not start, such as the autograd engine's for a GPU, works for the others.
    others = (each for each in threading.enumerate() if not isinstance(each, threading._DummyThread))
    threads = {each.ident: each for each in others if each is not threading.current_thread()}
    if not threads:
        return lambda: None
    _older[session] = threads
    handle = hook.watch_other_threads(_op_ran)

    def undo() -> None:
        hook.stop_watching(handle)
        del _older[session]

    return undo


def list_at_once(session: Session) -> None:
    """Without the native hook nothing tells whether they compute."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and not thread.daemon:
            session.leave_unchecked(f"thread {thread.name}", _WHY)


@private.uncompiled
def _op_ran() -> None:
    """Called for a thread's first op outside the hook. A traced thread has such ops while its trace is paused."""
    if workers.is_traced() or any(each.thread == threading.get_ident() for each in watching):
        return
    for session, threads in list(_older.items()):
        # A new thread may have got the number of one that has ended.
        if (thread := threads.get(threading.get_ident())) and thread.is_alive():
            with session.lock:
                session.leave_unchecked(f"thread {thread.name}", _WHY)
