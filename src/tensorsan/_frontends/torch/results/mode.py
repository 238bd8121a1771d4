"""Records a run through a dispatch mode, which a shadow needs, and which serves where the native hook does not."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.dispatch import with_tensor_constants
from tensorsan._frontends.torch.plans import PLANS, Plan, Way, plan_for
from tensorsan._frontends.torch.private import modes_beneath, no_torch_function
from tensorsan._frontends.torch.results import wide_ops
from tensorsan._frontends.torch.results.dataflow import plain_arguments
from tensorsan._frontends.torch.results.frontend import TorchResults
from tensorsan._frontends.torch.results.memory import is_plain, parts_of
from tensorsan._trace.frames import hide_own_frames
from tensorsan._trace.results import DoesNotFitError, EndOfRecording
from tensorsan._views.pytrees import flatten


class RecordingMode(private.Mode):  # type: ignore[no-untyped-call]
    def __init__(self, frontend: TorchResults) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._frontend, self._ops, self._writer = frontend, frontend.ops, frontend.writer

    @private.uncompiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plan, frame = PLANS.get(id(func)) or plan_for(func), sys._getframe().f_back
        try:
            with no_torch_function():
                args = with_tensor_constants(plan, args)
                if self._frontend.stopped or modes_beneath():
                    return plan.call(*args, **kwargs)
                if plan.way is Way.PASS:
                    return self._view(plan, args, kwargs, frame)
                if types:
                    self._subclass_runs_op((args, kwargs))
                    # A subclass, such as a quantized weight, now runs its ops on the plain tensors inside.
                    return NotImplemented
                if plan.way is Way.UNFOLD and all(map(private.unfolds_for, flatten((args, kwargs)))):
                    return private.unfold(plan.func, self, args, kwargs)
                if plan.way is Way.ADOPT:
                    self._ops.adopt(plan, result := plan.call(*args, **kwargs), self._frontend.at(frame))
                    return result
                return (self._higher_order if plan.way is Way.HIGHER_ORDER else self._op)(plan, args, kwargs, frame)
        except BaseException as error:
            hide_own_frames(error)
            raise

    def _op(self, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> Any:
        frontend, shadow = self._frontend, self._writer.recording.shadow
        at = frontend.at(frame, plan.name)
        if (begun := frontend.begin(plan, args, kwargs, at, frame)) is None:
            return wide_ops.call(plan, args, kwargs)
        try:
            ran = self._ops.run(plan, args, kwargs, at)
        except (DoesNotFitError, torch.OutOfMemoryError) as error:
            if not shadow:
                raise
            reason = str(error) if isinstance(error, DoesNotFitError) else "the GPU's memory is full"
            self._writer.tape.failure = f"the {shadow} shadow does not fit in memory: {reason}"
            frontend.stopped = True
            raise EndOfRecording from None
        self._ops.finish(plan, args, kwargs, at, begun, *ran)
        return ran.result

    def _view(self, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> Any:
        result, dataflow = wide_ops.call(plan, args, kwargs), self._ops.dataflow
        is_plain_view = self._writer.records_results and args and is_plain(args[0])
        if is_plain_view and (self._writer.recording.close or dataflow.is_input(args[0])):
            with self._frontend.session.record_tracer_errors(plan.name):
                views = result if isinstance(result, list | tuple) else [result]
                dataflow.viewed(args[0], views, plan.name, self._frontend.at(frame), plain_arguments(args, kwargs))
        return result

    def _higher_order(self, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> Any:
        """Its ops do not show, so its results go on the tape as made from all its operands."""
        at = self._frontend.at(frame, plan.name)
        operands = parts_of(flatten((args, kwargs))) if self._writer.records_results else ()
        parents = tuple(self._ops.dataflow.read(each, at) for each in operands)
        result = plan.call(*args, **kwargs)
        with self._frontend.session.record_tracer_errors(plan.name):
            self._ops.wrote_unseen(parts_of(flatten([result])), plan.name, at, parents)
            self._frontend.lose_shadows(plan.name, at)
        return result

    def _subclass_runs_op(self, given: Any) -> None:
        for item in flatten(given) if self._writer.recording.shadow else ():
            if isinstance(item, Tensor) and private.dispatches_on_own_data(item):
                why = "it runs its ops out of sight, where a shadow cannot follow"
                self._writer.leave_unchecked(f"the tensor subclass {type(item).__name__}", why)
