"""Arms a Python process under `tensorsan run`, then makes way for the sitecustomize that it hides.

This runs in every Python process of the program, whatever its version and whether or not it has tensorsan. Until
PyTorch or JAX is imported it does not load the package, which would load NumPy before the program has set it up.
"""

from __future__ import annotations

# The `signal` module would bring in `enum`, which costs more than all the rest of this file.
import _signal  # type: ignore[import-not-found]
import atexit
import os
import sys
from importlib.machinery import SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(*path: str) -> Any:
    module = type(sys)("tensorsan_boot")
    module.__file__ = os.path.normpath(os.path.join(_HERE, *path))
    SourceFileLoader(module.__name__, module.__file__).exec_module(module)
    return module


def _mark_booted() -> None:
    _mailbox.mark(_protocol.BOOTED, os.getpid())


def _load_tracer(_torch: object) -> None:
    # Starting the agent is left to a second hook, since it may be the tracer's own import that brought in PyTorch.
    try:
        __import__("tensorsan._tracers.torch")
    except Exception as error:
        _mark_unarmed(error)


def _start_agent(_tracer: object) -> None:
    try:
        from tensorsan._launch import agent

        agent.start(_mailbox.folder)
    except Exception as error:
        _mark_unarmed(error)


def _start_recording(_framework: object) -> None:
    if _recording:
        return
    _recording.append(True)
    try:
        from tensorsan._launch.recording_agent import RecordingAgent

        RecordingAgent(_mailbox.folder).start()
    except Exception as error:
        _mark_unarmed(error)


def _watch_jax(_jax: object) -> None:
    import json

    try:
        with open(_mailbox.settings, "rb") as file:
            settings = json.load(file)
    except OSError:  # it has outlived the launcher
        return
    try:
        if not (settings.get("guard") or settings.get("compares")):
            from tensorsan._launch import agent

            agent.start_jax(_mailbox.folder)
            return
        _unwatched.watch(_mark_unwatched, _unwatched.only_jax, _wrap)
        if steps := settings.get("steps"):
            from tensorsan._tracers.results import end_jax_after

            end_jax_after(steps)
    except Exception as error:
        _mark_unarmed(error)


def _mark_unarmed(error: Exception) -> None:
    why = f"{sys.executable} could not start tensorsan ({type(error).__name__}: {error})"
    if isinstance(error, ImportError):
        why += "; install it for that interpreter"
    _mailbox.mark(_protocol.UNARMED, os.getpid(), why)


def _mark_if_died() -> None:
    """Python keeps an uncaught exception, so no hook is needed that the program could see or replace."""
    if (error := getattr(sys, "last_value", None)) is not None:
        import traceback

        rank = f"[rank{os.environ['RANK']}]: " if "RANK" in os.environ else ""
        lines = "".join(traceback.format_exception(type(error), error, None, limit=0)).splitlines()
        text = "".join(f"{rank}{line}\n" for line in lines)
        _mailbox.mark(_protocol.DIED, os.getpid(), os.fsdecode(text.encode(errors="ignore")))


def _watch_dismissals(popen_fork: Any) -> None:
    """Pools and DataLoaders end their workers with a signal. Every start method's Popen derives from this one."""
    _wrap(popen_fork.Popen, "terminate", _marking_dismissal)


def _marking_dismissal(terminate: Callable[[Any], None]) -> Callable[[Any], None]:
    def dismiss(self: Any) -> None:
        if any(child.pid == self.pid and child.daemon for child in sys.modules["multiprocessing"].active_children()):
            _mailbox.mark(_protocol.DISMISSED, self.pid)
        terminate(self)

    return dismiss


def _mark_unwatched(library: str) -> None:
    _mailbox.mark(_protocol.UNWATCHED, os.getpid(), f"{library}\n")


