"""Finds which elements of a call's result it made NaN or Inf, and which it only passed on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from tensorsan._frontends.numpy import value_stack
from tensorsan._frontends.numpy.call_sites import package_of
from tensorsan._frontends.numpy.tables import Table, bad_table, floats_of, is_pandas
from tensorsan._report import Values
from tensorsan._trace.evidence import number_text
from tensorsan._trace.input_records import ArrayBirth
from tensorsan._trace.inspector import Array
from tensorsan._trace.places import Place
from tensorsan._trace.spread import spread_of

_SYMBOLS = {"divide": "/", "multiply": "*", "add": "+", "subtract": "-", "power": "**", "remainder": "%"}
_MIXING = "matmul", "dot", "reduce", "accumulate", "reduceat", "vecdot", "matvec", "vecmat"
_DIVISIONS = "divide", "floor_divide", "remainder", "fmod", "divmod"
_COMPUTED_NAN_IS_NEGATIVE = math.copysign(1, float("inf") * 0) < 0


class Error(NamedTuple):
    """One call of a ufunc."""

    op: str
    kinds: set[str]
    operands: Sequence[Any] | None
    """None where the instruction does not show them."""


class Born(NamedTuple):
    table: Table
    mask: Array
    cause: str
    numbers: str | None
    """Such as "0 / 0", for the first element of the mask."""
    infinite: tuple[Array, Array] | None = None
    """If it only made NaN of an operand's Inf: that operand, and its infinite elements."""


def operands_of(frame: FrameType) -> list[Any] | None:
    found = value_stack.operands(frame)
    if found is None:
        return None
    # `x.astype` has its operand inside the method.
    found = [getattr(each, "__self__", None) if type(each) is type(len) else each for each in found]
    return [each for each in found if isinstance(each, np.ndarray | np.generic | int | float | list | tuple)]


def inputs_of(called: FrameType) -> list[Any]:
    """pandas passes a ufunc's operands on in a way that hides them, but has them in a variable."""
    is_ufunc = package_of(called) == "pandas" and called.f_code.co_name == "__array_ufunc__"
    return list(called.f_locals.get("inputs", ())) if is_ufunc else []


def born_in(result: object, error: Error) -> Born | None:
    array = floats_of(result)
    if array is None:
        return None
    made = np.zeros(array.shape, bool)
    if "invalid" in error.kinds:
        made |= np.isnan(array)
    if error.kinds - {"invalid"}:
        made |= np.isinf(array)
    operands = [each for each in map(_numbers, error.operands or ()) if each is not None]
    intact = [each for each in operands if not np.may_share_memory(each, array)]
    fits = error.op not in _MIXING and all(_broadcasts(each.shape, array.shape) for each in operands)
    mask, infinite = made.copy(), None
    for operand in (each for each in intact if each.dtype.kind == "f"):
        mask &= np.isfinite(operand) if fits else np.isfinite(operand).all()
        if (is_inf := np.isinf(operand)).any() and (infinite is None or operand.size > infinite[0].size):
            infinite = operand, is_inf
    if error.operands is None or len(intact) < len(operands):
        mask = _without_operand(mask, array, error, intact if fits else [])
    if not mask.any():
        if infinite is None or "invalid" not in error.kinds:
            return None
        return Born(Table(array), _computed(~np.isfinite(array), array), "domain_error", None, infinite)
    index = np.unravel_index(int(mask.argmax()), mask.shape)
    known = fits and len(intact) == len(operands)
    numbers = [np.broadcast_to(each, array.shape)[index].item() for each in operands] if known else []
    return Born(Table(array), mask, _cause(error, math.isnan(array[index])), _phrase(error.op, numbers))


def carried_into(result: object, parts: Sequence[Born], inputs: Sequence[Any]) -> Born | None:
    """What a call of NumPy's or pandas' Python code returns of the values that were born inside it."""
    table = bad_table(result)
    if table is None:
        return None
    numbers, mask, first = table.numbers, np.zeros(table.numbers.shape, bool), None
    for part in parts:
        inner, own = part.table.numbers, part.mask
        if numbers.size == inner.size == 1 or (inner.ndim != 2 and inner.size == numbers.size):
            inner, own = inner.reshape(numbers.shape), own.reshape(numbers.shape)
        # pandas keeps a DataFrame by columns, one or several to an array.
        if is_pandas(result) and inner.ndim == 2 and numbers.ndim == 2 and _equal(inner.T, numbers):
            inner, own = inner.T, own.T
        before = int(mask.sum())
        if _equal(inner, numbers):
            mask |= own
        elif numbers.ndim == 2 and inner.ndim in (1, 2) and inner.shape[-1] == len(numbers):
            _mark_columns(mask, numbers, np.atleast_2d(inner), np.atleast_2d(own))
        first = first or (part if mask.sum() > before else None)
    for each in inputs:
        if (given := bad_table(each)) and given.numbers.shape == mask.shape and first and not first.infinite:
            mask &= np.isfinite(given.numbers)
    return first._replace(table=table, mask=mask) if first and mask.any() else None


