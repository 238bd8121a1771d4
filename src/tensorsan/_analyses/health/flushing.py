"""Whether gradients are zero because float16 could not hold them, and not because they truly are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsan import formats
from tensorsan._analyses.health.problems import Level, Problem, worst_first
from tensorsan._analyses.health.updates import Update
from tensorsan._trace import thresholds
from tensorsan._trace.health_records import Floats, UpdateSample

_SMALLEST = formats.get("float16").smallest_subnormal
_ROUNDING = 1e-5
"""What dividing by a loss scale in float32 may cost."""
_FEW = 4


def check_gradients(sample: UpdateSample, updates: Sequence[Update], figures: dict[str, float]) -> Problem | None:
    gradients = [(update, update.gradient) for update in updates if update.gradient is not None]
    if not gradients:
        return None
    names = [name for update, _ in gradients for name in update.names]
    sizes = np.concatenate([update.sizes for update, _ in gradients])
    zeros = np.concatenate([update.sum(gradient == 0) / update.counts for update, gradient in gradients])
    unit = _SMALLEST / (sample.loss_scale or 1)
    flushed = np.concatenate([_is_at_the_floor(*each, unit) for each in gradients]) & (zeros > 0)
    # A parameter with nothing but zeros shows no reason for them. It shares that of most others.
    if 2 * sizes[flushed].sum() > sizes[zeros < 1].sum():
        flushed |= zeros == 1
    in_weights = float((sizes * zeros)[flushed].sum() / sizes.sum())
    total = sum(each.total for each in sample.narrowed)
    at_cast = sum(each.flushed for each in sample.narrowed) / total if 0 < total < np.inf else 0.0
    zero_share = float((sizes * zeros).sum() / sizes.sum())
    figures.update(gradient_zero=zero_share, gradient_flushed=max(in_weights, at_cast))
    if at_cast > in_weights:
        why = f"{at_cast:.0%} of the gradient rounds to zero where the backward pass casts it to float16"
        # Every parameter before the cast has lost that share, whether or not its own gradients are zero.
        flushed = zeros >= min(0.5, zeros.min())
    else:
        why = f"{zero_share:.0%} of the gradients are zero, and those beside them have only their last bit or two left"
    level = sum(max(in_weights, at_cast) >= share for share in thresholds.FLUSHED_SHARES)
    if level:
        why += f", since float16 has no number below {_SMALLEST:.0e}. This affects {{names}}."
        what, named = "Gradients are flushed to zero", worst_first(zip(names, sizes * flushed, strict=True))
        fix = _fix(sample, any(update.samples.format.name == "float16" for update in updates))
        return Problem("gradient_underflow", Level(level), what, why, fix, named, "grad", thresholds.CONFIRMATIONS)
    if sample.largest_gradient == 0 and zero_share == 1:
        why, named = "Nothing is learned by {names}.", worst_first(zip(names, sizes, strict=True))
        fix = "If the model computes in float16, scale the loss. Otherwise see why the loss is flat."
        what = "Every gradient is zero"
        return Problem("gradient_underflow", Level.WARNING, what, why, fix, named, "grad", thresholds.CONFIRMATIONS)
    return None


def _is_at_the_floor(update: Update, gradient: Floats, unit: float) -> Floats:
    """For each parameter: whether its gradients are whole multiples of float16's smallest number, mostly low ones.

    Beside the zeros of a dead ReLU or an unused row, gradients have their usual size.
    """
    units = gradient / unit
    low = (units > 0) & (units <= thresholds.FLUSHED_MEDIAN + _ROUNDING)
    if np.count_nonzero(low) < _FEW:
        return np.zeros(len(update.names), bool)
    off_grid = np.abs(units - np.rint(units)) > _ROUNDING * units
    lows = update.sum(low)
    return np.asarray((update.sum(off_grid) == 0) & (lows > 0) & (2 * lows >= update.sum(units > 0)))


def _fix(sample: UpdateSample, has_float16_weights: bool) -> str:
    if sample.loss_scale is not None:
        return (
            f"The loss scale is only {sample.loss_scale:.3g}. Raise it, and mend the overflows that drove it down, if "
            "any did. Or compute in bfloat16."
        )
    if sample.framework == "jax":
        return "Scale the loss up before the gradient is taken, and the gradients down after. Or compute in bfloat16."
    first = "Keep the trained weights in float32 under torch.autocast, and scale" if has_float16_weights else "Scale"
    return f"{first} the loss with torch.amp.GradScaler. Or compute in bfloat16, which needs no scaler."
