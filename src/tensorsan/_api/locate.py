"""`ts.locate`: one call, or one run of a model file, on the tape of whichever source it belongs to."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from tensorsan._api.trace import Trace, block_options
from tensorsan._errors import TensorsanError
from tensorsan._imports import is_installed, needs_extra, when_imported
from tensorsan._report import Report, Unchecked
from tensorsan._report.provenance import stamping
from tensorsan._trace import patterns

if TYPE_CHECKING:
    from tensorsan._tracers.jax import JaxTracer

_NOTHING_RAN = Unchecked("the call", "it ran no PyTorch op and no JAX op")


@stamping
def locate(
    target: Callable[..., object] | str | os.PathLike[str],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    ignore: Iterable[str] = (),
) -> Report:
    """Run `target` once, op by op, and name the origin of any non-finite value that does harm or that it returns.

    `target` is a PyTorch or JAX callable, or the path of an ONNX model, whose inputs are `kwargs` by name or `args` in
    order. If the call raises after a finding, the report says so; without a finding the error is passed on.
    """
    if not callable(target) and not isinstance(target, str | os.PathLike):
        raise TypeError(f"locate takes a function, a module or the path of an ONNX model, not {type(target).__name__}")
    check_args(args)
    ignored = patterns.checked(ignore)
    if isinstance(target, str | os.PathLike):
        feed = feed_of(args, kwargs)
        from tensorsan._tracers import onnx

        return onnx.locate(target, feed, ignore=ignored)
    if not (is_installed("torch") or is_installed("jax")):
        raise TensorsanError(f"{needs_extra('locating in PyTorch', 'torch')}; {needs_extra('in JAX it', 'jax')}")
    call = _Call(target, args, kwargs or {}, ignored)
    try:
        call.run(sys._getframe())
    except Exception as error:
        report = call.report()
        if not report.findings:
            raise
        ending = Unchecked("the rest of the call", f"it raised {type(error).__name__}: {error}")
        return dataclasses.replace(report, unchecked=(*report.unchecked, ending))
    return call.report()


def check_args(args: object) -> None:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a tuple of arguments, not {type(args).__name__}; for one argument write (x,)")


def feed_of(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Mapping[str, Any] | Sequence[Any]:
    """The inputs of an ONNX model."""
    if args and kwargs:
        raise TypeError("give a model's inputs either by name in kwargs or in order in args, not both")
    return kwargs or args


class _Call:
    """Arguments need not tell which framework a callable uses, so each that is loaded watches, or does once it is."""

    def __init__(
        self, target: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any], ignore: Iterable[str]
    ) -> None:
        self._target, self._args, self._kwargs, self._ignore = target, args, kwargs, ignore
        self._thread = threading.get_ident()
        self._watching = contextlib.ExitStack()
        self._pytorch: Trace | None = None
        self._jax: JaxTracer | None = None

    def run(self, caller: FrameType) -> None:
        with self._watching:
            self._watching.callback(when_imported("jax", self._watch_jax))
            self._watching.callback(when_imported("torch", self._watch_pytorch))
            result = self._target(*self._args, **self._kwargs)
            if self._pytorch and (tracer := self._pytorch._tracers.torch):
                tracer.frontend.returned(result, caller)
            if self._jax:
                self._jax.frontend.returned(result)

    def report(self) -> Report:
        reports = [self._jax.report()] if self._jax else []
        ran = bool(self._jax and self._jax.traced)
        if self._pytorch:
            reports.append(self._pytorch._seen())
            ran |= bool(self._pytorch._tracers.traced)
        findings = sorted((f for report in reports for f in report.findings), key=lambda finding: finding.time or 0)
        unchecked = [part for report in reports for part in report.unchecked]
        return dataclasses.replace(
            reports[-1] if reports else Report(),
            findings=tuple(findings),
            warnings=tuple(note for report in reports for note in report.warnings),
            ignored=tuple(birth for report in reports for birth in report.ignored),
            unchecked=tuple(unchecked if ran or findings else [*unchecked, _NOTHING_RAN]),
        )

    def _watch_jax(self, _: object) -> None:
        if threading.get_ident() == self._thread:
            from tensorsan._tracers.jax import JaxTracer

            self._jax = JaxTracer(self._ignore)
            self._watching.enter_context(self._jax.frontend.watching(self._target, self._args, self._kwargs))

    def _watch_pytorch(self, _: object) -> None:
        if threading.get_ident() == self._thread:
            trace = Trace(block_options(self._ignore, sync=True), raises=False, jax=False)
            self._pytorch = self._watching.enter_context(trace)
