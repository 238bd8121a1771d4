"""What the terminal says about the statuses of GPU libraries."""

from collections.abc import Iterator, Sequence

from tensorsan._render.row import Row
from tensorsan.status import Explanation


def status_rows(statuses: Sequence[Explanation]) -> Iterator[Row]:
    for status in statuses:
        yield Row(status.name, tone="bad")
