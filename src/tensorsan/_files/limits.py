"""The limits on what a file may ask for, and the words for a file that cannot be read."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from tensorsan._errors import TensorsanError

HEADER_BYTES = 100_000_000
TENSORS = 500_000
NAME_LENGTH = 4096
NESTING = 200
NESTED_ARCHIVES = 4
PICKLE_INSTRUCTIONS = 16_000_000
# A file may unpack to this many bytes, and this many more for each of its own.
UNPACKED_BYTES = 4 << 30
UNPACKED_RATIO = 100
# What a library may have to decode at once.
CHUNK_BYTES = 4 << 30
# A view whose values overlap may have this many, or this many for each one that is stored.
OVERLAPPING_VALUES = 1 << 24
OVERLAP_RATIO = 1024
# This many bytes of no known format are not passed over without a warning.
UNKNOWN_FILE_BYTES = 1 << 20


class UnreadableError(TensorsanError):
    """Its text is the cause, and is shown after the file's name."""


def within(limit: int, amount: int, what: str) -> int:
    if amount > limit:
        raise UnreadableError(f"past the limit of {limit:,} {what}")
    return amount


def damaged(how: str) -> UnreadableError:
    return UnreadableError(f"damaged: {how}")


def cut_short(missing: int, *, exact: bool = False) -> UnreadableError:
    amount = "1 byte is" if missing == 1 else f"{missing:,} bytes are"
    return UnreadableError(f"cut short: {'' if exact else 'at least '}{amount} missing")


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UnreadableError(f"reading it needs {module}: pip install 'tensorsan[{extra}]'") from None


def cause_of(error: Exception) -> str:
    """Whatever a parser or a library raises on a file is that file's fault, and must not end the scan."""
    if isinstance(error, UnreadableError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory to read it"
    if isinstance(error, OSError) and error.errno and error.strerror:
        return error.strerror[0].lower() + error.strerror[1:]
    return f"damaged ({type(error).__name__}: {str(error)[:300]})"
