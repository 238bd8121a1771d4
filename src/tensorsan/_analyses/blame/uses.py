"""The harm that a non-finite value does where the program reads, saves or keeps it."""

from __future__ import annotations

import time
from collections.abc import Sequence

from tensorsan._analyses.blame.handling import HandedToNumpy, Tests
from tensorsan._analyses.blame.op_symptoms import decided
from tensorsan._analyses.blame.shadows import Shadow
from tensorsan._analyses.blame.taints import Flag, Intent, Taint, TracedSymptom, most_suspect
from tensorsan._analyses.blame.verdicts import Verdicts
from tensorsan._render.op_names import op_name
from tensorsan._trace.records import Use, UseKind
from tensorsan._trace.thresholds import MOST_ELEMENTS
from tensorsan._trace.values import NAN, NEGINF, POSINF, kind_names


class Uses:
    def __init__(self, verdicts: Verdicts, tests: Tests, handed: HandedToNumpy) -> None:
        self._verdicts, self._ledger, self._tests, self._handed = verdicts, verdicts.ledger, tests, handed
        self._by_kind = {
            UseKind.READ: self._read,
            UseKind.EXPORT: self._exported,
            UseKind.TO_NUMPY: self._exported,
            UseKind.UNUSED: self._left_unused,
            UseKind.STATE: self._kept_as_state,
            UseKind.CHECKED: self._checked,
            UseKind.GUARDED: self._checked,
        }

    def judge(self, use: Use, values: Sequence[Shadow]) -> None:
        if use.kind in (UseKind.VALIDATED, UseKind.FACTORISED):
            self._refused(use, values)
        elif use.kind is UseKind.RAISED:
            self._refused(use, [each for each in values if each.flags or any(s.reportable for s in each.taints)])
        else:
            for value in values:
                self._by_kind[use.kind](use, value)

    def _read(self, use: Use, value: Shadow) -> None:
        if self._tests.open:
            self._tests.reached(use.place)
        if self._handed.open:
            self._handed.count_read()
        taint = self._accident_in(use, value)
        # To fill an array, NumPy asks each tensor of one element for its array, and then for its number.
        if taint and not (value.size == 1 and self._handed.holds(taint, use.place)):
            self._harm(use, "read", taint)
        for flag in value.flags:
            if not flag.taint.reportable:
                continue
            if use.answer is not None and (flag.alarm is use.answer or (flag.alarm is None and flag.compared)):
                self._tested(use, flag)
            elif flag.alarm is None:
                decided(self._verdicts, flag)
            elif use.answer is None:
                self._verdicts.handled(flag.taint, "was counted or listed by the program")
        self._verdicts.release_absorbed()

    def _accident_in(self, use: Use, value: Shadow) -> Taint | None:
        """The taint that may not leave the framework. Those that may, but are worth a look, get a warning."""
        for taint in value.taints:
            birth = taint.birth
            if taint.reportable and birth.missing:
                self._verdicts.handled(
                    taint, "is a statistic of values that are all missing; leave it out of any average"
                )
            elif taint.reportable and birth.masklike and birth.log_of_zero and taint.kinds == NEGINF:
                self._verdicts.handled(taint, "is a sum below the format's least number, as for a probability of 0")
            elif taint.reportable:
                return taint
        if any(_is_summed(each) and not (each.use and self._ledger.ignores(each.use.place)) for each in value.taints):
            self._warn(use, value, "a sum over deliberate values gives")
        elif any(taint.looked_up and taint.birth.intent is Intent.SENTINEL for taint in value.taints):
            self._warn(
                use, value, "an index picks a masked element, which gives", "; pick before masking, or leave it out"
            )
        return None

    def _tested(self, use: Use, flag: Flag) -> None:
        """The program has read one boolean that a bad value decided, and will branch on it."""
        taint, birth = flag.taint, flag.taint.birth
        what = f"{kind_names(taint.kinds)} caught by the program's own test"
        birth.seen_by_scaler |= flag.alarm is not None
        if birth.scaled:
            self._verdicts.harm("test", what, use.place, use.when, taint)
            return
        self._verdicts.handled(taint, "was caught by the program's own test")
        in_training = taint.differentiated or taint.in_gradients
        symptom = TracedSymptom("test", what, use.place, use.when, taint, time.time())
        self._tests.add(symptom, guards_step=in_training and not birth.missing, compares=flag.alarm is None)

    def _exported(self, use: Use, value: Shadow) -> None:
        if value.taints and all(map(_is_unwritten, value.taints)):
            self._warn(use, value, "memory that was not yet written gives")
        elif use.kind is UseKind.EXPORT or not value.taints or value.bad == value.size > 1:
            self._read(use, value)
        elif taint := self._accident_in(use, value):
            self._handed_to_numpy(use, value, taint)

    def _handed_to_numpy(self, use: Use, value: Shadow, taint: Taint) -> None:
        if taint.birth.scaled or (taint.learned and taint.spread):
            self._harm(use, "read", taint)
            return
        self._verdicts.handled(taint, "was handed to NumPy")
        # Missing data that has stayed in its place is still only missing.
        if taint.birth.intent is not Intent.INPUT or taint.spread:
            what = f"{kind_names(taint.kinds)} {use.how}"
            numbers = use.inspector.result(0) if use.inspector and value.size <= MOST_ELEMENTS else None
            self._handed.add(TracedSymptom("read", what, use.place, use.when, taint, time.time()), value, numbers)

    def _left_unused(self, use: Use, value: Shadow) -> None:
        for taint in value.taints:
            excused = taint.birth.handled or taint.birth.missing or _is_unwritten(taint)
            if taint.reportable and taint.kinds & NAN and not excused:
                self._harm(use, "unused", taint)
                return

    def _checked(self, use: Use, value: Shadow) -> None:
        """The value must be finite here, deliberate or not."""
        for taint in value.taints[:1]:
            # An overflow of scaled gradients counts only as a collapse.
            kind = "collapse" if use.kind is UseKind.GUARDED and taint.birth.scaled else use.symptom
            self._verdicts.harm(kind, f"{kind_names(value.kinds)} {use.how}", use.place, use.when, taint)

    def _kept_as_state(self, use: Use, value: Shadow) -> None:
        """A weight, a buffer or a gradient may hold a mask."""
        kind = use.symptom
        for taint in value.taints:
            log_of_zero = taint.birth.log_of_zero and taint.kinds == NEGINF and kind == "buffer"
            dormant = taint.birth.masklike or log_of_zero or _is_unwritten(taint)
            if (kind == "weight" and (taint.reportable or taint.kinds & NAN)) or (taint.reportable and not dormant):
                self._harm(use, kind, taint)
                return

    def _refused(self, use: Use, values: Sequence[Shadow]) -> None:
        for flag in (flag for value in values for flag in value.flags if flag.taint.reportable):
            what = f"{kind_names(flag.taint.kinds)} fails {op_name(use.how)}"
            self._verdicts.harm("test", what, use.place, use.when, flag.taint)
        for taint in most_suspect(taint for value in values for taint in value.taints):
            if taint.kinds & NAN or (taint.reportable and taint.kinds & POSINF):
                what = f"{kind_names(taint.kinds)} reaches {op_name(use.how)}"
                if use.kind is UseKind.VALIDATED:
                    self._verdicts.harm("refusal", what, use.place, use.when, taint)
                elif symptom := self._verdicts.symptom("refusal", what, use.place, use.when, taint):
                    # An error that the program catches is its own test of the value.
                    self._verdicts.handled(taint, f"reached {use.how}, and the program went on")
                    self._tests.add(symptom, guards_step=taint.differentiated or taint.in_gradients, compares=False)
                return

    def _harm(self, use: Use, kind: str, taint: Taint) -> None:
        self._verdicts.harm(kind, f"{kind_names(taint.kinds)} {use.how}", use.place, use.when, taint)

    def _warn(self, use: Use, value: Shadow, what: str, fix: str = "") -> None:
        self._ledger.warn(f"{what} {kind_names(value.kinds)} {use.how}{fix}", use.place)


def _is_unwritten(taint: Taint) -> bool:
    return taint.birth.cause == "unwritten_memory" and not taint.computed


def _is_summed(taint: Taint) -> bool:
    intent = taint.birth.intent
    summed = taint.use is not None if intent is Intent.SENTINEL else taint.spread and intent is Intent.PLAUSIBLE
    return summed and not taint.birth.reported
