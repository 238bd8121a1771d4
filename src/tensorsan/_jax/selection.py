"""Which operands' bad values a selection took. Counts cannot tell, but the arrays are at hand."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import jax

from tensorsan._jax.arrays import value_of
from tensorsan._origin.tape import UNCOUNTED, Value


def selected_kinds(which: Any, case: int, array: Any) -> int:
    """The kinds of bad value that `select_n` takes from one of its cases. Masked scores are too large for the host."""
    return value_of(_taken(which, case, array)).kinds


@jax.jit
def _taken(which: Any, case: int, array: Any) -> Any:
    # Ones stand for the rest, since not every format has a zero.
    return jax.lax.select(which.astype("int32") == case, array, jax.lax.full_like(array, 1))


def narrowed(value: Value, kinds: int) -> Value:
    """An operand of which only these kinds were taken. It keeps its births, so that they count as dealt with."""
    part = copy.copy(value)
    part.strands = tuple(dataclasses.replace(strand, kinds=strand.kinds & kinds) for strand in value.strands)
    if not kinds:
        part.counts = UNCOUNTED
    return part
