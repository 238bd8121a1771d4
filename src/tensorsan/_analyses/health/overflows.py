"""The words for an Inf that finite gradients caused, in an optimizer's moment or in a clipping norm."""

from __future__ import annotations

from tensorsan._analyses.health.problems import Level, Problem, keep_in_float32
from tensorsan._trace.health_records import ClipNorm, MomentOverflow

_BY_VALUE = {"torch": "torch.nn.utils.clip_grad_value_(parameters, 1e4)", "jax": "optax.clip(1e4)"}


def moment_overflow(record: MomentOverflow) -> Problem:
    format, largest = record.format, record.largest_gradient
    why = f"{record.moment_name} holds Inf for {{names}}. "
    if largest is not None and largest * largest > format.max:
        why += f"The square of a gradient of {largest:.3g} is too large for {format.name}. "
    why += f"{record.optimizer_name} divides by its root, and Inf never decays, so those weights will not learn again."
    if format.name == "float16":
        fix = f"{keep_in_float32(record.framework, format.name)}."
    else:
        fix = f"Drop the batch that gave so large a gradient, or clip by value: {_BY_VALUE[record.framework]}."
    fix += " Then reset the optimizer's state, or load one from before the Inf."
    what = "The optimizer's second moment is Inf"
    return Problem("moment_overflow", Level.FINDING, what, why, fix, record.names, record.moment_name)


def clip_overflow(record: ClipNorm) -> Problem:
    why = (
        "The gradients of {names} are finite, but their norm is too large for its format. Clipping divides them by "
        "Inf, which makes them all zero, so the batch teaches nothing."
    )
    fix = (
        f"Drop that batch, or clip by value before clipping by norm: {_BY_VALUE[record.framework]}. If the weights are "
        "float16, keep them in float32."
    )
    return Problem("clip_overflow", Level.FINDING, "The clipping norm overflows", why, fix, record.names, "grad")
