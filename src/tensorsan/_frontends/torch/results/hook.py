"""Records a run with no shadow through the native hook, which sketches a plain op's results without Python."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.hook_host import HookHost
from tensorsan._frontends.torch.hook_plans import PYTHON, HookPlan, as_call, hook_plan_of
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.plans import Plan, Way
from tensorsan._frontends.torch.private import no_torch_function, uncompiled
from tensorsan._frontends.torch.results.formats import epsilon_of, epsilon_on_gpu, name_of
from tensorsan._frontends.torch.results.frontend import TorchResults
from tensorsan._frontends.torch.results.memory import parts_of
from tensorsan._frontends.torch.results.ops import Begun, fixed_kind_of
from tensorsan._trace.ops import OPAQUE, Role
from tensorsan._trace.places import When
from tensorsan._trace.results import Kind, Result


class RecordingHook(HookHost):
    def __init__(self, frontend: TorchResults, module: Any) -> None:
        super().__init__(frontend.session, module)
        self.recorder, self._ops = frontend, frontend.ops
        self.formats = {number: (name_of(each), epsilon_of(each)) for number, each in self._dtypes.items()}
        self.kinds: dict[str, tuple[Kind, float]] = {}
        """The ops that the hook may record itself, each with its kind and its epsilon in float32 on a GPU."""
        self.memories, self.made = frontend.ops.memories.by_address, frontend.ops.memories.made
        self.results, self.sketch = frontend.writer.tape.results, frontend.writer.sketcher.add_strided
        self.raw_stream, self.new_result = private.raw_stream, functools.partial(tuple.__new__, Result)
        self._open(module, module.open_results(self), frontend.op_context)
        frontend.restore.callback(self.native.close)

    @uncompiled
    def plan_of(self, name: str, overload: str) -> HookPlan:
        with no_torch_function():
            found = hook_plan_of(name, overload)
        plan = found.plan
        has_generator = any(each.name == "generator" for each in private.schema_of(plan.func).arguments)
        if (plan.rule is OPAQUE or has_generator) and plan.way is Way.RECORD and not private.is_composite(plan.func):
            # It may write to an operand or advance a generator, so Python looks at those before it runs.
            return found._replace(way=PYTHON)
        if plan.rule.role not in (Role.EMPTY, Role.READ) and (kind := fixed_kind_of(plan)):
            self.kinds[plan.name] = kind, epsilon_on_gpu(plan.rule.name)
        return found

    @uncompiled
    def place(self) -> At:
        with no_torch_function():
            return self.recorder.at(sys._getframe().f_back)

    @uncompiled
    def at_step(self, when: When, step: int) -> When:
        return when._replace(step=step)

    @uncompiled
    def before(self, plan: Plan, values: Sequence[Any], frame: FrameType | None) -> tuple[Any, ...]:
        """If the op writes to no operand, it may have run already."""
        frame = frame or sys._getframe().f_back
        with no_torch_function():
            args, kwargs = as_call(plan, values, self._dtypes)
            at = self.recorder.at(frame)
            begun = None if plan.way is Way.ADOPT else self.recorder.begin(plan, args, kwargs, at, frame)
        return args, kwargs, at, begun

    @uncompiled
    def after(self, plan: Plan, state: tuple[Any, Any, At, Begun | None], returned: tuple[Any, ...]) -> None:
        args, kwargs, at, begun = state
        result = returned[0] if len(returned) == 1 else returned or None
        with no_torch_function():
            if plan.way is Way.ADOPT:
                self._ops.adopt(plan, result, at)
            elif begun is not None:
                if plan.way is Way.COLLECTIVE:
                    private.wait_for(result)
                self._ops.finish(plan, args, kwargs, at, begun, result)

    @uncompiled
    def shown(self, plan: Plan, values: Sequence[Any], frame: FrameType | None, results: Sequence[Any]) -> None:
        """Autograd is using some of an op's results before the op has returned."""
        _, _, at, begun = self.before(plan, values, frame)
        with no_torch_function():
            for tensor in parts_of(results) if begun else ():
                self._ops.dataflow.write(tensor, plan.name, Kind.COMPUTE, at, tuple(begun.parents.values()))

    @uncompiled
    def subclass_runs_op(self, values: Sequence[Any]) -> None:
        """What it computes out of sight is an input of the next op."""

    @uncompiled
    def raised(self, plan: Plan, values: Sequence[Any], has_hooks: bool) -> None:
        """An op that fails has no result."""