class _Stop:
    """Ends the main thread in good order, because another thread or process has a finding."""

    def __init__(self) -> None:
        self._saves: Any = None
        self._has_been_idle = self._is_terminated = False

    def on_signal(self, _number: int, frame: FrameType | None) -> None:
        if frame is None or not _mailbox.stop_requested():
            return
        if self._saves is None:
            self._saves = _saves.SaveWatch()
            if _signal.getsignal(_signal.SIGTERM) == _signal.SIG_DFL:
                _signal.signal(_signal.SIGTERM, self._on_terminate)
        saves, stack = self._saves, _saves.stack_of(frame)
        if any(each.f_code.co_name == _mailbox.wait_until_all_have_saved.__name__ for each in stack):
            _mailbox.answer(saving=saves.in_process())
            return
        in_thread = saves.in_thread(frame)
        saving = in_thread or saves.in_process()
        if self._is_terminated:
            _mailbox.answer(saving=saving)
        elif _ends_with_its_parent(stack):
            # A worker goes on to its next job, so the program waits only for the save that it is in now.
            _mailbox.answer(saving=saving and not self._has_been_idle)
            saves.stop_after_save(frame, self._note_idle)
        else:
            _mailbox.answer(saving=saving)
            if _is_cleaning_up(stack):
                return
            if saving and not in_thread:
                # The signal may have come while this thread holds a lock that the other thread's save needs.
                saves.stop_at_next_op(self._leave)
            else:
                saves.stop_after_save(frame, self._leave)

    def on_exit(self) -> None:
        """A daemon thread may have begun a save during the clean-up, and Python would end it there."""
        interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        if _mailbox.stop_requested() and len(_saves.current_frames()) > 1 and not interrupted:
            saves = _saves.SaveWatch()
            saves.wait_while(saves.in_process)

    def _note_idle(self) -> None:
        self._has_been_idle = not self._saves.in_process()

    def _leave(self) -> None:
        _mailbox.answer(saving=self._saves.in_process())
        _mailbox.wait_until_all_have_saved()
        raise SystemExit(_protocol.STOP_STATUS)

    def _on_terminate(self, _number: int, frame: FrameType | None) -> None:
        self._is_terminated = True
        self._saves.stop_after_save(frame, self._terminate)

    def _terminate(self) -> None:
        self._saves.wait_while(self._saves.in_process)
        if _is_daemonic():
            # A DataLoader raises an error if its worker dies of a signal.
            os._exit(0)
        _signal.signal(_signal.SIGTERM, _signal.SIG_DFL)
        _signal.raise_signal(_signal.SIGTERM)


def _is_cleaning_up(stack: list[FrameType]) -> bool:
    """A `finally` block has an exception, and an exit handler has no module beneath it."""
    return sys.exc_info()[0] is not None or stack[-1].f_code.co_name not in ("<module>", "_run_module_as_main")


def _ends_with_its_parent(stack: list[FrameType]) -> bool:
    """Daemonic workers and the servers of multiprocessing: their parent's own clean-up counts on them."""
    process = sys.modules.get("multiprocessing.process")
    if process is None or process.parent_process() is not None:
        return _is_daemonic()
    return any(
        frame.f_code.co_name == "main" and frame.f_code.co_filename.endswith(("resource_tracker.py", "forkserver.py"))
        for frame in stack
    )


def _is_daemonic() -> bool:
    process = sys.modules.get("multiprocessing.process")
    return bool(process and process.current_process().daemon)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_protocol = _load("..", "mailbox.py")
_mailbox = _protocol.Mailbox(os.environ.get(_protocol.VARIABLE, ""))

_recording: list[bool] = []

if _journal := os.environ.get(_protocol.JOURNAL_VARIABLE):
    _load("..", "..", "_api", "appended_files.py").keep_journal(_journal, _load("..", "..", "_patching.py").wrap)

if _mailbox.folder and os.path.exists(_mailbox.recording):
    atexit.register(_mark_if_died)
    _when_imported = _load("..", "..", "_imports.py").when_imported
    for _name in ("torch", "jax", "onnxruntime"):
        _when_imported(_name, _start_recording)
elif _mailbox.folder:
    _mark_booted()
    os.register_at_fork(after_in_child=_mark_booted)
    atexit.register(_mark_if_died)
    _saves = _load("..", "..", "_saves.py")
    _stop = _Stop()
    # SIGURG is ignored by default and all but unused, so the launcher can send it to any process.
    _signal.signal(_signal.SIGURG, _stop.on_signal)
    atexit.register(_stop.on_exit)
    _wrap = _load("..", "..", "_patching.py").wrap
    _when_imported = _load("..", "..", "_imports.py").when_imported
    _when_imported("multiprocessing.popen_fork", _watch_dismissals)
    _when_imported("tensorsan._tracers.torch", _start_agent)
    _when_imported("torch", _load_tracer)
    _unwatched = _load("..", "..", "_unwatched.py")
    _unwatched.watch(_mark_unwatched, _when_imported, _wrap, but="JAX")
    _when_imported("jax", _watch_jax)

# If there is no other sitecustomize, `site` takes the ImportError to mean just that, as in a plain run.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
