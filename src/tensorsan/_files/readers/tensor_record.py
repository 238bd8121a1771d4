"""The thirty instructions with which torch.save pickles a plain tensor, matched at once for speed."""

from __future__ import annotations

import re
import struct
from functools import lru_cache
from typing import Any, NamedTuple

INSTRUCTIONS = 30
_NUMBER = rb"(?:K.|M..|J...[\0-\x7f])"
_PARTS = {
    b"get": rb"(h.|j....)",
    b"put": rb"r(....)",
    b"number": b"(%b)" % _NUMBER,
    b"tuple": rb"(%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,8}t)" % ((_NUMBER,) * 4),
}
# After the mark that opens the arguments: the storage's id, an offset, a shape, strides, requires_grad and no hooks.
_RECORD = re.compile(
    rb"\( %(get)b %(get)b X(.)\0\0\0(\d+) %(put)b %(get)b %(number)b t %(put)b Q"
    rb"%(number)b %(tuple)b %(put)b %(tuple)b %(put)b ([\x88\x89]) %(get)b \)R %(put)b t %(put)b R %(put)b" % _PARTS,
    re.DOTALL | re.VERBOSE,
)
_SEVEN_PLACES = struct.Struct("<7I").unpack


class Record(NamedTuple):
    size: int
    identity: tuple[Any, ...]
    """The storage's persistent id."""
    view: tuple[int, tuple[int, ...], tuple[int, ...], bool]
    hooks: Any
    """The class of its empty hooks."""
    places: tuple[int, ...]
    """In the memo, of the storage's key, the id, the shape, the strides, the hooks, the arguments and the tensor."""


def match(data: bytes, memo: dict[int, Any]) -> Record | None:
    if not (found := _RECORD.match(data)):
        return None
    word, kind, length, key, _, device, count, _, offset, shape, _, strides, _, grad, hooks, *_ = found.groups()
    if length[0] != len(key):
        return None
    identity = memo[_number(word)], memo[_number(kind)], key.decode(), memo[_number(device)], _number(count)
    view = _number(offset), _numbers(shape), _numbers(strides), grad == b"\x88"
    places = _SEVEN_PLACES(b"".join(found.group(5, 8, 11, 13, 16, 17, 18)))
    return Record(found.end(), identity, view, memo[_number(hooks)], places)


@lru_cache(1024)
def _number(instruction: bytes) -> int:
    return int.from_bytes(instruction[1:], "little")


@lru_cache(1024)
def _numbers(instructions: bytes) -> tuple[int, ...]:
    return tuple(map(_number, re.findall(_NUMBER, instructions, re.DOTALL)))
