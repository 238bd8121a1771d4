"""The census of host memory, by the C++ kernel."""

import os

from tensorsan._census._native import (
    COUNT_ADDRESS,
    count,
    crc32,
    crc32_combine,
    instruction_sets,
    limit_threads,
    thread_limit,
    use_instruction_set,
)

__all__ = [
    "COUNT_ADDRESS",
    "count",
    "crc32",
    "crc32_combine",
    "instruction_sets",
    "limit_threads",
    "thread_limit",
    "use_instruction_set",
]

if _threads := os.environ.get("TENSORSAN_THREADS", "").strip():
    if not (_threads.isdecimal() and 0 < int(_threads) <= 4096):
        raise ValueError(f"TENSORSAN_THREADS is {_threads!r}; it must be a number from 1 to 4096")
    limit_threads(int(_threads))
