"""The guard's state machine, which knows no framework. An adapter tells it what a step did, and it says what follows.

A window is the backward passes whose gradients go into one update. A fault drops all of it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Literal, NoReturn

from tensorsan._guard.options import GuardEvent, Options
from tensorsan._log import log
from tensorsan._render import plain_text
from tensorsan._report import NumericsError, Report, Unchecked
from tensorsan._report.provenance import stamped


class State(enum.Enum):
    READY = "no backward pass has run since the last update"
    ACCUMULATING = "the window has gradients"
    DROPPING = "the window had a fault, so its later gradients are discarded"
    HELD = "the dropped window's update was held back, as that of any other optimizer will be"


class Event(enum.Enum):
    BACKWARD = enum.auto()
    UPDATE = enum.auto()
    DROP = enum.auto()
    NEXT_WINDOW = enum.auto()
    SAME_WINDOW = enum.auto()
    """What was taken for the next window is the rest of the dropped one."""


_NEXT = {
    (State.READY, Event.BACKWARD): State.ACCUMULATING,
    (State.READY, Event.DROP): State.DROPPING,
    (State.READY, Event.SAME_WINDOW): State.DROPPING,
    (State.ACCUMULATING, Event.SAME_WINDOW): State.DROPPING,
    (State.ACCUMULATING, Event.UPDATE): State.READY,
    (State.ACCUMULATING, Event.DROP): State.DROPPING,
    (State.DROPPING, Event.UPDATE): State.HELD,
    (State.DROPPING, Event.NEXT_WINDOW): State.READY,
    (State.HELD, Event.BACKWARD): State.ACCUMULATING,
    (State.HELD, Event.DROP): State.DROPPING,
    (State.HELD, Event.NEXT_WINDOW): State.READY,
}
"""Any other event leaves the state as it is."""

observers: list[Callable[[GuardEvent], object]] = []
"""They hear of every guard in the process, as `tensorsan run --guard` must."""


class Machine:
    steps_in_process = 0
    """Those of all guards together."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.state = State.READY
        self.step = options.first_step or 0
        """The number of the step under way. Skipped steps count."""
        self.skipped = 0
        self._in_a_row = {"training": 0, "inference": 0}
        """Skips in a row, counted apart so that an evaluation between two updates does not change their count."""

    @property
    def dropped(self) -> bool:
        return self.state is State.DROPPING or self.state is State.HELD

    @property
    def may_skip(self) -> bool:
        """Whether one more training step may be skipped."""
        return self._may_skip("training")

    def on(self, event: Event) -> None:
        """A step ends with its update, or when it is dropped."""
        if event is Event.DROP or (event is Event.UPDATE and not self.dropped):
            self.step += 1
            Machine.steps_in_process += 1
        self.state = _NEXT.get((self.state, event), self.state)

    def passed(self, *, trains: bool = True) -> None:
        """A healthy step ends a run of skips."""
        self._in_a_row["training" if trains else "inference"] = 0

    def fault(self, report: Report, step: int, *, trains: bool = True) -> None:
        """The step has been undone. Raise, unless it is to be skipped."""
        kind, most = "training" if trains else "inference", self.options.max_skips
        if not self._may_skip(kind):
            past = f"\n\nStep {step} is past max_skips={most} in a row." if self.options.on_fault == "skip" else ""
            self.stop(report, step, past)
        self._skip("fault", report, step, kind)

    def stop(self, report: Report, step: int, reason: str = "") -> NoReturn:
        """For a fault that cannot be skipped, such as harmed weights."""
        self._tell("fault", step, self._figures, report)
        raise NumericsError(plain_text(report) + reason, report) from None

    def harmed_at_end(self, report: Report, step: int) -> None:
        """The last update did harm, and the program is past where an error could reach it."""
        log.error("The last update harmed the weights: %s", plain_text(report), extra={"report": report})
        self._tell("fault", step, self._figures, report)

    def spike(self, report: Report, step: int, *, skipped: bool) -> None:
        """A spike never stops a run. Skip one only if `may_skip`."""
        if skipped:
            self._skip("spike", report, step, "training")
            return
        log.warning("Step %d goes on: %s", step, plain_text(report), extra={"report": report})
        self._tell("spike", step, self._figures, report)

    def health(self, report: Report, figures: Mapping[str, float], step: int, *, harmful: bool) -> None:
        """`report` has the findings and the warnings that are new."""
        has_news = bool(report.findings or report.warnings)
        if has_news or figures:
            self._tell("health", step, figures, report if has_news else None)
        if harmful:
            raise NumericsError(plain_text(report), report) from None
        if has_news:
            log.warning("Training health at step %d: %s", step, plain_text(report), extra={"report": report})

    def leave_unchecked(self, why: str) -> None:
        report = Report(unchecked=(Unchecked("the updates", why),))
        log.warning("The guard does not protect this loop: %s.", why)
        self._tell("fault", self.step, {}, report)

    @property
    def _figures(self) -> dict[str, float]:
        return {"skipped_steps": self.skipped}

    def _may_skip(self, kind: str) -> bool:
        return self.options.on_fault == "skip" and self._in_a_row[kind] < self.options.max_skips

    def _skip(self, what: Literal["fault", "spike"], report: Report, step: int, kind: str) -> None:
        self._in_a_row[kind] += 1
        self.skipped += 1
        message = "Skipped step %d (%d of at most %d in a row): %s"
        text = plain_text(report)
        log.warning(message, step, self._in_a_row[kind], self.options.max_skips, text, extra={"report": report})
        self._tell(what, step, self._figures, report, skipped=True)

    def _tell(
        self,
        kind: Literal["fault", "spike", "health"],
        step: int,
        figures: Mapping[str, float],
        report: Report | None,
        *,
        skipped: bool = False,
    ) -> None:
        report = report and stamped(report)
        for callback in filter(None, (*observers, self.options.callback)):
            try:
                callback(GuardEvent(kind, step, figures, report, skipped))
            except Exception as error:  # a tracker that is down must neither end the run nor hide the finding
                log.warning("tensorsan: the guard's callback raised %s: %s", type(error).__name__, error)
