"""`ts.trace`: a block of PyTorch code under the tracer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Literal

from tensorsan import _unwatched
from tensorsan._errors import TensorsanError
from tensorsan._imports import require, when_imported
from tensorsan._log import log
from tensorsan._render import plain_text
from tensorsan._report import Finding, NumericsError, Report, Unchecked
from tensorsan._report.merging import merge_reports
from tensorsan._report.provenance import stamping
from tensorsan._saves import SaveWatch
from tensorsan._trace import patterns
from tensorsan._trace.options import TraceOptions

NOTHING_TRACED = Unchecked("the traced code", "it ran no PyTorch op")


class Trace:
    """What `trace` returns. It is entered once. A spawned child's is given the `folder` that it reports to."""

    def __init__(self, options: TraceOptions, raises: bool, folder: str | None = None) -> None:
        require("torch", "torch", "tracing")
        from tensorsan._api.children import Children
        from tensorsan._tracers.torch import Tracer

        self._raises = raises
        self._raised = 0
        self._entered = False
        self._tracer = Tracer(options, self._on_finding, on_stall=self._on_stall)
        self._children = Children(self._tracer, functools.partial(Trace, options, raises), folder)
        self._is_spawned = folder is not None
        self._saves: list[SaveWatch] = []
        self._undo = contextlib.ExitStack()

    @property
    @stamping
    def report(self) -> Report:
        """All that is known so far; whole once the block has ended."""
        report = self._seen()
        if self._tracer.traced or report.findings:
            return report
        return dataclasses.replace(report, unchecked=(*report.unchecked, NOTHING_TRACED))

    def __enter__(self) -> Trace:
        if self._entered:
            raise TensorsanError("this trace has been entered before; call ts.trace() again for a new one")
        self._entered = True
        self._tracer.start()
        self._children.follow()
        self._undo.callback(self._children.close)
        self._undo.callback(_unwatched.watch(self._on_unwatched, when_imported))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        while self._saves:
            self._saves.pop().cancel()
        with self._undo:
            self._tracer.stop(failed=error is not None)
        if not self._raises or self._is_spawned or isinstance(error, NumericsError):
            return
        report = self._seen()
        if error is not None:
            if report.findings:
                error.add_note(plain_text(report))
        # An error raised in another thread or process ends only that one.
        elif len(_stopping(report)) > self._raised:
            raise NumericsError(plain_text(report), report)

    def _seen(self) -> Report:
        own, children = self._tracer.settled_report(), self._children.reports()
        return merge_reports([own, *children]) if children else own

    def _on_unwatched(self, library: str) -> None:
        self._tracer.session.leave_unchecked(*_unwatched.describe(library))

    def _on_stall(self, findings: Sequence[Finding]) -> None:
        self._children.send()
        # A caller who counts on an error may never read the report.
        if findings and self._raises:
            log.warning("%s", plain_text(Report(findings=tuple(findings))))

    def _on_finding(self, report: Report) -> None:
        from tensorsan._frontends.torch.saved_files import is_computing

        self._children.send()
        if self._raises and not self._children.outlived_trace():
            self._saves[:] = [saves := SaveWatch()]
            stop = functools.partial(self._raise, saves)
            saves.stop_after_save(sys._getframe(), stop, computing=is_computing(_stopping(report)[-1]))

    def _raise(self, saves: SaveWatch) -> None:
        # The report can now name the file that was saved.
        self._children.send()
        report = self._tracer.report()
        if self._tracer.frontend.in_own_thread():
            self._raised = len(_stopping(report))
            saves.wait_for_daemons()
        elif saves.in_process():
            # Another thread's save may depend on this one. The error comes at the end of the block.
            return
        raise NumericsError(plain_text(dataclasses.replace(report, findings=_stopping(report)[-1:])), report)


def _stopping(report: Report) -> tuple[Finding, ...]:
    from tensorsan._tracers.torch import stopping

    return stopping(report)


def trace(
    *,
    on_fault: Literal["raise", "record"] = "raise",
    ignore: Iterable[str] = (),
    sync: bool = False,
    poison: bool = False,
) -> Trace:
    """Watch the PyTorch ops of a `with` block, and name the origin of any non-finite value that does harm.

    With `on_fault="raise"` a finding raises `NumericsError` at its symptom; with `"record"` the block goes on. Either
    way `.report` has the findings. `ignore` names modules (`encoder.block.*`) or lines (`train.py:21`) whose NaNs
    and Infs are suppressed, beside those of `[tool.tensorsan]` in pyproject.toml. `sync` waits for the GPU after each
    op, and so can show operands. `poison` fills `empty` buffers with NaN, so that reading one always shows.

    A finding that training has stopped learning is logged, and raises only if the weights are being harmed.
    """
    if on_fault not in ("raise", "record"):
        raise ValueError(f'on_fault is "raise" or "record", not {on_fault!r}')
    options = TraceOptions(patterns.checked(ignore), sync=sync, poison=poison, keep_going=True, is_block=True)
    return Trace(options, raises=on_fault == "raise")
