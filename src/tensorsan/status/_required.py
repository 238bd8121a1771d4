"""TensorRT fails by logging an error and returning None or False. This puts the two together again."""

import collections
import threading
from typing import TypeVar

from tensorsan.status._explain import explain_log
from tensorsan.status._failing import fail, is_boolean
from tensorsan.status._table import lookup

T = TypeVar("T")

_MOST_ERRORS = 8
_errors: collections.deque[tuple[int, str]] = collections.deque(maxlen=64)
"""Each with the thread that logged it."""
_lock = threading.RLock()


def remember(error: str) -> None:
    """Keep an error that TensorRT has logged or recorded, for the next `require`."""
    with _lock:
        _errors.append((threading.get_ident(), error))


def require(obj: T | None, what: str) -> T:
    """Return `obj`, unless it is None or False: then raise TensorRTError with the errors since the last `require`."""
    if obj is not None and not (is_boolean(obj) and not obj):
        if _errors:
            _take(threading.get_ident())
        return obj
    # A builder may log from threads of its own.
    logged = list(dict.fromkeys(_take(threading.get_ident()) or _take(None)))[-_MOST_ERRORS:]
    found = explain_log("\n".join(logged))
    status = lookup("tensorrt", next((each.code for each in found if each.library == "tensorrt"), "UNSPECIFIED_ERROR"))
    cause = found[0] if found and found[0].library != "tensorrt" else None
    fail(status, f"{what} (got {obj})", "raise", logged, cause)
    raise AssertionError("unreachable")


def _take(thread: int | None) -> list[str]:
    with _lock:
        taken = [entry for entry in _errors if thread in (None, entry[0])]
        for entry in taken:
            _errors.remove(entry)
    return [text for _, text in taken]
