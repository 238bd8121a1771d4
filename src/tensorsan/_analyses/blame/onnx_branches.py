"""Follows a NaN into the conditions of If and Loop, so that it never decides one in silence."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from tensorsan._analyses.blame.shadows import Shadows
from tensorsan._analyses.blame.taints import Birth, ChainLink, Intent
from tensorsan._analyses.blame.verdicts import Verdicts
from tensorsan._trace.onnx_records import Branch, NodeOp
from tensorsan._trace.places import Place
from tensorsan._trace.records import Use, UseKind
from tensorsan._trace.thresholds import MOST_ORIGINS, MOST_TURNS_ON_NAN
from tensorsan._trace.values import DATA, NAN, Value


class Branches:
    """Flags alone would leave out a NaN that came with the input or was written on purpose, and end at a float."""

    def __init__(self, shadows: Shadows, verdicts: Verdicts, judge_use: Callable[[Use], None]) -> None:
        self._shadows, self._verdicts, self._judge_use = shadows, verdicts, judge_use
        self.endless_loop: Place | None = None
        """A loop that a NaN keeps going."""
        self._births = weakref.WeakKeyDictionary[Value, dict[object, Birth]]()
        """For live booleans, or counts of them: the NaNs that they were worked out from."""
        self._turns: dict[Place, tuple[int, ChainLink]] = {}
        """For a loop: how often a NaN has kept it going, and the last comparison that did."""

    def computed(self, op: NodeOp) -> None:
        if not self._births and all(value.finite for value in op.inputs):
            return
        carried = {key: birth for value in op.inputs for key, birth in self._births.get(value, {}).items()}
        for output in op.outputs:
            births = carried if output.basis != DATA else {}
            if output.format is None:
                births = births | self._nans_in(op)
            if births:
                self._births[output] = dict(list(births.items())[:MOST_ORIGINS])

    def decided(self, branch: Branch) -> None:
        condition, place = branch.condition, branch.place
        flags = [flag for flag in self._shadows.of(condition).flags if flag.taint.reportable]
        for birth in (*(flag.taint.birth for flag in flags), *self._births.get(condition, {}).values()):
            self._verdicts.ledger.handle(birth, f"decides {branch.op} in {place.node}")
        compared = [flag for flag in flags if flag.alarm is None]
        if compared:
            self._judge_use(Use(UseKind.READ, [condition], f"decides {branch.op}", place, branch.when))
        if not (compared and branch.repeats):
            self._turns.pop(place, None)
            return
        taint, link = compared[0].taint, compared[0].link
        turns, last = self._turns.get(place, (0, None))
        self._turns[place] = turns + (link is not last), link
        if taint.birth.reported or turns >= MOST_TURNS_ON_NAN:
            self._verdicts.harm("choice", "NaN keeps Loop going", place, branch.when, taint)
            self.endless_loop = place

    def _nans_in(self, op: NodeOp) -> dict[object, Birth]:
        nans = [taint.birth for value in op.inputs for taint in self._shadows.of(value).taints if taint.kinds & NAN]
        return {(birth.link.place, birth.tensor): birth for birth in nans if birth.intent < Intent.IGNORED}