def gaps_in(result: object, arguments: Sequence[Any], cause: str) -> Born | None:
    """The NaNs of a table that pandas has made, but for the columns in which it was given some."""
    table = bad_table(result) if is_pandas(result) else None
    if table is None:
        return None
    mask = np.isnan(table.numbers)
    for argument in arguments:
        # A window or a group keeps its table as `obj`.
        is_view = type(argument).__module__.startswith("pandas.") and not is_pandas(argument)
        given = bad_table(getattr(argument, "obj", None) if is_view else argument)
        if given is None:
            continue
        if not (given.names and table.names and mask.ndim == given.numbers.ndim == 2):
            return None
        had_bad = {given.names[index] for index in np.flatnonzero(~np.isfinite(given.numbers).all(axis=0))}
        # One of those may be in the result under a new name.
        if not (had_bad <= set(table.names) or set(table.names) <= set(given.names)):
            return None
        mask &= np.array([name not in had_bad for name in table.names])
    return Born(table, mask, cause, None) if mask.any() else None


def birth_of(born: Born, place: Place, op: str) -> ArrayBirth:
    array, mask = born.table.numbers, born.mask
    index = tuple(map(int, np.unravel_index(int(mask.argmax()), mask.shape)))
    own = array[mask]
    nan, posinf, neginf = (int(np.count_nonzero(each)) for each in (np.isnan(own), own == np.inf, own == -np.inf))
    values = Values(array.dtype.name, array.shape, nan, posinf, neginf, first_bad=index)
    evidence = born.numbers and born.numbers + (f" at {list(index)}" if index else "")
    return ArrayBirth(place, op, born.cause, evidence, values, spread_of(mask, born.table.names))


def _mark_columns(mask: Array, numbers: Array, columns: Array, own: Array) -> None:
    """Two columns of the result may be alike, so each of the inner ones takes the first that is still free."""
    free = np.flatnonzero(~np.isfinite(numbers).all(axis=0) & ~mask.any(axis=0)).tolist()
    for index in np.flatnonzero(own.any(axis=1)).tolist():
        alike = [each for each in free if _equal(columns[index], numbers[:, each])]
        alike.sort(key=lambda each: not np.array_equal(np.signbit(columns[index]), np.signbit(numbers[:, each])))
        if alike:
            mask[:, alike[0]] = own[index]
            free.remove(alike[0])


def _without_operand(mask: Array, array: Array, error: Error, intact: Sequence[Array]) -> Array:
    """An op in place has overwritten an operand, and so may one on a large temporary array."""
    if error.op in _DIVISIONS and len(intact) == 1 and "over" not in error.kinds:
        by_zero: Array = mask & (intact[0] == 0)
        mask = by_zero if by_zero.any() else mask
    return _computed(mask, array)


def _computed(mask: Array, array: Array) -> Array:
    """Among NaNs of both signs, those with the processor's own are the new ones."""
    is_nan = np.isnan(array)
    kept: Array = mask & (~is_nan | (np.signbit(array) == _COMPUTED_NAN_IS_NEGATIVE))
    return kept if (kept & is_nan).any() else mask


def _cause(error: Error, is_nan: bool) -> str:
    if not is_nan and "over" in error.kinds:
        return "cast_overflow" if error.op == "cast" else "overflow"
    return "division_by_zero" if error.op in _DIVISIONS or not is_nan else "domain_error"


def _phrase(op: str, numbers: Sequence[float]) -> str | None:
    texts = [number_text(number) for number in numbers]
    if op in _SYMBOLS:
        return f"{texts[0]} {_SYMBOLS[op]} {texts[1]}" if len(texts) == 2 else None
    if op == "cast":
        return f"it was {texts[0]}" if texts else None
    return f"{op}({', '.join(texts)})" if texts else None


def _numbers(operand: object) -> Array | None:
    if isinstance(operand, np.ndarray):
        array = np.ndarray.view(operand, np.ndarray)
    elif isinstance(operand, list | tuple) and not all(isinstance(each, int | float | np.number) for each in operand):
        return None
    else:
        array = np.asarray(operand)
    return array if array.dtype.kind in "fiub" and array.size else None


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(own in (1, full) for own, full in zip(shape[::-1], to[::-1], strict=False))


def _equal(one: Array, other: Array) -> bool:
    return one.shape == other.shape and np.array_equal(one, other, equal_nan=True)
