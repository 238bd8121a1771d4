"""An op's plan in the plain form that the native hook reads, and the way back from the hook's arguments to a call."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.indexed_ops import LARGE
from tensorsan._frontends.torch.plans import Argument, Plan, Way, plan_for
from tensorsan._trace.ops import Role
from tensorsan._trace.values import DATA

# The numbers are those of the enums in native/plans.h.
_PASS, _UNFOLD, _RECORD, _FOREACH, PYTHON = range(5)
_WAYS = {Way.PASS: _PASS, Way.FOREACH: _FOREACH} | dict.fromkeys((Way.RECORD, Way.COPY_INTO, Way.INDEXED), _RECORD)
_ROLES = {Role.COPY: 1, Role.EMPTY: 2, Role.ZEROS: 2, Role.TEST: 3, Role.CHOOSE: 4, Role.READ: 5}


class HookPlan(NamedTuple):
    """Arguments and results go by their positions in the schema, and -1 stands for none."""

    plan: Plan
    way: int
    role: int
    arguments: int
    returns: int
    operands: list[tuple[int, float]]
    """Each with the value at which it counts as not given, or NaN."""
    writes: list[int]
    results: list[int]
    scratch: tuple[int, ...]
    basis: int
    beta: int
    """If it is 0, the first operand is not read."""
    grads: int
    grad_scale: int
    """A fused optimizer writes the gradients only if it is given this."""
    most_written: int
    """Python records the op if it writes to a tensor of more elements."""
    autocasts_on_cpu: bool
    autocasts_on_gpu: bool
    picks: bool
    bounded: bool
    validates: bool
    interests: int = 0


def hook_plan_of(name: str, overload: str) -> HookPlan:
    plan = plan_for(private.op_named(name, overload))
    schema, rule = private.schema_of(plan.func), plan.rule
    names = {argument.name: position for position, argument in enumerate(schema.arguments)}
    way = _WAYS.get(plan.way, PYTHON)
    if plan.way is not Way.COLLECTIVE and private.is_composite(plan.func):
        way = _UNFOLD
    elif rule.name in ("allclose", "_linalg_slogdet"):
        way = PYTHON
    computes = rule.role is Role.ZEROS and plan.writes
    has_beta = plan.name.startswith("aten.") and any(
        each.name == "beta" and each.kwarg_only for each in schema.arguments
    )
    scales = way == _FOREACH and {"grads", "grad_scale"} <= names.keys()
    return HookPlan(
        plan,
        way,
        0 if computes else _ROLES.get(rule.role, 0),
        len(schema.arguments),
        len(schema.returns),
        [(position, _default_of(schema.arguments, position)) for position, _ in plan.operands],
        _positions(plan.writes),
        [0] if plan.results is None else _positions(plan.results),
        plan.scratch,
        DATA if rule.role is Role.EMPTY else plan.basis,
        names["beta"] if has_beta else -1,
        names["grads"] if scales else -1,
        names["grad_scale"] if scales else -1,
        LARGE if plan.way is Way.INDEXED else sys.maxsize,
        private.autocasts(plan.func, "CPU"),
        private.autocasts(plan.func, "CUDA"),
        plan.picks,
        plan.bounded,
        rule.validates,
    )


def _positions(arguments: Sequence[Argument]) -> list[int]:
    return [position for position, _ in arguments]


def _default_of(arguments: Sequence[Any], position: int) -> float:
    default = arguments[position].default_value
    is_last = all(each.kwarg_only for each in arguments[position + 1 :])
    return float(default) if is_last and isinstance(default, int | float) else math.nan


class _Parameter(NamedTuple):
    name: str
    is_keyword: bool
    is_dtype: bool
    defaults: tuple[Any, ...]


@functools.cache
def _parameters_of(func: Any) -> list[_Parameter]:
    return [
        _Parameter(
            each.name,
            each.kwarg_only,
            "ScalarType" in str(each.real_type),
            (each.default_value,) if each.has_default_value() else (),
        )
        for each in private.schema_of(func).arguments
    ]


def as_call(plan: Plan, values: Sequence[Any], dtypes: Mapping[int, torch.dtype]) -> tuple[Any, dict[str, Any]]:
    """The arguments as a dispatch mode gets them: with keywords, and without the defaults that may be left out."""
    args: list[Any] = []
    kwargs = {}
    for parameter, value in zip(_parameters_of(plan.func)[::-1], values[::-1], strict=True):
        if not args and any(type(value) is type(default) and value == default for default in parameter.defaults):
            continue
        given = dtypes.get(value) if parameter.is_dtype else value
        if parameter.is_keyword:
            kwargs[parameter.name] = given
        else:
            args.append(given)
    return args[::-1], kwargs
