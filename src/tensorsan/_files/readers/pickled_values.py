"""The inert values that stand for a pickle's objects."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorsan._files.regions import Region, decoded, in_memory


class Global(NamedTuple):
    module: str
    name: str


class Text(NamedTuple):
    """A long string, as UTF-8."""

    region: Region


class Object:
    """What would have been built by calling `maker`, or a dict if there is none."""

    __slots__ = ("arguments", "items", "maker", "pairs", "state")

    def __init__(self, maker: Any = None, arguments: Any = ()) -> None:
        self.maker = maker
        self.arguments = arguments
        self.state: Any = None
        self.items: list[Any] | None = None
        self.pairs: list[Any] | None = None
        """Keys and values in turn."""

    @property
    def name(self) -> str:
        return self.maker.name if type(self.maker) is Global else ""

    def entries(self) -> list[tuple[Any, Any]]:
        return list(zip(self.pairs[::2], self.pairs[1::2], strict=True)) if self.pairs else []

    def fields(self) -> dict[str, Any]:
        """The attributes of an instance, or the entries of a dict that have strings as keys."""
        holder = self.state if type(self.state) is Object else self
        return {key: value for key, value in holder.entries() if type(key) is str}


def bytes_in(value: Any) -> Region | None:
    """Before protocol 3, bytes are pickled as a call that encodes a string as Latin-1."""
    if type(value) is Region:
        return value
    if type(value) is bytes:
        return in_memory(value)
    if type(value) is not Object or value.name not in ("encode", "bytes") or type(value.arguments) is not tuple:
        return None
    text = value.arguments[0] if value.arguments else ""
    if type(text) is str:
        return in_memory(text.encode("latin-1", "replace"))
    if type(text) is not Text:
        return None

    def blocks() -> Iterator[bytes]:
        return (piece.encode("latin-1") for piece in codecs.iterdecode(text.region.blocks(), "utf-8"))

    return decoded(blocks, sum(map(len, blocks())))
