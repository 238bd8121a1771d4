"""What a check does about an abnormal value, from words, rocBLAS's numbers or TENSORSAN_CHECK."""

from __future__ import annotations

import enum
import operator
import os
import re
from functools import lru_cache
from typing import Any

VARIABLE = "TENSORSAN_CHECK"


class Mode(enum.Flag):
    """What a check does. NaN and Inf are abnormal; zero never is."""

    OFF = 0
    INFO = 1
    """Log every census."""
    WARN = 2
    """Log a warning for an abnormal array."""
    FAIL = 4
    """Raise NumericsError for an abnormal array."""
    SUBNORMAL = 8
    """Count subnormals as abnormal. rocBLAS's bit 8 means the opposite."""

    # Enum's own is written in Python, and takes half the time that a check that is off may.
    __hash__ = object.__hash__


Setting = Mode | str | int | None
INFO, WARN, FAIL, SUBNORMAL = (flag.value for flag in Mode)
EVERY_COUNT = INFO | SUBNORMAL
"""Without these flags, all that matters is whether an array is finite."""

# os.environ.get() takes longer than a check that is off may, so its table is read directly.
ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
KEY = os.fsencode(VARIABLE)
OFF = (b"off", "off", Mode.OFF, b"0", b"OFF")

_WORDS = {name.lower(): flag.value for name, flag in Mode.__members__.items()}


def is_off(mode: Setting) -> bool:
    """A quick test, which Dynamo can trace, for the usual spellings. `bits_of` knows them all."""
    return (ENVIRONMENT.get(KEY) if mode is None else mode) in OFF


def bits_of(mode: Setting) -> int:
    """Return the flags that are in force, as an integer; 0 if checks are off."""
    try:
        return parse(ENVIRONMENT.get(KEY) if mode is None else mode)
    except TypeError:
        raise TypeError(_choices("mode", mode)) from None


@lru_cache(64, typed=True)
def parse(setting: Any) -> int:
    """`setting` is a mode, or the variable's value: bytes, or None if it is not set."""
    if setting is None or setting == b"":
        return FAIL
    if isinstance(setting, Mode):
        return _with_action(setting.value)
    if isinstance(setting, bool):
        raise TypeError(setting)
    source, given = (VARIABLE, os.fsdecode(setting)) if isinstance(setting, bytes) else ("mode", setting)
    number = _c_integer(given) if isinstance(given, str) else operator.index(given)
    if number is not None and 0 <= number <= 15:
        return number ^ SUBNORMAL if number & ~SUBNORMAL else 0
    words = set(re.split(r"[\s,|+]+", str(given).strip().lower()))
    if not words <= _WORDS.keys() or ("off" in words and len(words) > 1):
        raise ValueError(_choices(source, given))
    return _with_action(sum(_WORDS[word] for word in words))


def _with_action(bits: int) -> int:
    """Asking for subnormals alone must not turn checks off."""
    return bits | FAIL if bits == SUBNORMAL else bits


def _c_integer(text: str) -> int | None:
    for pattern, base in (("0x[0-9a-f]+", 16), ("0[0-7]*", 8), ("[1-9][0-9]{0,9}", 10)):
        if re.fullmatch(pattern, text.strip().lower()):
            return int(text, base)
    return None


def _choices(source: str, given: object) -> str:
    return (
        f"{source} is {given!r}; the choices are off, or any of info, warn, fail and subnormal joined by commas, "
        "or one of rocBLAS's numbers from 0 to 15"
    )
