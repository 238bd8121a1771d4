"""Follows a NaN into the conditions of If and Loop, so that it never decides one in silence."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from tensorsan._analyses.blame.judge import Judge
from tensorsan._analyses.blame.taints import Birth, ChainLink, Intent, Taint
from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.plan import Step
from tensorsan._frontends.onnx.tensors import Tensor
from tensorsan._trace.thresholds import MOST_ORIGINS, MOST_TURNS_ON_NAN
from tensorsan._trace.values import DATA
from tensorsan._trace.values import NAN
from tensorsan._trace.values import Value
from tensorsan._trace.places import When


class Branches:
    """The judge's flags leave out a NaN that came with the input or was written on purpose, and end at a float."""

    def __init__(self, judge: Judge, when: When, report: Callable[[Taint, str, Step], None]) -> None:
        self._judge, self._when, self._report = judge, when, report
        self.deciders: set[Step] = set()
        """The branches and loops that have read a condition."""
        self.following = False
        self._births = weakref.WeakKeyDictionary[Tensor, dict[object, Birth]]()
        """For a live tensor of booleans, or of counts of them: the NaNs that it was worked out from."""
        self._turns: dict[Step, tuple[int, ChainLink]] = {}
        """For a loop: how often a NaN has kept it going, and the last comparison that did."""

    def computed(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        births = {key: birth for tensor in inputs for key, birth in self._births.get(tensor, {}).items()}
        for output in outputs:
            value: Value = output.note
            own = births if value.basis != DATA else {}
            if value.format is None:
                nans = [taint.birth for tensor in inputs for taint in tensor.note.taints if taint.kinds & NAN]
                own = own | {(birth.act.place, birth.tensor): birth for birth in nans if birth.intent < Intent.IGNORED}
            if own:
                self._births[output] = dict(list(own.items())[:MOST_ORIGINS])
                self.following = True

    def decides(self, step: Step, condition: Tensor) -> None:
        self.deciders.add(step)
        value: Value = condition.note
        flags = [flag for flag in value.flags if flag.taint.reportable]
        for birth in (*(flag.taint.birth for flag in flags), *self._births.get(condition, {}).values()):
            self._judge.ledger.handle(birth, f"decides {step.op} in {step.name}")
        compared = [flag for flag in flags if flag.alarm is None]
        if compared:
            self._judge.read(value, f"decides {step.op}", step.place, self._when)
        if step.op != "Loop" or not compared or not condition.array.item():
            self._turns.pop(step, None)
            return
        taint, act = compared[0].taint, compared[0].act
        turns, last = self._turns.get(step, (0, None))
        self._turns[step] = turns + (act is not last), act
        if taint.birth.reported or turns >= MOST_TURNS_ON_NAN:
            self._report(taint, "keeps Loop going", step)
            raise ModelError(f"a NaN decides whether the loop {step.name} goes on, so it might never end")
