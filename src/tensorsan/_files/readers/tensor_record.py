"""The thirty instructions with which torch.save pickles a plain tensor, matched at once for speed."""

from __future__ import annotations

import re
import struct
from functools import lru_cache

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


Layout = tuple[int, tuple[int, ...], tuple[int, ...], bool]
"""An offset, a shape, strides and requires_grad."""
Common = tuple[int, int, int, int, Layout, int]
"""What many tensors share. Where the memo has "storage", its class and its device; the storage's length; the layout;
and where the memo has the class of the hooks."""


def match(data: bytes) -> tuple[int, str, Common, tuple[int, ...]] | None:
    """The record's size, its storage's key, and the rest of its content; and last, where the memo is to keep the key,
    the storage's id, the shape, the strides, the hooks, the arguments and the tensor."""
    if not (found := _RECORD.match(data)):
        return None
    length, key = found.group(3, 4)
    if length[0] != len(key):
        return None
    places = _SEVEN_PLACES(b"".join(found.group(5, 8, 11, 13, 16, 17, 18)))
    return found.end(), key.decode(), _common(found.group(1, 2, 6, 7, 9, 10, 12, 14, 15)), places


@lru_cache(1024)
def _common(instructions: tuple[bytes, ...]) -> Common:
    word, kind, device, length, offset, shape, strides, grad, hooks = instructions
    layout = _number(offset), _numbers(shape), _numbers(strides), grad == b"\x88"
    return _number(word), _number(kind), _number(device), _number(length), layout, _number(hooks)


def _number(instruction: bytes) -> int:
    return int.from_bytes(instruction[1:], "little")


def _numbers(instructions: bytes) -> tuple[int, ...]:
    return tuple(map(_number, re.findall(_NUMBER, instructions, re.DOTALL)))
