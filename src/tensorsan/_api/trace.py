"""`ts.trace`: a block of PyTorch or JAX code under the tracer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.process import BaseProcess
from types import TracebackType
from typing import TYPE_CHECKING, Literal

from tensorsan import _unwatched
from tensorsan._errors import TensorsanError
from tensorsan._imports import is_installed, needs_extra, require, when_imported
from tensorsan._log import log
from tensorsan._patching import wrap
from tensorsan._render import plain_text
from tensorsan._report import Finding, NumericsError, Report, Unchecked
from tensorsan._report.merging import merge_reports
from tensorsan._report.provenance import stamping
from tensorsan._saves import SaveWatch
from tensorsan._trace import patterns
from tensorsan._trace.options import TraceOptions
from tensorsan._tracers.frameworks import Tracers, stopping

if TYPE_CHECKING:
    from tensorsan._api.children import Children

NOTHING_TRACED = Unchecked("the traced code", "it ran no PyTorch op and no JAX op")
_JAXS_CHILDREN = "the child processes", "ts.trace follows them only where PyTorch is loaded; use `tensorsan run`"


class Trace:
    """What `trace` returns. It is entered once. A spawned child's is given the `folder` that it reports to.

    Each framework is traced if it is loaded, or from the moment that the block loads it.
    """

    def __init__(self, options: TraceOptions, raises: bool, folder: str | None = None, *, jax: bool = True) -> None:
        if not (is_installed("torch") or is_installed("jax")):
            raise TensorsanError(f"{needs_extra('tracing', 'torch')}; {needs_extra('in JAX it', 'jax')}")
        if folder is not None:
            require("torch", "torch", "tracing")
        self._options, self._folder, self._watches_jax = options, folder, jax
        self._thread = threading.get_ident()
        self._gaps: dict[Unchecked, None] = {}
        self._raises = raises
        self._raised = 0
        self._entered = False
        self._tracers = Tracers(options, self._on_finding, self._on_stall)
        self._children: Children | None = None
        self._is_spawned = folder is not None
        self._saves: list[SaveWatch] = []
        self._undo = contextlib.ExitStack()

    @property
    @stamping
    def report(self) -> Report:
        """All that is known so far; whole once the block has ended."""
        report = self._seen()
        if self._tracers.traced or report.findings:
            return report
        return dataclasses.replace(report, unchecked=(*report.unchecked, NOTHING_TRACED))

    def __enter__(self) -> Trace:
        if self._entered:
            raise TensorsanError("this trace has been entered before; call ts.trace() again for a new one")
        self._entered = True
        self._thread = threading.get_ident()
        if "torch" not in sys.modules:
            self._undo.callback(wrap(BaseProcess, "start", self._minding_children))
        self._undo.callback(when_imported("torch", self._trace_torch))
        if self._watches_jax:
            self._undo.callback(when_imported("jax", self._trace_jax))
        self._undo.callback(_unwatched.watch(self._on_unwatched, when_imported, but="JAX" * self._watches_jax))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        while self._saves:
            self._saves.pop().cancel()
        with self._undo:
            self._tracers.stop(failed=error is not None)
        if not self._raises or self._is_spawned or isinstance(error, NumericsError):
            return
        report = self._seen()
        if error is not None:
            if report.findings:
                error.add_note(plain_text(report))
        # An error raised in another thread or process ends only that one.
        elif len(stopping(report)) > self._raised:
            raise NumericsError(plain_text(report), report)

    def _seen(self) -> Report:
        own, children = self._tracers.settled_report(), self._children.reports() if self._children else ()
        own = dataclasses.replace(own, unchecked=(*own.unchecked, *self._gaps))
        return merge_reports([own, *children]) if children else own

    def _trace_torch(self, _: object) -> None:
        if self._is_own_import("PyTorch"):
            from tensorsan._api.children import Children

            self._tracers.start_torch()
            in_child = functools.partial(Trace, self._options, self._raises)
            self._children = Children(self._tracers, in_child, self._folder)
            self._children.follow()
            self._undo.callback(self._children.close)

    def _trace_jax(self, _: object) -> None:
        if self._is_own_import("JAX"):
            self._tracers.start_jax().call_on_note(self._send)

    def _is_own_import(self, library: str) -> bool:
        if threading.get_ident() != self._thread:
            self._leave_unchecked(f"what {library} computed", "it was imported in another thread; import it first")
        return threading.get_ident() == self._thread

    def _minding_children(self, start: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
        """PyTorch's tracer follows child processes, so it is loaded for them, unless this is a JAX program."""

        @functools.wraps(start)
        def start_child(process: BaseProcess) -> None:
            is_undecided = not {"torch", "jax"} & sys.modules.keys() and is_installed("torch")
            if is_undecided and threading.get_ident() == self._thread:
                require("torch", "torch", "tracing")
                process.start()
                return
            if self._children is None:
                self._leave_unchecked(*_JAXS_CHILDREN)
            start(process)

        return start_child

    def _on_unwatched(self, library: str) -> None:
        self._leave_unchecked(*_unwatched.describe(library))

    def _leave_unchecked(self, what: str, why: str) -> None:
        if tracer := self._tracers.torch:
            tracer.session.leave_unchecked(what, why)
        else:
            self._gaps[Unchecked(what, why)] = None

    def _send(self) -> None:
        if self._children:
            self._children.send()

    def _on_stall(self, findings: Sequence[Finding]) -> None:
        self._send()
        # A caller who counts on an error may never read the report.
        if findings and self._raises:
            log.warning("%s", plain_text(Report(findings=tuple(findings))))

    def _on_finding(self, report: Report) -> None:
        from tensorsan._frontends.saved_files import is_computing

        self._send()
        if self._raises and not (self._children and self._children.outlived_trace()):
            self._saves[:] = [saves := SaveWatch()]
            stop = functools.partial(self._raise, saves)
            saves.stop_after_save(sys._getframe(), stop, computing=is_computing(stopping(report)[-1]))

    def _raise(self, saves: SaveWatch) -> None:
        # The report can now name the file that was saved.
        self._send()
        report = self._tracers.report()
        if self._tracers.in_own_thread():
            self._raised = len(stopping(report))
            saves.wait_for_daemons()
        elif saves.in_process():
            # Another thread's save may depend on this one. The error comes at the end of the block.
            return
        raise NumericsError(plain_text(dataclasses.replace(report, findings=stopping(report)[-1:])), report)


