"""Calls the CUDA driver, and raises if it fails."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from cuda.bindings import driver

from tensorsan._errors import TensorsanError


@contextlib.contextmanager
def made_current(context: Any) -> Iterator[None]:
    call(driver.cuCtxPushCurrent, context)
    # Otherwise a graph capture, on any thread, would be spoiled by calls that never touch its stream.
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    status, mode = driver.cuThreadExchangeStreamCaptureMode(relaxed)
    try:
        yield
    finally:
        if not status:
            driver.cuThreadExchangeStreamCaptureMode(mode)
        driver.cuCtxPopCurrent()


def call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        fail(function.__name__, status)
    return results[0] if results else None


def fail(what: str, status: int) -> NoReturn:
    # The tables are read only at a failure.
    from tensorsan.status._libraries import heading
    from tensorsan.status._table import status_of

    raise TensorsanError(f"{what} failed with {heading(status_of('cuda_driver', int(status)))}")
