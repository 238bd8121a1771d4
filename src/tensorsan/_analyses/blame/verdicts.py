"""Which symptoms become findings: one for each origin, unless it is suppressed or a loss scaler deals with it."""

from __future__ import annotations

import dataclasses
import time

from tensorsan._analyses.blame.ledger import Ledger
from tensorsan._analyses.blame.taints import Birth, ChainLink, Intent, Taint, TracedSymptom, origin_key
from tensorsan._trace.places import Place, When
from tensorsan._trace.values import kind_names

_MOST_HELD = 100


class Verdicts:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.convicted: list[TracedSymptom] = []
        """Those that are yet to be worded as findings."""
        self.origins: set[object] = set()
        """Of every symptom that was convicted."""
        self._absorbed: dict[object, TracedSymptom] = {}
        self._scaled: dict[object, TracedSymptom] = {}
        """Symptoms in the scaled gradients of this backward pass."""
        self._skipped: dict[object, TracedSymptom] = {}
        """Those of earlier passes that led to no step."""

    def harm(self, kind: str, what: str, place: Place, when: When, taint: Taint) -> None:
        """A value has done harm here."""
        if symptom := self.symptom(kind, what, place, when, taint):
            # Findings go in the order of their symptoms, and an absorbed overflow came first.
            self._absorbed.pop(origin_key(symptom.taint.birth), None)
            self.release_absorbed()
            self.convict(symptom)

    def symptom(self, kind: str, what: str, place: Place, when: When, taint: Taint) -> TracedSymptom | None:
        """With the origin to blame. None if that is suppressed, or if a loss scaler may still deal with it."""
        if self.ledger.suppresses(taint.birth):
            return None
        if taint.birth.scaled and kind not in ("weight", "collapse"):
            _hold(self._scaled, TracedSymptom(kind, what, place, when, taint, time.time()))
            return None
        blamed = self._misuse(kind, place, when, taint) if taint.birth.intent >= Intent.SENTINEL else taint
        return None if blamed is None else TracedSymptom(kind, what, place, when, blamed, time.time())

    def handled(self, taint: Taint, how: str) -> None:
        """The program has dealt with a value itself."""
        if not taint.birth.scaled:
            self.ledger.handle(taint.birth, how)

    def absorbed(self, symptom: TracedSymptom) -> None:
        """An overflow has become a wrong finite number."""
        if not symptom.taint.birth.scaled:
            _hold(self._absorbed, symptom)

    def convict(self, symptom: TracedSymptom) -> None:
        birth = symptom.taint.birth
        self.ledger.blame(birth)
        if (key := origin_key(birth)) not in self.origins:
            self.origins.add(key)
            self.convicted.append(symptom)

    @property
    def holds_absorbed(self) -> bool:
        return bool(self._absorbed)

    def release_absorbed(self, *, all: bool = False) -> None:
        """Report absorbed overflows. One that has also become NaN will soon show a plainer symptom."""
        for key, symptom in list(self._absorbed.items()) if self._absorbed else ():
            if all or not symptom.taint.birth.became_nan or symptom.taint.birth.reported:
                del self._absorbed[key]
                self.convict(symptom)

    def began_backward(self) -> None:
        self._skipped |= self._scaled
        self._scaled.clear()

    def scaler_stepped(self) -> None:
        self._scaled.clear()

    def stepped(self) -> None:
        self._convict_unchecked(self._scaled)
        self._skipped.clear()

    def ended_without_a_step(self) -> None:
        self._convict_unchecked(self._skipped | self._scaled)

    def forget(self) -> None:
        for held in (self.convicted, self.origins, self._absorbed, self._scaled, self._skipped):
            held.clear()

    def _convict_unchecked(self, held: dict[object, TracedSymptom]) -> None:
        """Treat the loss multiplier as a loss scale only if a scaler checked these gradients."""
        for symptom in held.values():
            if not symptom.taint.birth.seen_by_scaler:
                self.convict(symptom)
        held.clear()

    def _misuse(self, kind: str, place: Place, when: When, taint: Taint) -> Taint | None:
        """Blame a deliberate value on the op that summed over it, or the line that chose by it, or else its writer."""
        wrote = taint.birth
        if wrote.intent is Intent.IGNORED and kind not in ("loss", "weight"):
            return None
        link = taint.use or (
            wrote.link if kind in ("loss", "weight") else ChainLink(f"a {kind}", place, when, wrote.link.census)
        )
        if self.ledger.ignores(link.place):
            return None
        wrote.reported = True
        related = wrote.link._replace(role="wrote", what=f"wrote the {kind_names(wrote.kinds)}")
        birth = Birth(link._replace(role="born"), wrote.rule, "misused_sentinel", Intent.ACCIDENT, taint.kinds)
        birth.related = () if link is wrote.link else (related,)
        return dataclasses.replace(taint, birth=birth, passed=0)


def _hold(held: dict[object, TracedSymptom], symptom: TracedSymptom) -> None:
    if len(held) < _MOST_HELD:
        held.setdefault(origin_key(symptom.taint.birth), symptom)
