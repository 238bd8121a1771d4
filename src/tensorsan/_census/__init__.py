"""The census: one pass over a view, on the CPU, on a GPU, or by the array's own library."""

from tensorsan._census.backends import CapturingError, census, census_of_each, count, count_all, has_kernel, is_finite
from tensorsan._census.codes import Counts, kernel_code
from tensorsan._census.result import Census, combine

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
