"""Which operands' bad values a selection took. Counts cannot tell, but the arrays are at hand."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import numpy as np

from tensorsan._origin.tape import NAN, NEGINF, POSINF, UNCOUNTED, Value


def selected_kinds(which: Any, case: int, array: Any) -> int:
    """The kinds of bad value that `select_n` takes from one of its cases."""
    values = np.asarray(array)
    taken = values[np.broadcast_to(np.asarray(which) == case, values.shape)]
    parts = np.concatenate([taken.real, taken.imag]) if np.iscomplexobj(taken) else taken.astype(np.float64)
    return NAN * bool(np.isnan(parts).any()) | POSINF * (np.inf in parts) | NEGINF * (-np.inf in parts)


def narrowed(value: Value, kinds: int) -> Value:
    """An operand of which only these kinds were taken. It keeps its births, so that they count as dealt with."""
    part = copy.copy(value)
    part.strands = tuple(dataclasses.replace(strand, kinds=strand.kinds & kinds) for strand in value.strands)
    if not kinds:
        part.counts = UNCOUNTED
    return part
