"""`ts.compare`: where a call's finite numbers go wrong, or that they differ only by rounding."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorsan._api.appended_files import AppendWatch, take_back, written_parts
from tensorsan._api.locate import check_args, feed_of, locate
from tensorsan._compare import comparing
from tensorsan._compare.models import ModelRunner, is_model
from tensorsan._compare.runner import WORDS, RunFailedError, without_recorded_gaps
from tensorsan._compare.written_files import read_written
from tensorsan._patching import wrap
from tensorsan._render import Report
from tensorsan._report.provenance import stamping
from tensorsan._trace import patterns
from tensorsan._trace.results import EndOfRecording, Recording, ResultTape, Written
from tensorsan._tracers.results import RunRecorder, undone

Target = Callable[..., object] | str | os.PathLike[str]


@stamping
def compare(
    target: Target,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    against: Target,
    ignore: Iterable[str] = (),
) -> Report:
    """Name the line where `target`'s results part from the reference's, or say that they differ only by rounding.

    `target` is a PyTorch or JAX callable, or the path of an ONNX model. `against` is another of those, which is given
    the same arguments, or "float32", "float64", "eager", "cpu" or "itself". Both run several times. What a run does to
    tensors, optimizers and random state, and what it appends to files, is taken back, except in the last, which is a
    plain call of `target`.
    """
    check_args(args)
    suppressions = patterns.checked(ignore)

    def runner_for(side: object, name: str) -> _CallRunner | ModelRunner:
        if callable(side):
            return _CallRunner(side, args, kwargs or {}, suppressions)
        if not is_model(side):
            words = f", or one of {', '.join(WORDS)}" if name == "against" else ""
            raise TypeError(f"{name} is a function, a module or the path of an .onnx file{words}, not {side!r}")
        return ModelRunner(os.fspath(side), feed_of(args, kwargs), suppressions)  # type: ignore[call-overload]

    program = runner_for(target, "target")
    if isinstance(against, str) and against in WORDS:
        return comparing.compare(program, against, None, suppressions)
    reference = runner_for(against, "against")
    name = getattr(against, "__name__", type(against).__name__) if callable(against) else os.fspath(against)
    return comparing.compare(program, name, reference, suppressions)


@dataclasses.dataclass(eq=False)
class _CallRunner:
    function: Callable[..., object]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    suppressions: patterns.Suppressions

    def record(self, recording: Recording) -> Sequence[ResultTape]:
        recorder = RunRecorder(recording, undo=True)
        with _out_of_sight() as (printed, written):
            recorder.start()
            try:
                recorder.returned(self.function(*self.args, **self.kwargs))
                recorder.was_given((self.args, self.kwargs))
            except EndOfRecording:
                pass
            except SystemExit as error:
                if error.code:
                    raise RunFailedError(f"it exited with {error.code!r}") from error
            except Exception as error:
                raise RunFailedError(f"it raised {type(error).__name__}: {error}") from error
            finally:
                tape = recorder.stop()
        tape.printed, tape.written = printed.getvalue(), written
        return [tape]

    def trace(self, *, is_last: bool) -> Report:
        with contextlib.ExitStack() as stack:
            if not is_last:
                stack.enter_context(_out_of_sight())
                stack.enter_context(undone())
                stack.enter_context(contextlib.suppress(Exception, SystemExit))
            return without_recorded_gaps(locate(self.function, self.args, self.kwargs, ignore=self.suppressions))
        return Report()


@contextlib.contextmanager
def _out_of_sight() -> Iterator[tuple[io.StringIO, list[Written]]]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with _appends_taken_back() as written, contextlib.redirect_stdout(io.StringIO()) as printed:
            yield printed, written
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def _appends_taken_back() -> Iterator[list[Written]]:
    """Gives a list that has, after the block, what that wrote."""
    # Threads that are older than the call have work of their own.
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    entries: list[Any] = []
    watch = AppendWatch(entries.append, lambda: threading.get_ident() not in others)
    watch.follow_open_files()
    undos = watch.install(wrap)
    written: list[Written] = []
    try:
        yield written
    finally:
        for undo in undos:
            undo()
        still_open = watch.let_go()
        written += read_written(written_parts(entries))
        take_back(entries, still_open)
