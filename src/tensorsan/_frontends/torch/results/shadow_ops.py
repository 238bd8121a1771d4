"""Runs each op on its operands' shadows too, once for each lane."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorsan._frontends.torch.compiled_code import describe
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.plans import Plan, values_of
from tensorsan._frontends.torch.results import quantized_ops, signs, wide_ops
from tensorsan._frontends.torch.results.discrete import Discrete, is_choice, is_discrete
from tensorsan._frontends.torch.results.formats import epsilon_of, is_inexact, name_of
from tensorsan._frontends.torch.results.limits import with_wide_limits
from tensorsan._frontends.torch.results.memory import is_plain, parts_of
from tensorsan._frontends.torch.results.shadows import Shadows
from tensorsan._trace.ops import OPAQUE, Role
from tensorsan._trace.places import Place, When
from tensorsan._trace.result_writer import ResultWriter, with_error
from tensorsan._trace.results import DoesNotFitError, Rounding, line_key
from tensorsan._views.pytrees import flatten

# Their kernels take these in one format only.
_KEPT_AS_THEY_ARE = {"state_steps", "grad_scale", "found_inf", "inv_scale", "growth_tracker"}
_FEW_LINES = 4
_line_of: Callable[[Place, When], str] = functools.lru_cache(1 << 14)(line_key)


class Ran(NamedTuple):
    result: Any
    lost: bool = False
    """Whether the op could not run on shadows, so that its real results stand for them."""


class _Call(NamedTuple):
    """An op's arguments in one lane, and what it then made and wrote."""

    args: Any
    kwargs: Any

    def run(self, plan: Plan) -> list[Any]:
        made = flatten([wide_ops.call_on_shadows(plan, self.args, self.kwargs)])
        written = written_by(plan, self.args, self.kwargs)
        return [*(written if plan.writes else ()), *(() if _returns_written(plan) else made)]


class _Wide(NamedTuple):
    """What an op wrote and made on the shadows."""

    lanes: list[list[Any]]
    """Empty if it could not run on them."""
    exact: list[Any]
    """The wide op's results on the real operands, if some lane makes this line's rounding errors."""
    rounding: list[bool]
    """Which lanes do."""
    has_other_limits: bool


