"""Picks the way in which an op is recorded."""

from __future__ import annotations

from types import FrameType
from typing import Any

from tensorsan._frontends.torch import compiled_code, external_inputs, foreach_ops
from tensorsan._frontends.torch.plans import Plan, Way
from tensorsan._frontends.torch.recorder import AroundOp, Recorder

_OWN_WAYS = {
    Way.FOREACH: foreach_ops.record,
    Way.ADOPT: external_inputs.adopt,
    Way.COPY_INTO: external_inputs.copy_into,
    Way.COLLECTIVE: external_inputs.collective,
    Way.HIGHER_ORDER: compiled_code.higher_order,
}


def steps_for(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    recorder.traced = True
    if recorder.capture is not None:
        return recorder.capture.record(plan, args, kwargs, frame)
    return _OWN_WAYS.get(plan.way, Recorder.record)(recorder, plan, args, kwargs, frame)
