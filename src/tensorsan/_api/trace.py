"""`ts.trace`: a block of PyTorch code under the tracer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Literal

from tensorsan._errors import TensorsanError
from tensorsan._imports import require
from tensorsan._origin import patterns
from tensorsan._origin.options import TraceOptions
from tensorsan._render import plain_text
from tensorsan._report import NumericsError, Report, Unchecked

if TYPE_CHECKING:
    from tensorsan._pytorch import Tracer

_NOTHING_TRACED = Unchecked("the traced code", "it ran no PyTorch op")


class Trace:
    """What `trace` returns. It is entered once."""

    def __init__(self, options: TraceOptions, *, raises: bool) -> None:
        self._raises = raises
        self._raised = 0
        self._entered = False
        self._tracer = _pytorch_tracer(options, self._raise if raises else None)

    @property
    def report(self) -> Report:
        """All that is known so far; whole once the block has ended."""
        report = self._tracer.settled_report()
        if self._tracer.traced or report.findings:
            return report
        return dataclasses.replace(report, unchecked=(*report.unchecked, _NOTHING_TRACED))

    def __enter__(self) -> Trace:
        if self._entered:
            raise TensorsanError("this trace has been entered before; call ts.trace() again for a new one")
        self._entered = True
        self._tracer.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        report = self._tracer.stop()
        if not self._raises or isinstance(error, NumericsError):
            return
        if error is not None:
            if report.findings:
                error.add_note(plain_text(report))
        # An error raised in another thread ends only that thread.
        elif len(report.findings) > self._raised:
            raise NumericsError(plain_text(report), report)

    def _raise(self, report: Report) -> None:
        if self._tracer.in_own_thread():
            self._raised = len(report.findings)
        raise NumericsError(plain_text(dataclasses.replace(report, findings=report.findings[-1:])), report)


def trace(
    *,
    on_fault: Literal["raise", "record"] = "raise",
    ignore: Iterable[str] = (),
    sync: bool = False,
    poison: bool = False,
) -> Trace:
    """Watch the PyTorch ops of a `with` block, and name the origin of any non-finite value that does harm.

    With `on_fault="raise"` a finding raises `NumericsError` at its symptom; with `"record"` the block goes on. Either
    way `.report` has the findings. `ignore` names modules (`encoder.block.*`) or lines (`train.py:21`) whose births
    are deliberate. `sync` waits for the GPU after each op, and so can show operands. `poison` fills `empty` buffers
    with NaN, so that reading one always shows.
    """
    if on_fault not in ("raise", "record"):
        raise ValueError(f'on_fault is "raise" or "record", not {on_fault!r}')
    options = TraceOptions(patterns.checked(ignore), sync=sync, poison=poison, keep_going=True)
    return Trace(options, raises=on_fault == "raise")


def _pytorch_tracer(options: TraceOptions, on_finding: Callable[[Report], None] | None) -> Tracer:
    require("torch", "torch", "tracing")
    from tensorsan._pytorch import Tracer

    return Tracer(options, on_finding)
