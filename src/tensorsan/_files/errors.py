"""The words for a file that cannot be read."""

from __future__ import annotations

from typing import Any

from tensorsan import _imports
from tensorsan._errors import TensorsanError


class WrongCallError(TensorsanError, ValueError):
    """The only error that leaves a scan."""


class UnreadableError(TensorsanError):
    """Its text is the cause, and is shown after the file's name."""


def damaged(how: str) -> UnreadableError:
    return UnreadableError(f"damaged: {how}")


def cut_short(missing: int, *, exact: bool = False) -> UnreadableError:
    amount = "1 byte is" if missing == 1 else f"{missing:,} bytes are"
    return UnreadableError(f"cut short: {'' if exact else 'at least '}{amount} missing")


def require(module: str, extra: str) -> Any:
    return _imports.require(module, extra, "reading it", UnreadableError)


def cause_of(error: Exception) -> str:
    """Whatever a parser or a library raises on a file is that file's fault, and must not end the scan."""
    if isinstance(error, UnreadableError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory to read it"
    if isinstance(error, OSError) and error.errno and error.strerror:
        return error.strerror[0].lower() + error.strerror[1:]
    return f"damaged ({type(error).__name__}: {str(error)[:300]})"