class ShadowOps:
    def __init__(self, writer: ResultWriter, shadows: Shadows) -> None:
        self._writer, self._shadows, self._lanes = writer, shadows, writer.recording.lanes
        self._discrete = Discrete(writer, shadows)
        self._measured_ops = 0
        self._dtypes: set[torch.dtype] = set()
        self._measured = {line for lane in self._lanes if len(lane.lines) <= _FEW_LINES for line in lane.lines}

    def run(self, plan: Plan, args: Any, kwargs: Any, at: At) -> Ran:
        """Run the op itself, and give its results their shadows."""
        if draws(plan, args, kwargs):
            return self._draw(plan, args, kwargs, at)
        if plan.name == "aten._amp_update_scale_":
            return Ran(wide_ops.call(plan, args, kwargs))
        may_write = bool(plan.writes) or plan.rule is OPAQUE
        result = None if may_write else wide_ops.call(plan, args, kwargs)
        tensors = [item for item in flatten((args, kwargs, [result])) if isinstance(item, Tensor)]
        self._dtypes.update(tensor.dtype for tensor in tensors)
        given = (args, kwargs) if self._shadows.on_cpu else with_wide_limits(plan, args, kwargs, self._dtypes)
        has_other_limits = given[0] is not args
        if not (has_other_limits or any(map(self._is_shadowed, tensors))):
            return Ran(wide_ops.call(plan, args, kwargs) if may_write else result)
        # An op that writes must run on the shadows while the real operands are as they were.
        wide = self._run_wide(plan, _Call(*given), at, result, has_other_limits=has_other_limits)
        if may_write:
            result = wide_ops.call(plan, args, kwargs)
        written = written_by(plan, args, kwargs) if plan.writes else []
        real = [*written, *(() if _returns_written(plan) else flatten([result]))]
        if not wide.lanes:
            self._adopt(plan, written, real, at)
            return Ran(result, lost=True)
        if plan.rule.role is Role.READ and real and not isinstance(real[0], Tensor):
            return Ran(wide.lanes[0][0] if self._writer.recording.close else result)
        self._align(plan, real, written, wide)
        for position, tensor in enumerate(real[: len(wide.lanes[0])]):
            self._give(plan, args, at, tensor, wide, position, is_written=position < len(written))
        return Ran(result)

    def _rounding_lanes(self, plan: Plan, at: At) -> list[bool]:
        return [False, *(lane.rounds(_line_of(*at)) and _may_round(plan) for lane in self._lanes)]

    def _run_wide(self, plan: Plan, call: _Call, at: At, result: Any, *, has_other_limits: bool) -> _Wide:
        rounding = self._rounding_lanes(plan, at)
        try:
            with self._default_dtype(*call, result):
                exact = self._on_real_operands(plan, *call).run(plan) if any(rounding) else []
                lanes = self._run_lanes(plan, *call, at, result)
        except (DoesNotFitError, torch.OutOfMemoryError):
            raise
        except Exception:
            lanes, exact = [], []
        return _Wide(lanes, exact, rounding, has_other_limits)

    def _align(self, plan: Plan, real: list[Any], written: list[Any], wide: _Wide) -> None:
        """Where an op may give one of several answers, a close look takes the shadow's, and other runs the real one."""
        if not self._writer.recording.close:
            for results in filter(None, (*wide.lanes, wide.exact)):
                signs.align(plan.rule.name, results, real)
            return
        signs.align(plan.rule.name, real, wide.lanes[0])
        if quantized_ops.is_fake(plan):
            # A near tie that fell otherwise would count as noise, and so excuse a difference of whole steps.
            real[len(written)].copy_(wide.lanes[0][len(written)])
        if plan.rule.unscales:
            self._keep_from_skipping(written, wide.lanes[0])

    def _give(self, plan: Plan, args: Any, at: At, real: Any, wide: _Wide, position: int, *, is_written: bool) -> None:
        """Give one of an op's results its shadows. One that the op wrote has them already."""
        shadows, values = self._shadows, [lane[position] for lane in wide.lanes]
        if isinstance(real, Tensor) and real.is_sparse and shadows.give_sparse(real, values):
            return
        if not is_plain(real) or not all(_fits(value, real) for value in values):
            self._adopt(plan, [real] if is_written else [], [real], at, only_sparse=True)
            return
        if is_inexact(real.dtype) and (shadows.differs(real) or wide.has_other_limits) and _may_round(plan):
            exact = wide.exact[position] if wide.exact else None
            self._note_rounding(_line_of(*at), plan, at, real, exact)
            if _fits(exact, real):
                narrow = shadows.converted(real)
                for value in itertools.compress(values, wide.rounding):
                    value.copy_(with_error(value, exact, narrow, torch))
        if is_discrete(plan, real) and self._discrete.settle(plan, args, real, values, at):
            shadows.drop(real)
        elif not is_written:
            shadows.give(real, values)

    def _keep_from_skipping(self, real: list[Tensor], wide: list[Tensor]) -> None:
        """A wide run would not have overflowed, and the other program takes this step. The last tensor is the flag."""
        if real[-1].item() and not wide[-1].item():
            self._writer.tape.skipped_steps += 1
            for tensor, values in zip(real, wide, strict=True):
                tensor.copy_(values)

    def collective(self, plan: Plan, args: Any, kwargs: Any, run: Callable[[Any, Any], Any]) -> Any:
        """Every rank must make the same calls, so only the dtypes decide whether the shadows take part."""
        tensors = [item for item in flatten((args, kwargs)) if isinstance(item, Tensor)]
        if self._shadows.on_cpu or not any(is_inexact(tensor.dtype) for tensor in tensors):
            for tensor in filter(is_plain, tensors):
                self._shadows.drop(tensor)
            return run(args, kwargs)
        lanes = [flatten([run(*call)]) for call in self._in_lanes(plan, args, kwargs, tensors, updating=True)]
        result = run(args, kwargs)
        for tensor, *values in zip(flatten([result]), *lanes, strict=True):
            if is_plain(tensor) and not any(tensor is each for each in tensors):
                self._shadows.give(tensor, values)
        return result

    def _is_shadowed(self, tensor: Tensor) -> bool:
        return self._shadows.differs(tensor) or self._shadows.wide_of(tensor) is not None

    def _run_lanes(self, plan: Plan, args: Any, kwargs: Any, at: At, result: Any) -> list[list[Any]]:
        # A custom op may write to an operand that it does not declare.
        written = flatten((args, kwargs)) if plan.rule is OPAQUE else written_by(plan, args, kwargs)
        updating = at[1].phase == "optimizer"
        lanes = [call.run(plan) for call in self._in_lanes(plan, args, kwargs, written, updating=updating)]
        if is_plain(result) and not all(_fits(lane[0], result) for lane in lanes):
            # A mask in the shadow picked another number of elements.
            calls = self._in_lanes(plan, args, kwargs, written, updating=updating, real_integers=True)
            lanes = [call.run(plan) for call in calls]
        return lanes

    def _in_lanes(
        self, plan: Plan, args: Any, kwargs: Any, written: list[Any], *, updating: bool, real_integers: bool = False
    ) -> list[_Call]:
        shadows, views = self._shadows, dict[int, list[Tensor]]()
        for tensor in filter(is_plain, written):
            views[id(tensor)] = shadows.writable(tensor)

        def in_lane(lane: int, item: Any) -> Any:
            if not isinstance(item, Tensor):
                return shadows.argument(item)
            if id(item) not in views:
                stored = (
                    None if real_integers and not is_inexact(item.dtype) else shadows.stored(item, updating=updating)
                )
                is_written = any(item is each for each in written)
                views[id(item)] = stored or [shadows.converted(item, copy=is_written)] * shadows.lanes
            return views[id(item)][lane]

        return [self._mapped(plan, args, kwargs, functools.partial(in_lane, lane)) for lane in range(shadows.lanes)]

    def _on_real_operands(self, plan: Plan, args: Any, kwargs: Any) -> _Call:
        shadows, written = self._shadows, {id(each) for each in written_by(plan, args, kwargs)}

        def widened(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return shadows.argument(item)
            return shadows.converted(item, copy=id(item) in written or plan.rule is OPAQUE)

        return self._mapped(plan, args, kwargs, widened)

    def _mapped(self, plan: Plan, args: Any, kwargs: Any, change: Callable[[Any], Any]) -> _Call:
        def mapped(name: str, item: Any) -> Any:
            if isinstance(item, list | tuple):
                return [mapped(name, each) for each in item]
            if name in _KEPT_AS_THEY_ARE and isinstance(item, Tensor):
                return item.to("cpu" if self._shadows.on_cpu else item.device, copy=True)
            return change(item)

        given = [mapped(*pair) for pair in wide_ops.named(plan, args, {}).items()]
        return _Call(given, {name: mapped(name, item) for name, item in kwargs.items()})

    @contextlib.contextmanager
    def _default_dtype(self, args: Any, kwargs: Any, result: Any) -> Iterator[None]:
        """An op that makes floats of integers, or of nothing, makes them in the default dtype."""
        operands = (item for item in flatten((args, kwargs)) if isinstance(item, Tensor))
        default = torch.get_default_dtype()
        if not isinstance(result, Tensor) or result.dtype is not default or any(is_inexact(t.dtype) for t in operands):
            yield
            return
        torch.set_default_dtype(self._shadows.dtype_for(default))
        try:
            yield
        finally:
            torch.set_default_dtype(default)

    def _draw(self, plan: Plan, args: Any, kwargs: Any, at: At) -> Ran:
        """Random numbers are drawn once, since a wider kernel would draw others."""
        shadows = self._shadows
        operand = shadows.stored(args[0]) if args and isinstance(args[0], Tensor) else None
        if plan.name == "aten.multinomial" and self._writer.recording.close:
            args = (operand or args)[0].float(), *args[1:]
        result = wide_ops.call(plan, args, kwargs)
        if plan.name == "aten.native_dropout" and operand and is_plain(result[0]):
            kept = result[1].to(operand[0].device)
            shadows.give(result[0], [each * kept / max(1 - args[1], 1e-30) for each in operand])
        elif wide_ops.is_attention(plan):
            self._attend_without_dropout(plan, args, kwargs, at, result)
            return Ran(result, lost=True)
        for tensor in filter(is_plain, written_by(plan, args, kwargs)):
            shadows.drop(tensor)
        return Ran(result)

    def _attend_without_dropout(self, plan: Plan, args: Any, kwargs: Any, at: At, result: Any) -> None:
        """Fused attention hides its dropout mask, so its errors are measured without one and taken off its result."""
        shadows, given = self._shadows, wide_ops.named(plan, args, kwargs) | {"dropout_p": 0.0}
        exact = self._on_real_operands(plan, (), given).run(plan)
        lanes = [call.run(plan) for call in self._in_lanes(plan, (), given, [], updating=False)]
        try:
            narrow = wide_ops.attention_without_dropout(plan, given)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            why = "it could not be run without dropout; compare with a dropout rate of 0"
            self._writer.leave_unchecked(f"the rounding of {describe(plan.name, at[0])}", why)
            narrow = exact
        rounding = self._rounding_lanes(plan, at)
        for real, rounded, unrounded, *values in zip(result, narrow, exact, *lanes, strict=False):
            if is_plain(real):
                self._note_rounding(_line_of(*at), plan, at, rounded, unrounded)
                # A lane in which this line rounds keeps the kernel's error, and takes only that of the operands off.
                starts = (unrounded if rounds else shadows.converted(rounded) for rounds in rounding)
                errors = (start - value for start, value in zip(starts, values, strict=True))
                shadows.give(real, [shadows.converted(real) - error for error in errors])

    def _adopt(self, plan: Plan, written: list[Any], results: list[Any], at: At, *, only_sparse: bool = False) -> None:
        for tensor in filter(is_plain, written):
            self._shadows.drop(tensor)
        floats = [each for each in results if isinstance(each, Tensor) and is_inexact(each.dtype) and each.numel()]
        if only_sparse:
            floats = [each for each in floats if parts_of([each]) and not is_plain(each)]
        if any(map(self._shadows.differs, floats)) and not self._writer.recording.close:
            shadow = "on the CPU" if self._shadows.on_cpu else f"in {self._writer.recording.shadow}"
            self._writer.leave_unchecked(
                f"what led to {describe(plan.name, at[0])}", f"that op could not be run {shadow}"
            )

    def _note_rounding(self, line: str, plan: Plan, at: At, real: Tensor, exact: Tensor | None) -> None:
        lines = self._writer.tape.lines
        known = lines.setdefault(line, Rounding(plan.name, *at, name_of(real.dtype)))
        if line in self._measured and exact is not None and _fits(exact, real):
            found = _measure(Rounding(plan.name, *at, name_of(real.dtype)), real, exact)
            if plan.writes and self._shadows.is_trained(real):
                # What a write to a weight loses must be set against the step, and not against the weight.
                found = found._replace(error=max(found.error, 1.0))
            self._measured_ops += 1
            if found.error >= known.error != math.inf:
                lines[line] = found._replace(order=self._measured_ops)


def written_by(plan: Plan, args: Any, kwargs: Any) -> list[Any]:
    return values_of(plan.writes, args, kwargs)


def draws(plan: Plan, args: Any, kwargs: Any) -> bool:
    if wide_ops.is_attention(plan):
        return bool(wide_ops.named(plan, args, kwargs).get("dropout_p"))
    return plan.rule.random or (torch.Tag.nondeterministic_seeded in plan.func.tags and "rnn" not in plan.name)


def _returns_written(plan: Plan) -> bool:
    return bool(plan.writes) and plan.results == ()


def _fits(value: Any, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == tensor.shape and value.layout is torch.strided


def _may_round(plan: Plan) -> bool:
    """Even an op that moves values may add them up, as `index_put` does if asked."""
    copies = plan.rule.role is Role.COPY and not plan.rule.casts
    return not (copies or plan.rule.role is Role.ZEROS or is_choice(plan))


def _measure(rounding: Rounding, real: Tensor, exact: Tensor) -> Rounding:
    finite = exact.isfinite()
    size, narrow = exact.abs().where(finite, 0).double(), real.to(exact.device, exact.dtype)
    off = (narrow - exact).abs().where(finite, 0).double().nan_to_num(torch.inf, torch.inf)
    tiny = torch.finfo(real.dtype).smallest_normal if epsilon_of(real.dtype) else 0.0
    flushed = ((size > 0) & (size < tiny)).sum() / (size > 0).sum().clamp_min(1)
    error = off.norm() / size.norm().clamp_min(1e-300)
    return rounding._replace(error=float(error), max_abs=float(size.max()), flushed=float(flushed))
