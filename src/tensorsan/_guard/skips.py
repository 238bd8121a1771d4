"""What a guard does with a fault: raise, or log it and go on."""

from __future__ import annotations

from tensorsan._log import log
from tensorsan._render import plain_text
from tensorsan._report import NumericsError, Report


class Skips:
    def __init__(self, on_fault: str, max_skips: int) -> None:
        self._most = max_skips if on_fault == "skip" else None
        self.in_a_row = 0
        """The guard sets it back to 0 after a healthy step."""

    def skip_or_raise(self, report: Report, step: int) -> None:
        text = plain_text(report)
        if self._most is None:
            raise NumericsError(text, report) from None
        if self.in_a_row >= self._most:
            raise NumericsError(f"{text}\n\nStep {step} is past max_skips={self._most} in a row.", report) from None
        self.in_a_row += 1
        message = "Skipped step %d (%d of at most %d in a row): %s"
        log.warning(message, step, self.in_a_row, self._most, text, extra={"report": report})
