"""Folds the cued lines of a block that say the same. A log that is huge may hold little else."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tensorsan.status._lines import REACH, Block

_LEAD = 24
"""How far before its cue a wording may start."""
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
    data = np.frombuffer(b"\n" + block.text + bytes(REACH + _LEAD), np.uint8)
    starts = np.maximum(begins, cues - _LEAD)
    rows = _rows(data, starts, ends)
    leads = rows[:, :_LEAD]
    in_lead = np.arange(leads.shape[1], dtype=np.int16) < (cues - starts).astype(np.int16)[:, None]
    np.putmask(leads, in_lead & (leads - ord("0") < 10), ord("0"))
    firsts: dict[bytes, int] = {}
    words = rows.view(f"S{rows.shape[1]}").ravel().tolist()
    first_of = np.fromiter(map(firsts.setdefault, words, itertools.count()), np.intp, cues.size)
    order = np.argsort(first_of, kind="stable")
    openings = _rows(data, begins[order] - 1, cues[order])
    openings[:, 0] = ord("\n")
    bounds = np.searchsorted(first_of[order], [*firsts.values(), cues.size]).tolist()
    for (text, first), (low, high) in zip(firsts.items(), itertools.pairwise(bounds), strict=True):
        yield Repeats(text, int(begins[first]), int(ends[first]), openings[low:high])


def _rows(data: NDArray[np.uint8], starts: NDArray[np.intp], ends: NDArray[np.intp]) -> NDArray[np.uint8]:
    """A row for each stretch, padded with nulls. `data` has one byte before the block's own."""
    lengths = (ends - starts).astype(np.int16)
    width = int(lengths.max())
    rows: NDArray[np.uint8] = sliding_window_view(data, width)[starts + 1]
    rows *= np.arange(width, dtype=np.int16) < lengths[:, None]
    return rows
