"""Frozen dataclasses to strict JSON and back, led by their type hints, and quick for a table of 100,000 rows."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import operator
import reprlib
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_INFINITIES = ("inf", "-inf")
_EXPECTED = {str: "a string", int: "an integer", bool: "true or false", float: "a number"}
_LONG_TABLE = 64


def encode(value: Any) -> Any:
    """Return `value` as dicts, lists and scalars, with each non-finite number spelled as a string."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(float(value))
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {name: encode(item) for name, item in fields_of(value).items()}
    return value


def fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def dumps(value: Any, margin: str = "\n") -> str:
    """Return `value` as indented JSON, with one line for a list of numbers and for each row of a long table."""
    inner = margin + "  "
    if dataclasses.is_dataclass(value):
        value = fields_of(value)
    if isinstance(value, dict):
        return _enclose("{", (f'"{name}": {dumps(item, inner)}' for name, item in value.items()), "}", margin)
    if not isinstance(value, tuple | list) or not value or isinstance(value[0], int | float | None):
        return json.dumps(encode(value))
    is_table = len(value) > _LONG_TABLE and dataclasses.is_dataclass(value[0])
    return _enclose("[", _table_rows(value) if is_table else (dumps(item, inner) for item in value), "]", margin)


def _enclose(opening: str, lines: Iterator[str], closing: str, margin: str) -> str:
    return f"{opening}{margin}  {f',{margin}  '.join(lines)}{margin}{closing}"


def _table_rows(rows: Sequence[Any]) -> Iterator[str]:
    """Spell a column at a time, since a call of the encoder costs more than a value does."""
    cells: list[str] = []
    columns: list[list[str]] = []
    for name in fields_of(rows[0]):
        values = list(map(operator.attrgetter(name), rows))
        if columns and values.count(values[0]) == len(values):
            cells.append(f'"{name}": {json.dumps(encode(values[0]))}'.replace("%", "%%"))
        else:
            cells.append(f'"{name}": %s')
            columns.append(_column(values))
    return map(f"{{{', '.join(cells)}}}".__mod__, zip(*columns, strict=True))


def _column(values: list[Any]) -> list[str]:
    kinds = set(map(type, values))
    if not kinds <= {*_EXPECTED, types.NoneType}:
        return list(map(functools.cache(lambda value: json.dumps(encode(value))), values))
    if float in kinds and not math.isfinite(sum(filter(None, values))):
        values = encode(values)
    # A line break stands nowhere else in JSON, since one in a string is escaped.
    return json.dumps(values, separators=("\n", ":"))[1:-1].split("\n")


class _MisfitError(ValueError):
    """Its text starts with the path to the field, to which each level adds its own step."""


def decode(kind: type[T], data: object, where: str) -> T:
    """Build the dataclass `kind` from JSON values. A ValueError names the field that does not fit.

    Unknown fields are passed over, since a later version may add some to the same schema.
    """
    try:
        built: T = _decoder(typing.cast(Any, kind))(data)
    except _MisfitError as misfit:
        raise ValueError(f"{where}{misfit}") from None
    return built


@functools.cache
def _decoder(hint: Any) -> Callable[[Any], Any]:
    if hint in _EXPECTED:
        return functools.partial(_decode_scalar, hint)
    if isinstance(hint, types.UnionType):
        present = _decoder(typing.get_args(hint)[0])
        return lambda data: None if data is None else present(data)
    if typing.get_origin(hint) is tuple:
        return functools.partial(_decode_tuple, typing.get_args(hint))
    hints = typing.get_type_hints(hint)
    fields = [(f.name, hints[f.name], _decoder(hints[f.name]), f.default) for f in dataclasses.fields(hint)]
    return functools.partial(_decode_object, hint, fields)


def _decode_scalar(hint: type, data: Any) -> Any:
    if hint is float and data == "nan":
        return math.nan  # tuples compare by identity first, so a report that holds this one equals its copy
    # JSON has one kind of number, and some tools write 21 back as 21.0.
    whole = hint is int and type(data) is float and data.is_integer()
    if type(data) is hint or whole or (hint is float and (type(data) is int or data in _INFINITIES)):
        return hint(data)
    raise _misfit(_EXPECTED[hint], data)


def _decode_tuple(hints: tuple[Any, ...], data: object) -> tuple[Any, ...]:
    if not isinstance(data, list):
        raise _misfit("a list", data)
    if hints[-1] is Ellipsis:
        hints = hints[:1] * len(data)
    if len(hints) != len(data):
        raise _misfit(f"a list of {len(hints)}", data)
    items = []
    try:
        for hint, item in zip(hints, data, strict=True):
            items.append(item if type(item) is hint else _decoder(hint)(item))
    except _MisfitError as misfit:
        raise _MisfitError(f"[{len(items)}]{misfit}") from None
    return tuple(items)


def _decode_object(kind: type, fields: list[tuple[str, Any, Callable[[Any], Any], Any]], data: object) -> Any:
    if not isinstance(data, dict):
        raise _misfit("an object", data)
    values = {}
    try:
        for name, hint, decoder, default in fields:
            if name in data:
                value = data[name]
                values[name] = value if type(value) is hint else decoder(value)
            elif default is dataclasses.MISSING:
                raise _MisfitError(" is missing")
    except _MisfitError as misfit:
        raise _MisfitError(f".{name}{misfit}") from None
    return kind(**values)


def _misfit(expected: str, data: object) -> _MisfitError:
    return _MisfitError(f" should be {expected}, not {reprlib.repr(data)}")
