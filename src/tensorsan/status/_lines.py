"""Picks out the few lines of a log that may tell of a failure, a block at a time."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import IO

BLOCK = 1 << 18
REACH = 1000
"""How far a line is read on each side of its cue."""

_COLOURS = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
# Dropping the nulls also makes plain text of UTF-16, which is what PowerShell's `>` writes.
_CONTROLS = bytes([*range(9), 11, 12, *range(14, 27), *range(28, 32), 127])
_ENDINGS = rb"(?:uda|las|slt|dnn|fft|and|ver|rse|ccl|rtc|hip|rrt|gin|ime|ith|n 8)"
"""The last letters of each library's name."""
# Each wording has one of these in it. A search for plain bytes is several times as fast as a pattern that starts with
# them, so a pattern runs only on blocks that have its word.
_CUES = {
    word: re.compile(word + rest)
    for word, rest in {
        b"error": rb"(?:(?<=%b[ _]error)|(?<=%berror)| code \d\d?: | \[(?:cuda|hip)| \d{1,3}: )" % (_ENDINGS, _ENDINGS),
        b"failure": rb"(?<=%b failure)" % _ENDINGS,
        b"_status_": rb"(?!success)",
        b"nccl": rb"(?:unhandled|system|internal|invalid|remote|timeout| warn|\(seqnum)",
        b"cu": rb"(?:fft_|da(?: driver| runtime \(|-capable| gpus are| in forked| unknown))",
        b" memory": rb"(?:(?<=out of memory)|(?<=illegal memory)| for requested)",
        b"assert": rb"(?:(?<=\] assert)|(?<=side assert))(?!ions)",
        b"has_nan ": rb"(?:1|0 has_zero . has_inf (?:1|0 has_denorm 1))",
        b"kernel image": rb"",
        b"driver on your system": rb"",
        b"duplicate gpu": rb"",
    }.items()
}


class Block:
    """A stretch of a log, cleaned of colour codes and stray bytes."""

    def __init__(self, text: bytes, first_line: int, start: int, stop: int) -> None:
        self.text = text
        self._first_line = first_line
        self._start, self._stop = start, stop

    def line_number(self, position: int) -> int:
        return self._first_line + self.text.count(b"\n", 0, position)

    def cued_lines(self) -> Iterator[tuple[int, int, int]]:
        """Yield where each line with a cue begins, where its first cue is, and where it ends."""
        # A progress bar ends its lines with a bare carriage return.
        text = self.text.lower().replace(b"\r", b"\n")
        cues = [
            match.start() for word, cue in _CUES.items() if word in text for match in cue.finditer(text, self._start)
        ]
        end = 0
        for cue in sorted(cues):
            if end <= cue < self._stop:
                earliest = max(cue - REACH, end)
                begin = text.rfind(b"\n", earliest, cue) + 1 or earliest
                end = text.find(b"\n", cue, cue + REACH) + 1 or cue + REACH
                yield begin, cue, end


def blocks_of(log: IO[bytes]) -> Iterator[Block]:
    kept, done, line = b"", 0, 1
    decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="ignore")
    while fresh := log.read(BLOCK):
        text = kept + decoder.decode(fresh).encode().translate(None, _CONTROLS)
        if b"\x1b" in text:
            text = _COLOURS.sub(b"", text)
        # The last line waits for its end. If it is huge, so does only as much as a cue may need.
        ended = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        stop = max(ended, len(text) - 2 * REACH, done)
        yield Block(text, line, done, stop)
        cut = max(ended, stop - REACH)
        kept, done, line = text[cut:], stop - cut, line + text.count(b"\n", 0, cut)
    yield Block(kept, line, done, len(kept))
