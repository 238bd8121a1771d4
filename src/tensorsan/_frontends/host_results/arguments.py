"""Turns an op's settings into plain values, which can be pickled and are equal in every process."""

from __future__ import annotations

import enum
from collections.abc import Mapping

import numpy as np

_MOST_NUMBERS = 8
_PLAIN: tuple[type, ...] = bool, int, float, complex, str


def plain_arguments(settings: Mapping[str, object]) -> tuple[object, ...]:
    """A pair of name and value for each setting that can be told."""
    return tuple((name, told) for name, value in sorted(settings.items()) if (told := plain(value)) is not None)


def plain(value: object) -> object:
    if isinstance(value, enum.Enum | np.dtype):
        return value.name
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist()) if value.size <= _MOST_NUMBERS else None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    # A subclass may belong to the framework, which the process that reads the tape does not load.
    return next((kind(value) for kind in _PLAIN if isinstance(value, kind)), None)
