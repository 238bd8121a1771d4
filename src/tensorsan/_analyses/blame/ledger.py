"""The account of all births, grouped by line, and the blame's warnings."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

from tensorsan._analyses.blame.causes import OVERFLOWS
from tensorsan._analyses.blame.entries import with_entry
from tensorsan._analyses.blame.suppressor import DELIBERATE, Suppressor
from tensorsan._analyses.blame.taints import Birth, ChainLink, Intent
from tensorsan._analyses.growth import Growth, History
from tensorsan._analyses.peaks import Peaks
from tensorsan._render.op_names import op_name
from tensorsan._report import Finding, Ignored, Note, Report
from tensorsan._trace.places import Place, Spot, line_of, spot_of
from tensorsan._trace.thresholds import LOSS_GROWTH, WEIGHT_GROWTH
from tensorsan._trace.values import kind_names

_MOST_ENTRIES = 1000
# A loss scale cannot cause a division by zero or an invalid operation, but it can cause whatever a fused kernel hides.
_SCALING_CAUSES = OVERFLOWS | {"unknown", "unseen_kernel"}
CAME_IN = "came in with the data"
NO_SYMPTOM = "it reached no symptom"


@dataclasses.dataclass(slots=True)
class _Entry:
    last: Birth
    count: int = 0
    reported: bool = False
    handled: Note | None = None


class Ledger:
    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self._suppressor = Suppressor(ignore, lambda: self.on_note())
        self._entries: dict[tuple[Spot, str], _Entry] = {}
        self.warnings: dict[Note, None] = {}
        self.losses = History("the loss", LOSS_GROWTH)
        self.weights = History("the largest weight", WEIGHT_GROWTH)
        self.peaks = Peaks()
        self._bad_batch: tuple[int, Growth | None] = -1, None
        """The step at which it was last looked for. A step may have thousands of births."""
        self.on_note: Callable[[], None] = lambda: None
        """Called after each new warning or suppressed place."""
        self.scaling = False
        """Whether gradients are being multiplied by a loss scale."""

    def enter(self, birth: Birth) -> None:
        """Count a birth, and add what only the run as a whole can tell about it."""
        if self._suppressor.take(birth):
            return
        link = birth.link
        if link.place.deliberate:
            birth.intent = Intent.IGNORED
        if self.scaling and (birth.rule.remote or (link.when.phase == "backward" and birth.cause in _SCALING_CAUSES)):
            birth.scaled = True
        elif birth.cause in OVERFLOWS:
            birth.growth = self._growth(link.when.step)
        key = spot_of(link.place), link.when.phase
        if key in self._entries or len(self._entries) < _MOST_ENTRIES:
            entry = self._entries.setdefault(key, _Entry(birth))
            if link.when.phase == "backward" and (forward := self._entries.get((key[0], "forward"))):
                before = forward.last.link
                if before.when.step == link.when.step and before.op == link.place.derives:
                    birth.dropped = forward.last.dropped
            entry.reported |= entry.last.reported
            entry.last = birth
            entry.count += 1

    def _growth(self, step: int) -> Growth | None:
        if self._bad_batch[0] != step:
            self._bad_batch = step, self.peaks.bad_batch(self.losses.points())
        # An overflow in the step of the leap itself has its own origin, which says more.
        if (growth := self._bad_batch[1]) and growth.curve[1][0] < step:
            return growth
        return self.weights.divergence() or self.losses.divergence()

    def ignores(self, place: Place) -> bool:
        """Whether a misuse at this place is let pass. If a pattern says so, it is counted as suppressed."""
        return self._suppressor.count(place) or place.deliberate

    def lets_pass(self, link: ChainLink) -> bool:
        """Whether a birth there would be suppressed or deliberate. It counts nothing."""
        return link.place.deliberate or self._suppressor.covers(link)

    def suppresses(self, birth: Birth) -> bool:
        """Whether no symptom may be blamed on this birth."""
        return birth.intent is Intent.IGNORED and self._suppressor.covers(birth.link)

    def blame(self, birth: Birth) -> None:
        birth.reported = True
        if entry := self._entries.get((spot_of(birth.link.place), birth.link.when.phase)):
            entry.reported = True

    def handle(self, birth: Birth, how: str) -> None:
        """The program has dealt with this value. That is a warning, unless the origin also gets a finding."""
        birth.handled = how
        link = birth.link
        entry = self._entries.get((spot_of(link.place), link.when.phase))
        if entry is None or entry.handled is None:
            where = f" in {link.place.node}" if link.place.node else ""
            note = Note(
                f"{kind_names(birth.kinds)} from {birth.composite or op_name(link.called)}{where} {how}",
                *line_of(link.place),
            )
            if entry is None:
                self.warnings[note] = None
            else:
                entry.handled = note
            self.on_note()

    def warn(self, what: str, place: Place | None = None) -> None:
        if len(self.warnings) < _MOST_ENTRIES:
            what += f" in {place.node}" if place and place.node else ""
            if (note := Note(what, *(line_of(place) if place else ()))) not in self.warnings:
                self.warnings[note] = None
                self.on_note()

    def forget(self) -> None:
        for account in (self._entries, self.warnings, self._suppressor.counts):
            account.clear()

    def add_to(self, report: Report, findings: Iterable[Finding]) -> Report:
        return dataclasses.replace(
            report,
            findings=tuple(with_entry(finding, self._suppressor.project) for finding in findings),
            warnings=(*(entry.handled for _, entry in self._not_blamed() if entry.handled), *self.warnings),
            ignored=self.ignored(),
        )

    def ignored(self) -> tuple[Ignored, ...]:
        harmless = (
            Ignored(*spot[:2], entry.last.link.op, _reason(entry.last), entry.count, node=spot[2])
            for spot, entry in self._not_blamed()
            if not entry.handled
        )
        return (*harmless, *self._suppressor.rows())

    def _not_blamed(self) -> list[tuple[Spot, _Entry]]:
        blamed = {spot for (spot, _), entry in self._entries.items() if entry.reported}
        return [(spot, entry) for (spot, _), entry in self._entries.items() if spot not in blamed]


def _reason(birth: Birth) -> str:
    if birth.intent is Intent.IGNORED:
        return DELIBERATE
    if birth.intent is Intent.SENTINEL:
        return "written on purpose, as a mask or a sentinel"
    if birth.scaled:
        return "gradient overflow in a step that the loss scaler skipped"
    what = CAME_IN if birth.intent is Intent.INPUT else birth.cause.replace("_", " ")
    if birth.dropped is not None:
        return f"{what}, but {op_name(birth.dropped.op)} gave a finite result"
    return f"{what}, but {NO_SYMPTOM}"
