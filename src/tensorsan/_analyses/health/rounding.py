"""How much of an update is lost when it is rounded into the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorsan._analyses.health.problems import Level, Problem, keep_in_float32, worst_first
from tensorsan._analyses.health.updates import Update
from tensorsan._trace import thresholds
from tensorsan._trace.health_records import Floats
from tensorsan.formats import Format

_SMALL_WEIGHT = 0.2
"""Of a parameter's mean magnitude. An eighth of its weights are smaller, and their gaps are 8 times as fine or more."""


class _Loss(NamedTuple):
    """Each array has an entry for each parameter, which stands for all of its elements."""

    wanted: Floats
    kept: Floats
    kept_at_planned_rate: Floats
    active: Floats
    """The elements that should have moved."""
    still: Floats
    """Those of them that did not."""
    missed: Floats
    """How many of the sampled ones among those stochastic rounding would have moved."""


class Rounding:
    """Follows one optimizer from sample to sample."""

    def __init__(self) -> None:
        self.lost: float | None = None
        """The share of the last sampled update."""
        self.elements = 0.0
        self._formats: set[Format] = set()
        self._rate = self._highest_rate = self._largest_step = self._missed = 0.0
        self._was_kept = self._was_decaying = False
        self._missed_in: dict[str, float] = {}

    @property
    def loses_most(self) -> bool:
        return self.lost is not None and self.lost >= thresholds.MOST_OF_AN_UPDATE

    def check(self, updates: Sequence[Update], framework: str) -> Problem | None:
        self.lost = None
        updates = [update for update in updates if update.settings.rate != 0]
        if not updates:
            return None
        if (formats := {update.samples.format for update in updates}) != self._formats:
            self._formats, self._was_kept, self._largest_step = formats, False, 0.0
        rate = max(update.settings.rate or 1.0 for update in updates)
        trend, self._rate = rate - (self._rate or rate), rate
        self._highest_rate = max(self._highest_rate, rate)
        planned = max(update.settings.planned_rate or 0 for update in updates)
        warm_up = planned / rate if planned > self._highest_rate else 1.0
        loss = _Loss(*map(np.concatenate, zip(*(_loss_of(update, warm_up) for update in updates), strict=True)))
        is_plain = all(update.settings.rounds_to_nearest for update in updates)
        wanted, self.elements = float(loss.wanted.sum()), float(loss.active.sum())
        # If no weight moved at all, that is put down to rounding only where nothing else can well explain it.
        if not self.elements or not (wanted or (is_plain and all(map(_is_narrow, formats)))):
            return None
        still = float(loss.still.sum()) / self.elements
        self.lost = min(still, max(0.0, 1 - float(loss.kept.sum()) / wanted)) if wanted else still
        step = wanted / self.elements
        self._largest_step = max(self._largest_step, step / rate)
        # One fall of the rate may be a cut that stays. Only the next sample tells.
        decays, self._was_decaying = self._was_decaying and trend < 0, self.loses_most and trend < 0
        if not self.loses_most:
            self._was_kept, self._missed = True, 0.0
            return None if warm_up > 1 or trend > 0 else self._frozen(updates, loss, is_plain, framework)
        self._missed += float(loss.missed.sum())
        if not is_plain and self._missed < thresholds.MISSED_ROUNDINGS:
            return None
        names = worst_first(zip(_names(updates), loss.still * (2 * loss.still > loss.active), strict=True))
        format = max(updates, key=lambda update: update.total(update.made == 0).sum()).samples.format
        has_converged = self._was_kept and step / rate < thresholds.CONVERGED * self._largest_step
        kept_later = float(loss.kept_at_planned_rate.sum()) / wanted if wanted else 1.0
        passes = kept_later > 1 - thresholds.MOST_OF_AN_UPDATE if warm_up > 1 else trend > 0
        if passes and trend > 0:
            return None
        # Every run that converges, or whose rate decays to 0, ends like this.
        is_ending = passes or has_converged or (self._was_kept and decays)
        is_narrow = _is_narrow(format)
        if is_ending and not is_narrow:
            return None
        # In a wide format, a usual rate is lost only on gradients that are mere noise, as at an optimum.
        is_fault = is_narrow or (not self._was_kept and any(np.median(each.gap) > rate for each in updates))
        level = Level.FINDING if is_fault and not is_ending else Level.WARNING
        at_rate = f"At a learning rate of {rate:.3g}, " if updates[0].settings.rate else "In each step, "
        why = (
            f"{at_rate}{self.lost:.0%} of the update is lost, and {still:.0%} of the weights do not move: their steps "
            f"are under half the gap to the next {format.name} number. Most are in {{names}}."
        )
        what, fix = "Most of the update is lost to rounding", _fix(format, framework)
        return Problem("update_lost", level, what, why, fix, names, confirmations=thresholds.CONFIRMATIONS)

    def _frozen(self, updates: Sequence[Update], loss: _Loss, is_plain: bool, framework: str) -> Problem | None:
        """In a wide format, only a gradient that is mere noise leaves a parameter where it is."""
        formats = [update.samples.format for update in updates for _ in update.names]
        little = 1 - thresholds.FROZEN_SHARE
        is_frozen = (loss.still > thresholds.FROZEN_SHARE * loss.active) & (loss.kept <= little * loss.wanted)
        frozen = [index for index in np.flatnonzero(is_frozen) if _is_narrow(formats[index])]
        names = _names(updates)
        missed = {names[at]: self._missed_in.get(names[at], 0) + loss.missed[at] for at in frozen}
        self._missed_in.update(dict.fromkeys(names, 0.0) | missed)
        frozen = [at for at in frozen if is_plain or missed[names[at]] >= thresholds.MISSED_ROUNDINGS]
        if not frozen:
            return None
        format = formats[frozen[0]]
        return Problem(
            "update_lost",
            Level.WARNING,
            "Some weights are frozen by rounding",
            f"The steps of {{names}} are under half the gap to the next {format.name} number.",
            _fix(format, framework),
            worst_first((names[at], loss.still[at]) for at in frozen),
            confirmations=thresholds.CONFIRMATIONS,
        )


