"""Overflows in scaled gradients. They are harmless while a loss scaler skips their steps and goes on learning."""

from __future__ import annotations

import math

from tensorsan._analyses.blame.counts import sources_of
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import Taint
from tensorsan._analyses.blame.verdicts import Verdicts
from tensorsan._trace.ops import Role
from tensorsan._trace.records import ScalerStep
from tensorsan._trace.thresholds import LEAST_LOSS_SCALE, LEAST_POWER_OF_TWO_LOSS_SCALE, SKIPS_OF_A_COLLAPSE
from tensorsan._trace.values import DATA, kind_names


class LossScaling:
    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._overflowed: Taint | None = None
        self._skips: dict[int, int] = {}
        """For each optimizer: how many of its steps in a row were skipped."""

    def unscaled(self, op: ShadowOp) -> None:
        """The scaler has looked at these gradients."""
        for taint in sources_of(op):
            if taint.birth.scaled:
                taint.birth.seen_by_scaler = True
                self._overflowed = taint
            elif taint.reportable:
                what = f"{kind_names(taint.kinds)} in a gradient that no loss scale can mend"
                self._verdicts.harm("gradient", what, op.place, op.when, taint)

    def stepped(self, step: ScalerStep) -> None:
        overflowed, self._overflowed = self._overflowed, None
        self._verdicts.scaler_stepped()
        skips = self._skips.pop(step.optimizer, 0) + 1
        if overflowed:
            self._skips[step.optimizer] = skips
            if skips == SKIPS_OF_A_COLLAPSE:
                what = f"{kind_names(overflowed.kinds)} in the gradients of {skips} steps in a row"
                self._verdicts.harm("collapse", what, step.place, step.when, overflowed)

    def ended(self, steps: int) -> None:
        if not steps:
            self._verdicts.ended_without_a_step()
        if steps in self._skips.values() and not self._verdicts.origins:
            self._verdicts.ledger.warn(
                f"the loss scaler skipped every one of the {steps} steps, so nothing was learned"
            )


def factor_of(op: ShadowOp) -> float:
    """The constant by which a scalar product was multiplied."""
    if op.rule.role is Role.RECOUNT:
        return op.inputs[0].factor
    return max([1.0, *op.scalars, *(each.max_abs for each in op.inputs if each.basis != DATA and each.format)])


def is_scaled_by_hand(loss: Shadow) -> bool:
    """A loss scale that the program wrote is a large power of two. The weight of a term seldom is."""
    is_power_of_two = math.frexp(loss.factor)[0] == 0.5
    return loss.factor >= (LEAST_POWER_OF_TWO_LOSS_SCALE if is_power_of_two else LEAST_LOSS_SCALE)
