"""Keeps the processor's floating-point flags, which NumPy reads after a loop that has called Python."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

_ENVIRONMENT_BYTES = 128
"""More than any platform's `fenv_t`."""

_libm: Any = None if sys.platform == "win32" else ctypes.PyDLL(None)


@contextlib.contextmanager
def kept_flags() -> Iterator[None]:
    """Each call of NumPy's clears the flags, and may set others."""
    saved = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    is_saved = hasattr(_libm, "fegetenv") and _libm.fegetenv(saved) == 0
    try:
        yield
    finally:
        if is_saved:
            _libm.fesetenv(saved)
