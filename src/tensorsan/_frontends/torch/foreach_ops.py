"""Ops on lists of tensors, such as an optimizer's: one record for each position, and one launch for them all."""

from __future__ import annotations

from types import FrameType
from typing import Any

from tensorsan._frontends.torch.plans import Argument, Plan
from tensorsan._frontends.torch.recorder import AroundOp, Recorder


def record(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    counter = recorder.counter
    # The first argument may be a number, as in `_foreach_pow(0.9, steps)`.
    lanes = range(len(next(each for each in args if type(each) is list)))
    with recorder.lock:
        at = recorder.op_context.of(frame, plan.name)
        operands = _by_lane(plan.operands, args, kwargs, lanes)
        with counter.batch():
            ops = [recorder.begin(plan, lane, at) for lane in operands]
        befores = (recorder.before(plan, op, args, kwargs) for op in ops if plan.writes)
        before = next((copies for copies in befores if copies is not None), None)
    result = yield None
    with recorder.lock:
        written = _by_lane(_written_lists(plan.writes, args, kwargs), args, kwargs, lanes)
        returned = [
            each for each in ([result] if type(result) is list else result or ()) if type(each) is list and each
        ]
        fresh = list(zip(*returned, strict=True)) or [()] * len(lanes)
        with counter.batch(wanted=not recorder.pending.sync):
            for lane, op in enumerate(ops):
                call = _call_for(lane, args, kwargs) if recorder.session.inspects_every_op else None
                recorder.finish(plan, op, operands[lane], fresh[lane], written[lane], before, call)
        recorder.pending.poll()


def _call_for(lane: int, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments, with each list cut down to one position."""
    return [each[lane : lane + 1] if type(each) is list else each for each in args], kwargs


def _written_lists(arguments: tuple[Argument, ...], args: Any, kwargs: Any) -> tuple[Argument, ...]:
    """A lone tensor that such an op writes is a finite flag, and an optimizer writes gradients only to unscale them."""
    unchanged = "grads" if kwargs.get("grad_scale") is None else None
    return tuple(each for each in arguments if each[1] != unchanged and isinstance(_value(each, args, kwargs), list))


def _by_lane(arguments: tuple[Argument, ...], args: Any, kwargs: Any, lanes: range) -> list[tuple[Any, ...]]:
    values = [value for argument in arguments if (value := _value(argument, args, kwargs)) is not None]
    columns = [value if type(value) is list else [value] * len(lanes) for value in values]
    return list(zip(*filter(None, columns), strict=False)) or [() for _ in lanes]


def _value(argument: Argument, args: Any, kwargs: Any) -> Any:
    position, name = argument
    return args[position] if position < len(args) else kwargs.get(name)
