"""What to do about each op, worked out once from its schema and its rule."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorsan._frontends.torch import private
from tensorsan._trace.bounds import BOUNDS
from tensorsan._trace.ops import OPAQUE, Role, Rule, rule_for
from tensorsan._trace.values import DATA, MASKS


class Way(enum.Enum):
    PASS = enum.auto()
    """It makes no values: a view, or a question about a tensor."""
    RECORD = enum.auto()
    FOREACH = enum.auto()
    """It does the same to each tensor of some lists."""
    UNFOLD = enum.auto()
    """It is a decomposition of other ops, which are recorded instead."""
    ADOPT = enum.auto()
    """It gives a tensor memory that no op has written."""
    COPY_INTO = enum.auto()
    INDEXED = enum.auto()
    """It writes those elements of its first operand that an index names."""
    COLLECTIVE = enum.auto()
    HIGHER_ORDER = enum.auto()


# Their schemas do not say that they return views.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift"}
# With a mode on, these composites pick other formulas, whose last bits differ.
_KEPT_WHOLE = {"matmul", "norm", "nuclear_norm", "linalg_norm", "linalg_matrix_norm", "linalg_cond"}
_KEPT_WHOLE |= {"linalg_svdvals", "linalg_eigvalsh", "linalg_matrix_rank"}
_ADOPTERS = {"lift_fresh", "set", "resize", "resize_as"}
_INDEXED_WRITES = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "index_fill_", "index_reduce_"}
_INDEXED_WRITES |= {"scatter_", "scatter_add_", "scatter_reduce_", "put_", "embedding_renorm_"}
_INDEXED_READS = {"index", "_unsafe_index", "index_select", "gather", "take", "embedding", "sparse_mask"}
_INDEXED_READS |= {"_embedding_bag", "_embedding_bag_forward_only"}
_COLLECTIVES = {"c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "symm_mem"}
_BOOKKEEPING = {"profiler", "prim"}
# Their schemas do not say that they write these.
_RUNNING_STATISTICS = {"running_mean", "running_var"}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"}
_BATCH_NORMS |= {"batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"}
_RULE_NAMES = {"pow.Scalar": "exp2", "pow.ScalarAndTensor": "exp2", "max.other": "maximum", "min.other": "minimum"}
_LIST_PREFIXES = "_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_"

Argument = tuple[int, str]
"""Its position, and its name for when it comes as a keyword."""


@dataclasses.dataclass(slots=True)
class Plan:
    func: Any
    name: str
    rule: Rule
    way: Way
    call: Callable[..., Any]
    caller: Callable[..., Any] | None = None
    """Restores what the op needs of the state that a handler loses."""
    operands: tuple[Argument, ...] = ()
    writes: tuple[Argument, ...] = ()
    results: tuple[Argument, ...] | None = None
    """Which of its returned values are new tensors to count. None if it returns just one."""
    scratch: tuple[int, ...] = ()
    """The places of the returned tensors that only its derivative reads."""
    # The rest restates the rule, in forms that are quick to test.
    basis: int = MASKS
    bounded: bool = False
    """Whether its operands' magnitudes bound its result's."""
    copies: bool = False
    picks: bool = False
    """Whether it only picks among its operands' values, and so can produce no non-finite one."""
    samples: bool = False
    """Whether it reads only those elements of its first operand that an index names."""
    prepares: bool = False
    concludes: bool = False
    """Whether `SpecialOps.prepare` runs before it, and `SpecialOps.conclude` after it."""

    def outputs(self, args: Any, kwargs: Any, result: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """The tensors that a call has made, and those that it has written to."""
        fresh: Sequence[Any]
        if self.results is None:
            fresh = result if type(result) is list else (result,)
        else:
            fresh = values_of(self.results, result, {}) if self.results else ()
        return fresh, values_of(self.writes, args, kwargs) if self.writes else ()


PLANS: dict[int, Plan] = {}
"""By the id of the op, whose own hash is slow. A plan keeps its op alive."""


def values_of(arguments: Sequence[Argument], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """These arguments of a call, with lists laid flat."""
    found = []
    given = len(args)
    for position, name in arguments:
        value = args[position] if position < given else kwargs.get(name)
        if type(value) is list:
            found += value
        elif value is not None:
            found.append(value)
    return found


def plan_for(func: Any) -> Plan:
    """The native hook points into a plan, so none is ever replaced, not even by another thread's."""
    return PLANS.get(id(func)) or PLANS.setdefault(id(func), _work_out(func))


def _work_out(func: Any) -> Plan:
    if private.is_higher_order(func):
        way = Way.UNFOLD if private.plain_body(func) else Way.HIGHER_ORDER
        return Plan(func, func.name(), OPAQUE, way, functools.partial(private.call_with_function_modes, func))
    schema = private.schema_of(func)
    namespace, _, name = schema.name.partition("::")
    stem = name if name.endswith("__") else name.removesuffix("_")
    foreach = namespace == "aten" and stem.startswith(_LIST_PREFIXES)
    rule = OPAQUE
    if namespace == "aten":
        each = stem.removeprefix("_foreach_")
        # `pow.Scalar` raises a number to a tensor's power, but `pow_.Scalar` and the list's do the reverse.
        reverse = each == "pow" and schema.overload_name == "Scalar" and name != "pow"
        rule = rule_for(
            each
            if reverse
            else _RULE_NAMES.get(f"{each}.{schema.overload_name}", "linalg_vector_norm" if each == "norm" else each)
        )
    plan = Plan(func, f"{namespace}.{name}", rule, Way.FOREACH if foreach else Way.RECORD, private.kernel_of(func))
    plan.caller = private.call_with_versions if foreach else private.call_with_autocast if rule is OPAQUE else None
    if rule is OPAQUE:
        plan.call = functools.partial(private.call_with_function_modes, plan.call)
    _read_schema(plan, schema, writes_statistics=stem in _BATCH_NORMS)
    if namespace in _COLLECTIVES:
        plan.way, plan.caller = Way.COLLECTIVE, None
    elif private.is_composite(func) and stem not in _KEPT_WHOLE:
        plan.way = Way.UNFOLD
    elif namespace == "aten" and stem in _ADOPTERS:
        plan.way, plan.caller = Way.ADOPT, None
    elif plan.name == "aten.copy_":
        plan.way = Way.COPY_INTO
    elif namespace == "aten" and name in _INDEXED_WRITES:
        plan.way = Way.INDEXED
    elif namespace in _BOOKKEEPING or (namespace == "aten" and _makes_no_values(plan, stem)):
        plan.way = Way.PASS
    plan.basis = DATA if rule.random or rule is OPAQUE else MASKS
    plan.bounded = not plan.writes and rule.name in BOUNDS and (rule.name != "div" or func.name() == "aten::div.Scalar")
    plan.copies = rule.role is Role.COPY
    plan.picks = (rule.role is Role.MOVE and not rule.ranks and not rule.clamps) or rule.name in ("neg", "cat")
    plan.samples = namespace == "aten" and name in _INDEXED_READS and not plan.writes
    plan.prepares = (
        rule.role in (Role.CHOOSE, Role.TEST) or rule.validates or stem in ("scalar_tensor", "_linalg_slogdet")
    )
    plan.concludes = rule.role in (Role.READ, Role.EMPTY, Role.ZEROS, Role.COPY) or rule.takes_variance
    return plan


def _makes_no_values(plan: Plan, stem: str) -> bool:
    if plan.func.is_view or stem in _UNDECLARED_VIEWS or torch.Tag.inplace_view in plan.func.tags:
        return True
    return plan.results == () and not plan.writes and plan.rule.role is not Role.READ and stem != "_assert_async"


def _read_schema(plan: Plan, schema: Any, *, writes_statistics: bool) -> None:
    operands, writes = [], []
    for position, argument in enumerate(schema.arguments):
        kind = str(argument.type)
        written = bool(argument.alias_info and argument.alias_info.is_write)
        if "Tensor" in kind and (written or (writes_statistics and argument.name in _RUNNING_STATISTICS)):
            writes.append((position, argument.name))
        unread = argument.is_out or (position == 0 and plan.rule.overwrites and (written or "like" in schema.name))
        unread |= position == 0 and schema.name.startswith("aten::new_")
        unread |= argument.name == "state_steps"
        if ("Tensor" in kind or "number" in kind) and not unread:
            operands.append((position, argument.name))
    plan.operands, plan.writes = tuple(operands), tuple(writes)
    fresh = [i for i, result in enumerate(schema.returns) if "Tensor" in str(result.type) and not result.alias_info]
    counted = plan.rule.results or len(schema.returns)
    plan.scratch = tuple(index for index in fresh if index >= counted)
    plan.results = None if len(schema.returns) == 1 and fresh else tuple((i, "") for i in fresh if i < counted)
