"""Decides what a shadow does where the program compares, ranks or rounds to an integer, and the shadow would differ."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.plans import Plan
from tensorsan._frontends.torch.results import wide_ops
from tensorsan._frontends.torch.results.formats import epsilon_of, is_inexact, name_of
from tensorsan._frontends.torch.results.shadows import Shadows
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import Flip
from tensorsan._trace.thresholds import NEAR_TIES

_CHOICES = {"argmax", "argmin", "max", "min", "sort", "topk", "kthvalue", "median", "multinomial", "cummax", "cummin"}
STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn"}
_MOST_FLIPS = 1000


def is_choice(plan: Plan) -> bool:
    return plan.rule.name in _CHOICES or "max_pool" in plan.rule.name


def is_discrete(plan: Plan, result: Tensor) -> bool:
    return not is_inexact(result.dtype) or plan.rule.name in STEPS


def margin_of(plan: Plan, args: Any, kwargs: Any) -> float:
    """The least gap between scores that decides a choice, as a share of the largest score. A sample has none."""
    given, name = wide_ops.named(plan, args, kwargs), plan.rule.name
    if name not in ("argmax", "argmin", "max", "min", "topk", "sort") or not is_inexact(args[0].dtype):
        return 0.0 if is_inexact(args[0].dtype) else math.inf
    axis = given.get("dim", -1 if name in ("topk", "sort") else None)
    scores = (args[0].flatten() if axis is None or not args[0].dim() else args[0].movedim(axis, -1)).double()
    descending = given.get("largest", True) if name == "topk" else "max" in name
    ranked = scores.sort(descending=descending).values[..., : None if name == "sort" else given.get("k", 1) + 1]
    gaps = ranked.diff().abs().nan_to_num(math.inf, math.inf)
    return float(gaps.min() / ranked.nan_to_num(0, 0, 0).abs().max().clamp_min(1e-300)) if gaps.numel() else math.inf


class Discrete:
    def __init__(self, writer: ResultWriter, shadows: Shadows) -> None:
        self._writer, self._shadows = writer, shadows

    def settle(self, plan: Plan, args: Any, real: Tensor, lanes: list[Tensor], at: At) -> bool:
        """Returns whether the real result now stands for all lanes. Otherwise the lanes keep their own."""
        own = real.to(lanes[0].device, lanes[0].dtype)
        flips = [int((lane != own).sum()) for lane in lanes]
        if not any(flips):
            return True
        floats = [item for item in args if isinstance(item, Tensor) and is_inexact(item.dtype)]
        chooses = is_choice(plan) and bool(floats)
        few = max(1, NEAR_TIES * max((epsilon_of(each.dtype) for each in floats), default=0) * real.numel())
        tape = self._writer.tape
        if chooses and flips[0] and "max_pool" not in plan.name and len(tape.flips) < _MOST_FLIPS:
            tape.flips.append(Flip(plan.name, *at, flips[0], real.numel()))
            self._compare_scores(floats[0], at)
        if self._writer.recording.close:
            real.copy_(lanes[0])
            tape.steered = True
            return True
        # Integers that are computed from integers have no near ties.
        follows = [chooses or (bool(floats) and count <= few) for count in flips]
        for lane in (lane for lane, follow in zip(lanes, follows, strict=True) if follow):
            lane.copy_(own)
        return all(follows)

    def _compare_scores(self, scores: Tensor, at: At) -> None:
        """The shadow follows the choice, so the scores must show whether the tie was a near one."""
        if self._writer.recording.close or not (lanes := self._shadows.stored(scores)):
            return
        values = [self._shadows.converted(scores), *lanes]
        kept = torch.stack([value.isfinite() & (value > torch.finfo(scores.dtype).min / 8) for value in values]).all(0)
        # A choice depends only on the differences between its scores.
        centred = [(value - value[kept].mean()).where(kept, 0) for value in values]
        self._writer.add_output("scores", "", -1, at, centred[0], centred[1:], dtype=name_of(scores.dtype))
