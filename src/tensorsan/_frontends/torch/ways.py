"""Picks the way in which an op is recorded."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

from tensorsan._frontends.torch import compiled_code, external_inputs, foreach_ops, indexed_ops
from tensorsan._frontends.torch.plans import Plan, Way
from tensorsan._frontends.torch.recorder import AroundOp, Recorder

_OWN_WAYS = {
    Way.FOREACH: foreach_ops.record,
    Way.ADOPT: external_inputs.adopt,
    Way.COPY_INTO: external_inputs.copy_into,
    Way.INDEXED: indexed_ops.write,
    Way.COLLECTIVE: external_inputs.collective,
    Way.HIGHER_ORDER: compiled_code.higher_order,
}


def steps_for(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    recorder.traced = True
    if recorder.capture is not None:
        return recorder.capture.record(plan, args, kwargs, frame)
    return way_of(plan, args)(recorder, plan, args, kwargs, frame)


def way_of(plan: Plan, args: Any) -> Callable[..., AroundOp]:
    if plan.samples:
        return indexed_ops.read
    if indexed_ops.adds_sparse(plan, args):
        return indexed_ops.write
    return _OWN_WAYS.get(plan.way, Recorder.record)
