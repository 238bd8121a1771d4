"""`ts.locate`: one call under the tracer."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensorsan._api.trace import trace
from tensorsan._report import Report, Unchecked


def locate(
    target: Callable[..., object],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    ignore: Iterable[str] = (),
) -> Report:
    """Call `target(*args, **kwargs)` once under the tracer. An accidental value in what it returns is a finding too.

    If the call raises after a finding, the report says so; without a finding the error is passed on.
    """
    if not callable(target):
        raise TypeError(f"locate takes a function or a module to call, not {type(target).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a tuple of arguments, not {type(args).__name__}; for one argument write (x,)")
    watch = trace(on_fault="record", ignore=ignore, sync=True)
    try:
        with watch:
            result = target(*args, **(kwargs or {}))
            watch._tracer.judge_result(result, sys._getframe())
    except Exception as error:
        report = watch.report
        if not report.findings:
            raise
        ending = Unchecked("the rest of the call", f"it raised {type(error).__name__}: {error}")
        return dataclasses.replace(report, unchecked=(*report.unchecked, ending))
    return watch.report