def _loss_of(update: Update, warm_up: float) -> _Loss:
    """`warm_up` is the factor by which the rate is yet to rise."""
    made, wanted = update.made, update.wanted
    if wanted is not None:
        active, kept = wanted > 0, np.minimum(made, wanted + update.gap)
    else:
        active = made > 0 if update.gradient is None else update.gradient > 0
        # Rounding never keeps a weight at 0, but a pruning mask does.
        active &= (update.weight > 0) | (made > 0)
        wanted, kept = _step_of_small_weights(update, active) * active, made * active
    still = active & (made == 0)
    if _carries_remainder(update, still):
        kept, still = wanted, np.zeros_like(still)
    # An estimate is too rough to be scaled up.
    later = wanted * (2 * warm_up * wanted > update.gap) if warm_up > 1 and update.wanted is not None else wanted
    missed = update.sum(np.minimum(wanted / update.gap, 1) * still)
    totals = update.total(wanted), update.total(kept), update.total(later), update.total(active), update.total(still)
    if update.wanted is None and (elements := totals[3].sum()):
        # A parameter with no small weights, such as a norm's, is taken to get steps like the others'.
        missed = np.where(
            totals[0] > 0, missed, update.sum(np.minimum(totals[0].sum() / elements / update.gap, 1) * still)
        )
    return _Loss(*totals, missed)


def _step_of_small_weights(update: Update, active: Floats) -> Floats:
    """Small weights round finely, so their moves show the step that a rule which is not known wanted for all."""
    small = active & (update.weight <= update.spread(_SMALL_WEIGHT * update.sum(update.weight) / update.counts))
    chosen = np.where(update.spread(update.sum(small) > 0), small, active)
    return update.spread(update.sum(update.made * chosen) / np.maximum(update.sum(chosen), 1))


def _carries_remainder(update: Update, still: Floats) -> bool:
    """Whether the optimizer keeps what rounding drops: in a copy of the weights, or as a remainder below their gap."""
    for state in update.samples.other_state:
        for remainder in (state, state - update.samples.after):
            if np.mean(np.abs(remainder) <= 2 * update.gap) > thresholds.FROZEN_SHARE and remainder[still].any():
                return True
    return False


def _is_narrow(format: Format) -> bool:
    return format.bits <= 16


def _names(updates: Sequence[Update]) -> list[str]:
    return [name for update in updates for name in update.names]


def _fix(format: Format, framework: str) -> str:
    if not _is_narrow(format):
        return "Raise the learning rate, or rescale the model so that its weights are near 1."
    return (
        f"{keep_in_float32(framework, format.name)}. Or use an optimizer with stochastic rounding or Kahan summation."
    )
