"""The GPU errors that a failed program's processes died of."""

from collections.abc import Sequence
from dataclasses import replace

from tensorsan._launch.mailbox import DIED, Mailbox
from tensorsan._launch.process_report import Part
from tensorsan._report import Unchecked
from tensorsan.status import Explanation
from tensorsan.status._explain import explain_log

_CAUGHT = "No process ended with this exception, so the program may have failed for another reason."
_AFTER_THE_FAULT = Unchecked("the last ops on the GPU", "a kernel died, after which nothing can be read from it")


def with_one_gap(part: Part) -> Part:
    """The tracer fails on every op once a kernel has died. That is one gap, and no fault of the tracer's."""
    gaps = (
        _AFTER_THE_FAULT if any(status.sticky for status in explain_log(gap.why)) else gap
        for gap in part.report.unchecked
    )
    return replace(part, report=replace(part.report, unchecked=tuple(dict.fromkeys(gaps))))


def gpu_errors(mailbox: Mailbox, parts: Sequence[Part]) -> tuple[Explanation, ...]:
    """Those of the uncaught exceptions, with what the tracers know of them, root cause first."""
    last_words = "".join(mailbox.texts(DIED))
    fatal = {status.name for status in explain_log(last_words)}
    # A process that died of something else had recovered from its error, as a search for the batch size does.
    raised = [
        status
        for part in parts
        for status in part.statuses
        if status.sticky or status.name in fatal or not mailbox.is_marked(DIED, part.pid)
    ]
    quotes = "".join(f"{quote}\n" for status in raised for quote in status.quotes)
    statuses = []
    for status in explain_log(quotes + last_words):
        # The rank whose own op is to blame knows the most.
        seen = max(
            (each for each in raised if each.name == status.name), key=lambda each: bool(each.op), default=status
        )
        notes = seen.notes if status.name in fatal or status.sticky else (*seen.notes, _CAUGHT)
        statuses.append(replace(seen, echo=status.echo, ranks=status.ranks, notes=notes, count=0, log_line=None))
    return tuple(statuses)