def trace(
    *,
    on_fault: Literal["raise", "record"] = "raise",
    ignore: Iterable[str] = (),
    sync: bool = False,
    poison: bool = False,
) -> Trace:
    """Watch the PyTorch and JAX code of a `with` block, and name the origin of any non-finite value that does harm.

    With `on_fault="raise"` a finding raises `NumericsError` at its symptom; with `"record"` the block goes on. Either
    way `.report` has the findings. `ignore` names modules (`encoder.block.*`) or lines (`train.py:21`) whose NaNs
    and Infs are suppressed, beside those of `[tool.tensorsan]` in pyproject.toml. `sync` waits for the GPU after each
    op, and so can show operands. `poison` fills `empty` buffers with NaN, so that reading one always shows.

    A finding that training has stopped learning is logged, and raises only if the weights are being harmed.
    """
    if on_fault not in ("raise", "record"):
        raise ValueError(f'on_fault is "raise" or "record", not {on_fault!r}')
    return Trace(block_options(ignore, sync=sync, poison=poison), raises=on_fault == "raise")


def block_options(ignore: Iterable[str], *, sync: bool, poison: bool = False) -> TraceOptions:
    return TraceOptions(patterns.checked(ignore), sync=sync, poison=poison, keep_going=True, is_block=True)
