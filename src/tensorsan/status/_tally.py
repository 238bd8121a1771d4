"""Folds the failures of logs into one entry for each status, and puts causes before their echoes."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, field
from typing import IO

from tensorsan.status._libraries import RUNTIMES
from tensorsan.status._lines import REACH, Block, blocks_of
from tensorsan.status._model import Explanation, Status
from tensorsan.status._phrases import SEQUELS
from tensorsan.status._repeats import Repeats, repeats_in
from tensorsan.status._table import follows
from tensorsan.status._wordings import failures_in, notes_on, own_words, same_status

_MOST_REMEMBERED = 10_000
_MOST_QUOTES = 3
_MOST_STATUSES = 1000
_LONGEST_QUOTE = 400
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_CODES = re.compile(rb"(?:rror|ailure|code|\[e\]|_nan|_inf|_denorm)\D{0,40}(\d+)")
"""The numbers that may decide what a line tells of."""
_ADDRESS = re.compile(rb"0x[0-9a-f]+")
_ECHO_DEPTHS = {None: 0, "runtime": 1, "anything": 2, "even a vague one": 3}


@dataclass
class _Entry:
    status: Status
    log: str | None
    log_line: int
    count: int = 0
    ranks: set[bytes] = field(default_factory=set)
    quotes: dict[str, str] = field(default_factory=dict)
    """By what is left without the digits, so that repeats fold."""
    notes: dict[str, None] = field(default_factory=dict)
    only_sums_up: bool = True

    @property
    def depth(self) -> int:
        return _ECHO_DEPTHS["even a vague one" if self.only_sums_up else follows(self.status)]

    def quote(self, line: str) -> None:
        self.only_sums_up &= bool(SEQUELS.search(line))
        if len(self.quotes) < _MOST_QUOTES and (words := own_words(line)):
            words = words if len(words) <= _LONGEST_QUOTE else words[:_LONGEST_QUOTE] + "..."
            self.quotes.setdefault(re.sub(r"0x\w+|\d+", "", words), words)
        if len(self.notes) < _MOST_QUOTES:
            self.notes.update(dict.fromkeys(notes_on(line)))


class Tally:
    def __init__(self) -> None:
        self._entries: dict[Status, _Entry] = {}
        self._known: dict[object, list[_Entry]] = {}
        """What each line told of. A log that is huge says the same again and again."""
        self.short_text: str | None = None
        """The last log, if it was only one short line."""

    def read(self, log: IO[bytes], name: str | None = None) -> None:
        for number, block in enumerate(blocks_of(log)):
            if not number:
                short = len(block.text) <= REACH and len(block.text.strip().splitlines()) == 1
                self.short_text = block.text.decode(errors="ignore") if short else None
            for repeats in repeats_in(block):
                entries = self._recall(repeats, block, name)
                ranks = repeats.ranks() if entries else ()
                for entry in entries:
                    entry.count += len(repeats.openings)
                    entry.ranks.update(ranks)

    def explanations(self) -> tuple[Explanation, ...]:
        entries = list(self._entries.values())
        echoes = [_is_echo(entry, entries[:index], entries) for index, entry in enumerate(entries)]
        ordered = sorted(zip(echoes, entries, strict=True), key=lambda pair: (pair[0], pair[1].depth))
        return tuple(
            Explanation(
                **asdict(entry.status),
                echo=echo,
                count=entry.count,
                ranks=tuple(sorted(set(map(int, entry.ranks)))),
                log=entry.log,
                log_line=entry.log_line,
                quotes=tuple(entry.quotes.values()),
                notes=tuple(entry.notes),
            )
            for echo, entry in ordered
        )

    def _recall(self, repeats: Repeats, block: Block, name: str | None) -> list[_Entry]:
        words = _ADDRESS.sub(b"", repeats.words)
        key = words.translate(_ZEROS), *_CODES.findall(words.lower())
        if key not in self._known:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._known[key] = self._meet(block, repeats.begin, repeats.end, name)
        return self._known[key]

    def _meet(self, block: Block, begin: int, end: int, name: str | None) -> list[_Entry]:
        line = block.text[begin:end].decode(errors="ignore").replace("\ufeff", "")
        entries = []
        for status in failures_in(line):
            if status not in self._entries and len(self._entries) < _MOST_STATUSES:
                self._entries[status] = _Entry(status, name, block.line_number(begin))
            if entry := self._entries.get(status):
                entry.quote(line)
                entries.append(entry)
        return entries


def _is_echo(entry: _Entry, earlier: list[_Entry], everyone: list[_Entry]) -> bool:
    """Order says little about a vague failure: ranks and a kernel's own messages reach the log late."""
    if entry.depth >= _ECHO_DEPTHS["anything"]:
        return any(other.depth < entry.depth for other in everyone)
    if entry.depth:
        return any(other.status.library in RUNTIMES and not other.depth for other in everyone)
    return any(_leads_to(other, entry) for other in earlier)


def _leads_to(first: _Entry, later: _Entry) -> bool:
    if same_status(first.status, later.status):
        return True
    same_process = not (first.ranks and later.ranks) or not first.ranks.isdisjoint(later.ranks)
    return first.status.sticky and same_process and not later.status.out_of_memory
