"""Reads an optimizer's settings and finds its moments, by the names that optimizers share."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._trace.health_records import Settings

FIRST_MOMENTS = "exp_avg", "momentum_buffer", "state1"
SECOND_MOMENTS = "max_exp_avg_sq", "exp_avg_sq", "state2", "square_avg", "sum"
"""Those that have an element for each weight."""
SUMS_OF_SQUARES = *SECOND_MOMENTS, "variance", "row_var", "col_var", "exp_avg_sq_row", "exp_avg_sq_col", "absmax2"

_PLAIN = Tensor, torch.nn.Parameter


def settings_of(optimizer: object, group: Mapping[str, Any]) -> Settings:
    """A rate that lies on a GPU is left out."""
    betas = group.get("betas")
    betas = [_number(each) for each in betas] if isinstance(betas, tuple | list) else []
    eps, rule, beta1, beta2 = _number(group.get("eps")), "unknown", 0.0, 0.0
    if len(betas) == 2 and eps is not None and all(each is not None and 0 <= each < 1 for each in betas):
        rule, beta1, beta2 = "adam", betas[0] or 0.0, betas[1] or 0.0
    elif "dampening" in group:
        rule, beta1 = "sgd", _number(group.get("momentum")) or 0.0
    elif 0 < (alpha := _number(group.get("alpha")) or 0.0) < 1:
        beta2 = alpha
    return Settings(
        rule,
        _number(group.get("lr")),
        _number(group.get("max_lr", group.get("initial_lr"))),
        beta1,
        beta2,
        eps or 0.0,
        _number(group.get("weight_decay")) or 0.0,
        bool(group.get("nesterov")),
        rounds_to_nearest=type(optimizer).__module__.split(".")[:2] == ["torch", "optim"],
    )


def plain_part(tensor: object) -> Tensor | None:
    """The one plain tensor that holds this process's values, as of a DTensor. A quantized one has several."""
    if type(tensor) in _PLAIN:
        return tensor  # type: ignore[return-value]
    parts = private.dense_parts(tensor) if isinstance(tensor, Tensor) else None
    return parts[0] if parts and len(parts) == 1 else None


def _number(value: object) -> float | None:
    is_at_hand = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.is_cpu and value.numel() == 1)
    return float(value) if is_at_hand else None  # type: ignore[arg-type]
