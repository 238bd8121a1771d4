"""What is known of bad values from before they entered a framework. It rides on the record of their entry."""

from __future__ import annotations

from typing import NamedTuple

from tensorsan._report import Values
from tensorsan._trace.places import Place

MISSING = "missing"
"""The cause of the values that a file did not have."""
GAP = "gap"
"""The cause of a NaN that pandas wrote where it had no value, as in the first row after a shift."""


class Spread(NamedTuple):
    """The shape of an array's damage."""

    kind: str
    """One of "all", "columns", "channels", "rows", "slices", "cells" and "vector"."""
    words: str
    """Such as "all of column 2 ('age')"."""


class ArrayBirth(NamedTuple):
    """A call of NumPy or pandas that made a NaN or an Inf, or read missing values."""

    place: Place
    op: str
    cause: str
    evidence: str | None = None
    values: Values | None = None
    spread: Spread | None = None


class InputSource(NamedTuple):
    spread: Spread | None = None
    birth: ArrayBirth | None = None
    """Only one that is shown to have made some of the values."""
    by_position: bool = False
    """Whether nothing shows that but the positions of the bad values."""
    partly: bool = False
    """Whether it did not make all of them."""
    candidates: tuple[ArrayBirth, ...] = ()
    """Those that may have made the rest."""
