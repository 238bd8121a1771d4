"""The dispatch mode through which PyTorch shows each op to Python, where the native hook does not serve."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorsan._frontends.torch import failures, private
from tensorsan._frontends.torch.plans import PLANS, Plan, Way, plan_for
from tensorsan._frontends.torch.private import modes_beneath, no_torch_function
from tensorsan._frontends.torch.recorder import Recorder
from tensorsan._frontends.torch.ways import steps_for
from tensorsan._trace.frames import hide_own_frames
from tensorsan._trace.ops import OPAQUE
from tensorsan._views.pytrees import flatten

# Looking up a member of an enum is slow.
_PASS, _UNFOLD = Way.PASS, Way.UNFOLD
# TorchScript's optimizer asks these of its constants, which reach a mode as Python numbers that the ops refuse.
_ASKED_OF_CONSTANTS = "aten._local_scalar_dense", "aten.equal"


class TracingMode(private.Mode):  # type: ignore[no-untyped-call]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder

    def close(self) -> None:
        pass

    @private.uncompiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, frame = self.recorder, sys._getframe().f_back
        plan = PLANS.get(id(func)) or self._plan_for(func)
        try:
            with no_torch_function():
                if (completed := with_tensor_constants(plan, args)) is not args:
                    return plan.call(*completed)
                # Only PyTorch's own modes lie beneath this one, and under those the tensors are fake.
                if plan.way is _PASS or recorder.stopped or modes_beneath():
                    return plan.call(*args, **kwargs)
                if types:
                    with recorder.session.record_tracer_errors(plan.name):
                        recorder.subclass_runs_op((args, kwargs))
                    # A subclass, such as DTensor, now runs its ops on the plain tensors inside.
                    return NotImplemented
                if recorder.options.sync and recorder.capture is None:
                    with failures.waited_for(recorder.op_context, plan.name, args, kwargs, frame):
                        result = self._run(plan, args, kwargs, frame)
                else:
                    result = self._run(plan, args, kwargs, frame)
            recorder.session.deliver_news()
        except BaseException as error:
            with recorder.session.record_tracer_errors(plan.name):
                at = recorder.op_context.of(frame)
                failures.op_raised(at, plan.name, error)
                if plan.way is Way.RECORD and recorder.records() and not modes_beneath():
                    recorder.op_raised(plan, args, kwargs, at, error)
            if isinstance(error, Exception) and recorder.records():
                recorder.session.deliver_news()
            hide_own_frames(error)
            raise
        return result

    def _plan_for(self, func: Any) -> Plan:
        with self.recorder.session.record_tracer_errors(str(func)):
            return plan_for(func)
        return Plan(func, str(func), OPAQUE, _PASS, func)

    def _run(self, plan: Plan, args: Any, kwargs: Any, frame: Any) -> Any:
        if plan.way is _UNFOLD and all(map(private.unfolds_for, flatten((args, kwargs)))):
            return private.unfold(plan.func, self, args, kwargs)
        recorder = self.recorder
        steps = steps_for(recorder, plan, args, kwargs, frame)
        is_complex = recorder.advance(steps, plan)
        if plan.rule.validates:
            recorder.session.deliver_news()
        caller = plan.caller or (private.call_with_lazy_values if is_complex else None)
        result = caller(plan.call, args, kwargs) if caller else plan.call(*args, **kwargs)
        recorder.advance(steps, plan, result)
        return result


def with_tensor_constants(plan: Plan, args: Any) -> Any:
    if plan.name not in _ASKED_OF_CONSTANTS or all(isinstance(each, Tensor) for each in args):
        return args
    return [each if isinstance(each, Tensor) else torch.from_numpy(np.array(each)) for each in args]
