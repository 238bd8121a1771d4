"""Picks out the few lines of a log that may tell of a failure, a block at a time.

A regular expression reads about as fast as this whole module does, and dozens would be needed. So the cues are all
eight bytes long, and NumPy looks them up as integers.
"""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorsan.status._wordings import CUE_LENGTH, cues

BLOCK = 1 << 19
REACH = 1000
"""How far a line is read on each side of its cue."""

_NEWLINE, _RETURN, _ESCAPE = b"\n\r\x1b"
_BLOCKS_AT_ONCE = 16
_LONGEST_COLOUR = 40
_CASE_BITS = int.from_bytes(b" " * CUE_LENGTH)
_PADDING = b" " * _LONGEST_COLOUR


def _among(members: bytes) -> NDArray[np.bool_]:
    return np.isin(np.arange(256), list(members))


def _slots(words: NDArray[Any]) -> NDArray[Any]:
    """A 16-bit hash of four bytes, whatever their case."""
    slots: NDArray[Any] = words | np.uint32(_CASE_BITS >> 32)
    slots *= np.uint32(0x9E3779B1)
    slots >>= np.uint32(16)
    return slots


def _homes(words: NDArray[Any], factor: int) -> NDArray[Any]:
    """A 16-bit hash of eight bytes."""
    homes: NDArray[Any] = (words * np.uint64(factor) >> np.uint64(48)).view(np.int64)
    return homes


_SPACING, _PARAMETERS = _among(b"\t\n\r"), _among(b"0123456789;:?")
_CUES = np.frombuffer("".join(cues()).encode(), "<u8") | np.uint64(_CASE_BITS)
# The first factor that gives each cue a home of its own.
_FACTOR = next(
    factor
    for factor in (pow(0x9E3779B97F4A7C15, power, 1 << 64) for power in itertools.count(1))
    if len(set(_homes(_CUES, factor).tolist())) == len(set(_CUES.tolist()))
)
_CUE_AT_HOME = np.zeros(1 << 16, np.uint64)
_CUE_AT_HOME[_homes(_CUES, _FACTOR)] = _CUES
# Wherever a cue lies, one of its first four runs of four bytes is aligned. For each slot: a bit for each such offset.
_OFFSETS = np.zeros(1 << 16, np.uint8)
for _offset in range(4):
    _OFFSETS[_slots((_CUES >> np.uint64(8 * _offset)).astype(np.uint32))] |= 8 >> _offset


class Block(NamedTuple):
    """A stretch of a log, cleaned of colour codes and stray bytes."""

    text: bytes
    first_line: int
    cued_lines: tuple[NDArray[np.intp], ...]
    """Where each line with a cue begins, where its first cue is, and where it ends."""

    def line_number(self, position: int) -> int:
        return self.first_line + self.text.count(b"\n", 0, position)


def blocks_of(log: IO[bytes]) -> Iterator[Block]:
    kept, done, line = b"", 0, 1
    for fresh in _pieces_of(log):
        text = _cleaned(kept + fresh)
        data = np.frombuffer(text, np.uint8)
        # The last line waits for its end. If it is huge, so does only as much as a cue may need.
        ended = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        stop = max(ended, len(text) - 2 * REACH, done)
        yield Block(text, line, _cued_lines(data, _cues_in(text, done, stop)))
        cut = max(ended, stop - REACH)
        kept, done, line = text[cut:], stop - cut, line + int(np.count_nonzero(data[:cut] == _NEWLINE))


def _pieces_of(log: IO[bytes]) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="ignore")
    # Once the C library has seen a large buffer freed, it stops giving each block's memory back to the system.
    while stretch := log.read(_BLOCKS_AT_ONCE * BLOCK):
        for start in range(0, len(stretch), BLOCK):
            yield decoder.decode(stretch[start : start + BLOCK]).encode()
    yield b"\n"


def _cleaned(text: bytes) -> bytes:
    """Dropping the nulls also makes plain text of UTF-16, which is what PowerShell's `>` writes."""
    data = np.frombuffer(text + _PADDING, np.uint8)
    controls = np.flatnonzero(data < ord(" "))
    controls = controls[~_SPACING[data[controls]]]
    if not controls.size:
        return text
    keep = np.ones(data.size, bool)
    keep[controls] = False
    escapes = controls[data[controls] == _ESCAPE]
    # One near the end may be cut short, and waits for the next block.
    waits = escapes > max(len(text) - _LONGEST_COLOUR, text.rfind(b"\n"), text.rfind(b"\r"))
    keep[escapes[waits]] = True
    inside = escapes[~waits & (data[escapes + 1] == ord("["))] + 1
    keep[inside] = False
    for _ in range(_LONGEST_COLOUR - 2):
        inside += 1
        keep[inside] = _SPACING[data[inside]]
        if not (inside := inside[_PARAMETERS[data[inside]]]).size:
            break
    return data[: len(text)][keep[: len(text)]].tobytes()


def _cues_in(text: bytes, start: int, stop: int) -> NDArray[np.intp]:
    if len(text) < CUE_LENGTH:
        return np.empty(0, np.intp)
    offsets = _OFFSETS.take(_slots(np.frombuffer(text, "<u4", len(text) // 4)), mode="wrap")
    aligned = np.flatnonzero(offsets != 0)
    bits = np.flatnonzero(np.unpackbits(offsets[aligned], bitorder="little").view(bool))
    places = 4 * aligned[bits >> 3] + (bits & 7) - 3
    places = places[slice(*np.searchsorted(places, [start, min(stop, len(text) - CUE_LENGTH + 1)]))]
    words = np.ndarray(len(text) - CUE_LENGTH + 1, "<u8", text, strides=(1,))[places] | np.uint64(_CASE_BITS)
    found: NDArray[np.intp] = places[_CUE_AT_HOME.take(_homes(words, _FACTOR)) == words]
    return found


def _cued_lines(data: NDArray[np.uint8], places: NDArray[np.intp]) -> tuple[NDArray[np.intp], ...]:
    if not places.size:
        return places, places, places
    # A progress bar ends its lines with a bare carriage return.
    breaks = np.concatenate([[-1], np.flatnonzero((data == _NEWLINE) | (data == _RETURN)), [data.size]])
    # A huge line is read in stretches, each from its first cue on.
    lines = np.searchsorted(breaks, places)
    first = np.diff(lines, prepend=-1) != 0
    stretches = (places - np.maximum.accumulate(places * first)) // (REACH // 2)
    first |= np.diff(stretches, prepend=0) != 0
    places, lines = places[first], lines[first]
    return np.maximum(breaks[lines - 1] + 1, places - REACH), places, np.minimum(breaks[lines], places + REACH)
