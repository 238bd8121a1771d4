"""Verifies a zip's checksums from the CRCs of the pieces that the census read, so that no tensor is read twice."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorsan._census import cpu
from tensorsan._files.regions import Region

Stretch = tuple[int, int, int]
"""Where some bytes begin and end in their source, and their CRC-32."""
MISMATCH = "damaged: it fails its zip checksum"


class Checksum(NamedTuple):
    """The CRC-32 that an archive states for one of its members."""

    member: str
    region: Region
    crc: int | None
    """None if a decoder verifies the member, which it does only when `region`, the last byte, is read."""


def cover(region: Region, stretches: Sequence[Stretch]) -> Iterator[tuple[int, int, int | None]]:
    """Cut the region into some of the sorted `stretches` and the gaps between them, which have no CRC.

    Stretches overlap where tensors share a storage.
    """
    position, end = region.start, region.start + region.size
    at = bisect_left(stretches, (position,))
    while at < len(stretches) and (begin := stretches[at][0]) < end:
        if stretches[at][1] > end:
            at += 1
            continue
        if begin > position:
            yield position, begin, None
        yield stretches[at]
        position = stretches[at][1]
        at = bisect_left(stretches, (position,), at + 1)
    if position < end:
        yield position, end, None


def holds(checksum: Checksum, stretches: Sequence[Stretch]) -> bool:
    """`stretches` cover the checksum's region, in order."""
    crc = 0
    for begin, end, part in stretches:
        crc = cpu.crc32_combine(crc, part, end - begin) if crc else part
    return checksum.crc in (None, crc)
