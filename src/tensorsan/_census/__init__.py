"""The census: one pass over a view, on the CPU, on a GPU, or by the array's own library."""

from tensorsan._census.codes import Counts, kernel_code

__all__ = ["Counts", "kernel_code"]
