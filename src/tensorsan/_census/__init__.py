"""The census: one pass over a view, on the CPU, on a GPU, or by the array's own library."""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorsan._census.codes import Counts, kernel_code
from tensorsan._census.result import Census, combine

if TYPE_CHECKING:
    from tensorsan._census.backends import (
        CapturingError,
        census,
        census_of_each,
        count,
        count_all,
        has_kernel,
        is_finite,
    )
else:

    def __getattr__(name):
        """A scan needs only the CPU kernel, and the other backends load NumPy."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(f"{__name__}.backends"), name))


__all__ = [
    "CapturingError",
    "Census",
    "Counts",
    "census",
    "census_of_each",
    "combine",
    "count",
    "count_all",
    "has_kernel",
    "is_finite",
    "kernel_code",
]
