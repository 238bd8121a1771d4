"""What the tape knows of each array: its value once it has been counted, or how to account for it until then."""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from tensorsan import formats
from tensorsan._census import census, has_kernel
from tensorsan._census.result import ravel
from tensorsan._jax.places import Site
from tensorsan._origin.tape import DATA, MASKS, NUMBERS, UNCOUNTED, Value
from tensorsan._views.containers import Walk, is_inert
from tensorsan.formats import Format

_DEEPEST = 32


@dataclasses.dataclass(slots=True, eq=False)
class Record:
    value: Value | None = None
    """None until an op uses it, for an array that came from outside and for a constant."""
    constant: complex | None = None
    """The number that the program wrote, if the array holds nothing else. A cast may have rounded it since."""
    written_at: Site | None = None
    layers: list[Record] | None = None
    """For what a scan stacked, if it is not finite: the record of each iteration's part."""


class Held(NamedTuple):
    array: Any
    record: Record


class Registry:
    """The records of the arrays that the program's own Python code holds. It keeps none of them alive."""

    def __init__(self) -> None:
        self._records: dict[int, tuple[weakref.ref[Any], Record]] = {}

    def get(self, array: Any) -> Record | None:
        entry = self._records.get(id(array))
        return entry[1] if entry else None

    def put(self, held: Held) -> Any:
        if isinstance(held.array, jax.Array | jax.Ref):
            key, records = id(held.array), self._records
            records[key] = weakref.ref(held.array, lambda _: records.pop(key, None)), held.record
        return held.array

    def alive(self) -> list[Record]:
        return [record for _, record in list(self._records.values())]


def literal(number: Any, site: Site) -> Held:
    if np.ndim(number) or dtype_of(number) == jax.dtypes.float0:
        return Held(number, Record())
    return Held(number, Record(constant=np.asarray(number).item(), written_at=site))


def dtype_of(array: Any) -> Any:
    return array.dtype if hasattr(array, "dtype") else getattr(jax.typeof(array), "dtype", None)


@functools.cache
def format_of(dtype: Any) -> Format | None:
    """None for integers, booleans, keys and tokens."""
    return formats.get(dtype) if dtype is not None and jax.numpy.issubdtype(dtype, np.inexact) else None


def value_of(array: Any, basis: int = DATA) -> Value:
    """Count an array. Integers and booleans are never data, unless they are random."""
    dtype, shape = dtype_of(array), getattr(array, "shape", ())
    format = format_of(dtype)
    if format is None:
        return Value(None, None, shape, math.prod(shape), basis).settle(UNCOUNTED)
    if isinstance(array, jax.Ref):
        array = array[...]
    found = census(array if isinstance(array, jax.Array) else np.asarray(array, dtype))
    first = -1 if found.first_bad is None else ravel(found.first_bad, shape)
    counts = found.nan, found.posinf, found.neginf, found.zero, found.subnormal, found.at_max, found.max_abs, first
    return Value(None, format, shape, found.size, basis).settle(counts)


def basis_of(array: Any) -> int:
    """Of an array that came from outside."""
    dtype = dtype_of(array)
    return DATA if format_of(dtype) else MASKS if dtype == np.bool_ else NUMBERS


Likeness = tuple[int, ...]


def likeness(value: Value) -> Likeness:
    """What stays the same when an array with bad values goes through NumPy, which makes another object of it."""
    return value.size, *value.counts[:3], value.counts[7]


class _Leaves(Walk):
    """Finds arrays and numbers without reading them, also among the attributes of objects that are no pytrees."""

    def __init__(self) -> None:
        super().__init__(has_kernel)
        self.found: list[tuple[str, Any]] = []
        self._seen: dict[int, object] = {}

    def visit(self, x: Any, path: str, depth: int = 0) -> None:
        if isinstance(x, jax.Array | jax.Ref | np.ndarray | np.generic | float | complex):
            self.found.append((path, x))
        elif depth < _DEEPEST and id(x) not in self._seen and not is_inert(x) and not isinstance(x, ModuleType):
            self._seen[id(x)] = x
            children = self.children(x)
            if children is None and not callable(x):
                children = ((f".{name}", value) for name, value in getattr(x, "__dict__", {}).items())
            for step, child in children or ():
                self.visit(child, path + step, depth + 1)


def leaves_in(tree: Any, name: str) -> list[tuple[str, Any]]:
    """The arrays and numbers in any container, each with its path."""
    walk = _Leaves()
    walk.visit(tree, name)
    return walk.found


def floats_in(tree: Any, name: str) -> list[tuple[str, Any]]:
    """Those that could hold a NaN, and still hold data."""
    return [(path, leaf) for path, leaf in leaves_in(tree, name) if format_of(dtype_of(leaf)) and not is_deleted(leaf)]


def is_deleted(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()
