"""The blame, extended to keep a copy of each origin's operands for a guard's dump."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from tensorsan._analyses.blame.analysis import Blame
from tensorsan._analyses.blame.shadows import ShadowOp
from tensorsan._analyses.blame.taints import Birth, Intent, TracedSymptom
from tensorsan._report import Finding
from tensorsan._trace.inspector import SavedCall
from tensorsan._trace.places import Line, line_of
from tensorsan._trace.records import Program


class BlameWithCalls(Blame):
    """A copy lies in the op's link of the chain, so it is freed once no symptom can lead back to that op."""

    inspects_every_op = True

    def __init__(self, ignore: Iterable[str] = (), *, keep_going: bool = True) -> None:
        super().__init__(ignore, keep_going=keep_going)
        self.calls: list[SavedCall | None] = []
        """One for each finding."""
        self._last_masks: dict[tuple[Line, str], Birth] = {}

    def judge(self, op: ShadowOp) -> None:
        super().judge(op)
        taints = [taint for output in op.outputs for taint in output.taints]
        if op.inspector is None or not taints:
            return
        call = functools.cache(op.inspector.call)
        inherited = [taint for value in op.inputs for taint in value.taints]
        for taint in taints:
            birth = taint.birth
            is_here = birth.link.place is op.place and birth.rule is op.rule
            if is_here and all(birth is not each.birth for each in inherited):
                birth.link = birth.link._replace(call=call())
                if birth.intent >= Intent.SENTINEL:
                    self._replace_last_mask(birth)
            # The first op that sums over a deliberate value is the origin, if that sum does harm.
            if taint.use is not None and all(taint.use is not each.use for each in inherited):
                taint.use = taint.use._replace(call=call())

    def finding(self, symptom: TracedSymptom, program: Program) -> Finding:
        finding = super().finding(symptom, program)
        self.calls.append(symptom.taint.birth.link.call)
        return finding

    def _replace_last_mask(self, birth: Birth) -> None:
        """One line may mask a large tensor in every layer, so only its last call is kept."""
        key = line_of(birth.link.place), birth.link.op
        if (older := self._last_masks.get(key, birth)) is not birth:
            older.link = older.link._replace(call=None)
        self._last_masks[key] = birth
