"""Records a run with no shadow through the native hook, which sketches a plain op's results without Python."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.autograd_nodes import NODES_KEPT
from tensorsan._frontends.torch.hook import BoundHook, HookNodes, dtypes_by_number
from tensorsan._frontends.torch.hook_errors import Resumption
from tensorsan._frontends.torch.hook_plans import PYTHON, HookPlan, as_call, hook_plan_of
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.plans import Plan, Way
from tensorsan._frontends.torch.private import no_torch_function, uncompiled
from tensorsan._frontends.torch.results.formats import epsilon_of, epsilon_on_gpu, name_of
from tensorsan._frontends.torch.results.frontend import TorchResults
from tensorsan._frontends.torch.results.memory import parts_of
from tensorsan._frontends.torch.results.ops import Begun, fixed_kind_of
from tensorsan._trace.ops import OPAQUE, Role
from tensorsan._trace.patterns import ignore_blocks
from tensorsan._trace.places import When
from tensorsan._trace.results import Kind, Result


class RecordingHook:
    """native/ reads its attributes and calls its methods by name."""

    module_call, run_backward, nodes_kept = private.MODULE_CALL, private.RUN_BACKWARD, NODES_KEPT
    ignore_blocks = ignore_blocks

    def __init__(self, frontend: TorchResults, module: Any) -> None:
        self.recorder, self._ops = frontend, frontend.ops
        self._dtypes = dtypes_by_number(module)
        self.formats = {number: (name_of(each), epsilon_of(each)) for number, each in self._dtypes.items()}
        self.kinds: dict[str, tuple[Kind, float]] = {}
        """The ops that the hook may record itself, each with its kind and its epsilon in float32 on a GPU."""
        self.memories, self.made = frontend.ops.memories.by_address, frontend.ops.memories.made
        self.results, self.sketch = frontend.writer.tape.results, frontend.writer.sketcher.add_strided
        self.raw_stream, self.new_result = private.raw_stream, functools.partial(tuple.__new__, Result)
        self._native = BoundHook(module, module.open_results(self))
        frontend.op_context.nodes = HookNodes(self._native)
        frontend.op_context.places.on_module_freed = self._native.module_freed
        frontend.restore.callback(self._native.close)

    @property
    def is_active(self) -> bool:
        return bool(self._native.is_active())

    def enter(self) -> None:
        self._native.enter()

    def leave(self) -> None:
        self._native.leave()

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

    @uncompiled
    def failed(self, op: str | None, error: BaseException) -> None:
        if isinstance(error, Exception):
            self.recorder.session.give_up(op or "an op", error)
        elif frame := sys._getframe().f_back:
            Resumption.of(frame).interrupt = error

    @uncompiled
    def interrupted(self, _: None, error: BaseException) -> None:
        if frame := sys._getframe().f_back:
            Resumption.of(frame).interrupt = error
