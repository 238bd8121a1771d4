"""Frozen dataclasses to strict JSON values and back, led by their type hints."""

from __future__ import annotations

import dataclasses
import functools
import math
import reprlib
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

_NON_FINITE = ("nan", "inf", "-inf")
_SCALARS = {str: "a string", int: "an integer", bool: "true or false"}


def encode(value: Any) -> Any:
    """Return `value` as dicts, lists and scalars, with each non-finite number spelled as a string."""
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(float(value))
    return value


def decode(kind: type[T], data: object, where: str) -> T:
    """Build the dataclass `kind` from JSON values. A ValueError names the field that does not fit.

    Unknown fields are passed over, since a later version may add some to the same schema.
    """
    if not isinstance(data, dict):
        raise _mismatch(where, "an object", data)
    fields = {}
    for name, hint, required in _fields(kind):  # type: ignore[arg-type]
        if name in data:
            fields[name] = _decode_value(hint, data[name], f"{where}.{name}")
        elif required:
            raise ValueError(f"{where}.{name} is missing")
    return kind(**fields)


@functools.cache
def _fields(kind: Any) -> tuple[tuple[str, Any, bool], ...]:
    hints = typing.get_type_hints(kind)
    return tuple((f.name, hints[f.name], f.default is dataclasses.MISSING) for f in dataclasses.fields(kind))


def _decode_value(hint: Any, data: Any, where: str) -> Any:
    # JSON has one kind of number, and some tools write 21 back as 21.0.
    if hint is int and isinstance(data, float) and data.is_integer():
        return int(data)
    if hint in _SCALARS:
        if type(data) is not hint:
            raise _mismatch(where, _SCALARS[hint], data)
        return data
    if hint is float:
        if type(data) not in (int, float) and data not in _NON_FINITE:
            raise _mismatch(where, "a number", data)
        return float(data)
    if isinstance(hint, types.UnionType):
        present, _none = typing.get_args(hint)
        return None if data is None else _decode_value(present, data, where)
    if typing.get_origin(hint) is tuple:
        return _decode_tuple(typing.get_args(hint), data, where)
    return decode(hint, data, where)


def _decode_tuple(hints: tuple[Any, ...], data: object, where: str) -> tuple[Any, ...]:
    if not isinstance(data, list):
        raise _mismatch(where, "a list", data)
    if hints[-1] is Ellipsis:
        hints = hints[:1] * len(data)
    if len(hints) != len(data):
        raise _mismatch(where, f"a list of {len(hints)}", data)
    return tuple(_decode_value(hints[index], item, f"{where}[{index}]") for index, item in enumerate(data))


def _mismatch(where: str, expected: str, data: object) -> ValueError:
    return ValueError(f"{where} should be {expected}, not {reprlib.repr(data)}")
