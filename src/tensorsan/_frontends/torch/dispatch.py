"""The dispatch mode through which PyTorch shows each op."""

from __future__ import annotations

import sys
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tensorsan._frontends.torch import compiled_code, express, external_inputs, failures, foreach_ops, private
from tensorsan._frontends.torch.plans import PLANS, Plan, Way, plan_for
from tensorsan._frontends.torch.private import modes_beneath, no_torch_function
from tensorsan._frontends.torch.recorder import RecordingMode
from tensorsan._trace.frames import hide_own_frames
from tensorsan._trace.ops import OPAQUE
from tensorsan._views.pytrees import flatten

# Looking up a member of an enum is slow.
_PASS, _RECORD = Way.PASS, Way.RECORD
_OP_ERRORS = RuntimeError, torch.linalg.LinAlgError  # type: ignore[attr-defined]
# TorchScript's optimizer asks these of its constants, which reach a mode as Python numbers that the ops refuse.
_ASKED_OF_CONSTANTS = "aten._local_scalar_dense", "aten.equal"
_AROUND = {
    Way.FOREACH: foreach_ops.record,
    Way.ADOPT: external_inputs.adopt,
    Way.EXPAND: external_inputs.expand,
    Way.COLLECTIVE: external_inputs.collective,
    Way.HIGHER_ORDER: compiled_code.higher_order,
}


class TracingMode(RecordingMode):  # type: ignore[no-untyped-call]
    @private.uncompiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self.recorder
        plan = PLANS.get(id(func)) or self._plan_for(func)
        try:
            if plan.way is _PASS and args and type(args[0]) is Tensor:
                return plan.call(*args, **kwargs)
            if plan.leading and recorder.express and not (types or (kwargs and plan.keywords) or modes_beneath()):
                result = express.run(recorder, plan, args, kwargs, sys._getframe().f_back)
                if result is not express.DECLINED:
                    if recorder.session.has_news:
                        recorder.session.deliver()
                    return result
            with no_torch_function():
                if plan.name in _ASKED_OF_CONSTANTS and not all(isinstance(each, Tensor) for each in args):
                    return plan.call(*map(_as_tensor, args))
                # Only PyTorch's own modes lie beneath this one, and under those the tensors are fake.
                if plan.way is _PASS or recorder.stopped or modes_beneath():
                    return plan.call(*args, **kwargs)
                if types:
                    # A subclass, such as DTensor, now runs its ops on the plain tensors inside.
                    return NotImplemented
                recorder.traced = True
                recorder.express = recorder.may_express()
                frame = sys._getframe().f_back
                if recorder.options.sync and recorder.capture is None:
                    with failures.waited_for(recorder.op_context, plan.name, args, kwargs, frame):
                        result = self._run(plan, args, kwargs, frame)
                else:
                    result = self._run(plan, args, kwargs, frame)
            if recorder.session.has_news:
                recorder.session.deliver()
        except BaseException as error:
            with recorder.session.record_tracer_errors(plan.name):
                failures.op_raised(recorder.op_context, plan.name, sys._getframe().f_back, error)
            if type(error) in _OP_ERRORS and plan.way is _RECORD and recorder.records() and not modes_beneath():
                recorder.op_raised(plan, args, kwargs, sys._getframe().f_back, cast(Exception, error))
                recorder.session.deliver_news()
            hide_own_frames(error)
            raise
        return result

    def _plan_for(self, func: Any) -> Plan:
        with self.recorder.session.record_tracer_errors(str(func)):
            return plan_for(func)
        return Plan(func, str(func), OPAQUE, _PASS, func)

    def _run(self, plan: Plan, args: Any, kwargs: Any, frame: Any) -> Any:
        recorder, capture = self.recorder, self.recorder.capture
        if plan.way is _RECORD and capture is None:
            return recorder.run(plan, args, kwargs, frame)
        if plan.way is Way.UNFOLD and all(map(private.unfolds_for, flatten((args, kwargs)))):
            return private.unfold(plan.func, self, args, kwargs)
        if capture is not None:
            return capture.run(plan, args, kwargs, frame)
        if plan.way is Way.COPY_INTO and external_inputs.ends_collective(recorder, *args[:2]):
            return plan.call(*args, **kwargs)
        if around := _AROUND.get(plan.way):
            return recorder.run_around(around(recorder, plan, args, kwargs, frame), plan, args, kwargs)
        return recorder.run(plan, args, kwargs, frame)


def _as_tensor(constant: Any) -> Any:
    return constant if isinstance(constant, Tensor) else torch.from_numpy(np.array(constant))
