"""Second moments that are 0 or Inf, and the steps that come of moments which do not fit together."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsan._analyses.health.problems import Level, Problem, keep_in_float32, worst_first
from tensorsan._analyses.health.updates import Update
from tensorsan._trace import thresholds
from tensorsan._trace.health_records import Floats, MomentOverflow, UpdateSample

_FEW = 4
_NO_LARGER_EPS = "A larger eps only hides this."


def check_underflow(sample: UpdateSample, updates: Sequence[Update], figures: dict[str, float]) -> Problem | None:
    found = [(update, lost) for update in updates if (lost := _underflowed(update)) is not None]
    if not found:
        return None
    scores = [pair for update, lost in found for pair in zip(update.names, update.total(lost), strict=True)]
    share = figures["moment_underflow"] = float(sum(score for _, score in scores) / sum(u.sizes.sum() for u in updates))
    level = sum(share >= least for least in thresholds.UNDERFLOWED_SHARES)
    if not level or sum(np.count_nonzero(lost) for _, lost in found) < _FEW:
        return None
    worst = max(found, key=lambda pair: np.count_nonzero(pair[1]))[0].samples
    format = (worst.moment_format or worst.format).name
    why = (
        f"{worst.moment_name} is 0 for {share:.0%} of the weights although their gradients are not, since the squares "
        f"are too small for {format}. So {sample.optimizer_name} no longer scales the steps of {{names}}."
    )
    if (largest := figures.get("largest_step", 0)) > thresholds.OVERSIZED_STEP:
        why += f" Some are {largest:,.0f} times the learning rate."
    what = "The optimizer's second moment has underflowed"
    fix = _fix_of_underflow(sample.framework, format)
    return Problem("moment_underflow", Level(level), what, why, fix, worst_first(scores), worst.moment_name)


def check_steps(sample: UpdateSample, updates: Sequence[Update], figures: dict[str, float]) -> Problem | None:
    scores: list[tuple[str, float]] = []
    level, worst, largest = Level.FINDING, None, 0.0
    for update in updates:
        if update.settings.rule != "adam" or not (rate := update.settings.rate) or (by_rule := update.by_rule) is None:
            continue
        figures["largest_step"] = max(figures.get("largest_step", 0), float(update.made.max()) / rate)
        allowed = update.spread(rate * _largest_adam_step(update))
        # The moments must call for the step too, or else it is that of another rule, or of a hook.
        times = np.minimum(update.made - update.slack, by_rule) / allowed
        if not (is_oversized := times > thresholds.OVERSIZED_STEP).any():
            continue
        if update.wanted is None:
            is_oversized &= update.samples.second_moment == 0
        steps = update.max(update.made * is_oversized)
        scores += zip(update.names, steps, strict=True)
        if steps.max() / rate > largest:
            worst, largest = update, float(steps.max()) / rate
        usual = np.maximum(update.spread(update.max(update.weight)), np.median(update.weight))
        if (is_oversized & (times > thresholds.HARMFUL_STEP) & (update.made > usual)).any():
            level = Level.HARM
    if worst is None:
        return None
    format, moment = worst.samples.moment_format or worst.samples.format, worst.samples.moment_name
    why = (
        f"{sample.optimizer_name} moved {{names}} by up to {largest * (worst.settings.rate or 0):.3g}, "
        f"which is {largest:,.0f} times the learning rate. "
    )
    if format.name == "float16":
        why += f"The step is divided by the root of {moment}, which has underflowed in float16."
        fix = _fix_of_underflow(sample.framework, format.name)
    else:
        why += f"The step is divided by the root of {moment}, which is far too small for the first moment beside it."
        fix = "Load both moments as they were saved, in float32, or reset the optimizer's whole state."
    if level is Level.HARM:
        fix += f" Resume from before step {sample.step}." if sample.step else ""
    what = "Steps far beyond the learning rate" + (" harm the weights" if level is Level.HARM else "")
    return Problem("oversized_step", level, what, why, fix, worst_first(scores))


def overflow_in(sample: UpdateSample, updates: Sequence[Update]) -> MomentOverflow | None:
    for update in updates:
        samples = update.samples
        if samples.second_moment is not None and (is_inf := np.isposinf(samples.second_moment)).any():
            names = worst_first(zip(update.names, update.total(is_inf), strict=True))
            format, moment = samples.moment_format or samples.format, samples.moment_name
            name, framework = sample.optimizer_name, sample.framework
            return MomentOverflow(name, sample.step, sample.place, names, format, moment, framework=framework)
    return None


def _underflowed(update: Update) -> Floats | None:
    """Where a gradient is below eps, its square would not have counted in any format."""
    samples, gradient = update.samples, update.gradient
    if samples.second_moment is None or gradient is None:
        return None
    limit = ((samples.moment_format or samples.format).smallest_normal / (1 - update.settings.beta2)) ** 0.5
    return np.asarray((samples.second_moment == 0) & (gradient > update.settings.eps) & (gradient < limit))


def _largest_adam_step(update: Update) -> Floats:
    """In units of the rate, for any gradients whatever, by the Cauchy-Schwarz inequality. It is 1 at the first step."""
    beta1, beta2 = update.settings.beta1, np.float64(update.settings.beta2)
    steps, ratio = np.asarray(update.samples.moment_steps, np.float64), beta1**2 / beta2
    terms = steps if ratio == 1 else (1 - ratio**steps) / (1 - ratio)
    return (1 - beta1) / (1 - beta1**steps) * np.sqrt(terms * (1 - beta2**steps) / (1 - beta2))


def _fix_of_underflow(framework: str, format: str) -> str:
    if format != "float16":
        return "Scale the loss up, or give the optimizer its usual eps."
    scaled = "a scaled loss" if framework == "jax" else "a GradScaler"
    return f"{keep_in_float32(framework, format)} and {scaled}. {_NO_LARGER_EPS}"
