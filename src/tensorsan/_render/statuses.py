"""What the terminal says about the statuses of GPU libraries."""

import itertools
from collections.abc import Iterator, Sequence

from tensorsan._render import phrases
from tensorsan._render.op_names import op_label
from tensorsan._render.row import Row, section
from tensorsan.status import Explanation
from tensorsan.status._libraries import RESTART, heading

_MOST_RANGES = 8


def status_rows(statuses: Sequence[Explanation]) -> Iterator[Row]:
    """Each status in full, but once for those that mean the same, and then a line for each echo."""
    causes = [status for status in statuses if not status.echo]
    for number, group in enumerate(_grouped(causes)):
        if number:
            yield Row()
        for status in group:
            yield Row(heading(status), tone="bad" if status.failure else "good")
        yield from _detail_rows(group[0])
    echoes = [Row(phrases.join(heading(each), _seen(each)), tone="aside") for each in statuses if each.echo]
    yield from section("echoes", echoes)


def _grouped(statuses: Sequence[Explanation]) -> list[list[Explanation]]:
    groups: dict[object, list[Explanation]] = {}
    for status in statuses:
        alike = status.meaning and not (status.count or status.quotes)
        groups.setdefault(status.meaning if alike else status, []).append(status)
    return list(groups.values())


def _detail_rows(status: Explanation) -> Iterator[Row]:
    culprit = [Row(phrases.place(status.file, status.line), tone="place", source=status.source)] if status.file else []
    if status.op:
        yield from section(
            "from", [*culprit, Row(phrases.join(op_label(status.op), phrases.module(status.module), status.phase))]
        )
    yield from section(
        "seen", [*([Row(_seen(status), tone="place")] if _seen(status) else []), *map(Row, status.quotes)]
    )
    yield from section("detail", (Row(note, prose=True) for note in status.notes))
    for label, text in {"means": status.meaning, "likely": status.causes, "next": status.advice}.items():
        if text:
            yield Row(text, label, "good" if label == "next" else "plain", prose=True)
    if status.sticky:
        yield Row(RESTART, "sticky", "doubt", prose=True)


def _seen(status: Explanation) -> str:
    first = status.log_line and (phrases.place(status.log, status.log_line) or f"line {status.log_line}")
    more = f"and {phrases.count(status.count - 1, 'more line')}" if status.count > 1 else ""
    return phrases.join(f"{first} {more}".strip() if first else "", _ranks(status.ranks))


def _ranks(ranks: Sequence[int]) -> str:
    """Such as "ranks 0-3, 6"."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RANGES]]
    if rest := sum(map(len, runs[_MOST_RANGES:])):
        words.append(f"and {rest:,} more")
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(words)}" if ranks else ""
