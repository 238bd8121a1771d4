"""Folds the cued lines of a block that say the same. A log that is huge may hold little else."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorsan.status._lines import REACH, Block

_LEAD = 24
"""How far before its cue a wording may start."""
_WEIGHTS = np.frombuffer(hashlib.shake_128().digest(8 * REACH), np.uint64)
# PyTorch's own and its C++ log's, torchrun's --tee, mpirun's --tag-output and srun's --label, each with a byte that it
# cannot be without. The first that fits counts.
_RANKS = tuple(
    (byte, re.compile(pattern % rb"(\d{1,6})"))
    for byte, pattern in (
        (b"k", rb"\[rank:? ?%b\]"),
        (b"R", rb"Rank %b\]"),
        (b"f", rb"\[default%b\]"),
        (b"<", rb"\[\d+,%b\]<std"),
        (b":", rb"\n *%b: "),
    )
)


class Repeats(NamedTuple):
    words: bytes
    """The lines from shortly before their cue on, where a time or a thread's number is all zeros."""
    begin: int
    end: int
    """Of the first of the lines."""
    openings: NDArray[np.uint8]
    """A row for each line, with what stands before its cue."""

    def ranks(self) -> set[bytes]:
        text = self.openings.tobytes()
        return set(next((found for byte, rank in _RANKS if byte in text and (found := rank.findall(text))), ()))


def repeats_in(block: Block) -> Iterator[Repeats]:
    """In the order of their first lines."""
    begins, cues, ends = block.cued_lines
    if not cues.size:
        return
    data = np.frombuffer(b"\n" + block.text + bytes(2 * REACH), np.uint8)
    starts = np.maximum(begins, cues - _LEAD)
    rows = _rows(data, starts, ends)
    leads = np.ascontiguousarray(rows[:, :_LEAD])
    digits = leads - ord("0")
    rows[:, :_LEAD] = leads - digits * (digits < 10).view(np.uint8) * _masks(cues - starts, leads.shape[1])
    # Sorting by a hash brings equal rows together, and takes no Python object for each.
    hashes = rows.view(np.uint32) @ _WEIGHTS[: rows.shape[1] // 4]
    order = np.argsort(hashes, kind="stable")
    openings = _rows(data, begins[order] - 1, cues[order])
    openings[:, 0] = ord("\n")
    bounds = [0, *(np.flatnonzero(np.diff(hashes[order])) + 1).tolist(), cues.size]
    for low, high in sorted(itertools.pairwise(bounds), key=lambda run: order[run[0]]):
        first = order[low]
        yield Repeats(rows[first].tobytes().rstrip(b"\0"), int(begins[first]), int(ends[first]), openings[low:high])


def _rows(data: NDArray[np.uint8], starts: NDArray[np.intp], ends: NDArray[np.intp]) -> NDArray[np.uint8]:
    """A row for each stretch, padded with nulls. `data` has one byte before the block's own."""
    width = -(-int((ends - starts).max()) // 4) * 4
    rows = _windows(data, starts + 1, width)
    rows *= _masks(ends - starts, width)
    return rows


def _masks(lengths: NDArray[np.intp], width: int) -> NDArray[np.uint8]:
    """Rows that start with that many ones. Copying them is quicker than comparing."""
    ones_then_zeros = np.repeat(np.array([1, 0], np.uint8), width)
    return _windows(ones_then_zeros, width - lengths, width)


def _windows(data: NDArray[np.uint8], starts: NDArray[np.intp], width: int) -> NDArray[np.uint8]:
    """NumPy copies a row quickest when it is a single item."""
    items = np.ndarray(data.size - width + 1, f"V{width}", data, strides=(1,))[starts]
    return items.view(np.uint8).reshape(-1, width)
