"""Marks the constants that overflow before any primitive sees them, since JAX casts Python numbers with NumPy."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import primitives

from tensorsan._frontends.jax import private, private_trace
from tensorsan._frontends.jax.arrays import format_of
from tensorsan._frontends.jax.call_sites import JAX, OVERFLOWED


@contextlib.contextmanager
def marking_overflows() -> Iterator[None]:
    """A program that has a policy of its own for NumPy's overflows keeps it."""
    with contextlib.ExitStack() as stack:
        if np.geterr()["over"] == "warn" and not np.geterrcall():
            marker = _Marker()
            stack.enter_context(np.errstate(over="log", call=marker))
            stack.enter_context(private_trace.wrapping_casts(marker.cast))
        yield


def marking_numbers(convert: Callable[..., Any], operand: Any, *args: Any, **kwargs: Any) -> Any:
    """Marks a single number that overflows, and leaves NumPy's error state alone. For `private_trace.following`."""
    result = convert(operand, *args, **kwargs)
    given = private.uncast(operand, sys._getframe(1))
    if isinstance(given, float | np.floating) and math.isfinite(given):
        format = format_of(getattr(result, "dtype", None))
        if format and abs(float(given)) >= format.max * (1 + format.eps / 4):
            return _marked(result)
    return result


def _marked(result: Any) -> Any:
    with jax.named_scope(OVERFLOWED):
        return primitives.copy_p.bind(result)  # type: ignore[no-untyped-call]


class _Marker(threading.local):
    overflowed = False

    def write(self, message: str) -> None:
        """NumPy's log."""
        self.overflowed |= sys._getframe(1).f_code.co_filename.startswith(JAX)
        warnings.warn(message.removeprefix("Warning: ").strip(), RuntimeWarning, stacklevel=2)

    def cast(self, convert: Callable[..., Any], operand: Any, *args: Any, **kwargs: Any) -> Any:
        """The mark is an equation, so that it stays in JAX's cache of traced functions."""
        result = convert(operand, *args, **kwargs)
        overflowed, self.overflowed = self.overflowed, False
        if not overflowed or isinstance(operand, jax.Array):
            return result
        return _marked(result)
