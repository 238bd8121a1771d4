"""What each of JAX's primitives is to a comparison."""

from __future__ import annotations

import functools
import os
from typing import Any

from jax.extend import core

from tensorsan._frontends.host_results.choices import Ranking
from tensorsan._frontends.jax import ops, private
from tensorsan._frontends.jax.call_sites import JAX
from tensorsan._frontends.jax.control import Params
from tensorsan._trace.ops import Role
from tensorsan._trace.results import Kind

_KINDS = {
    Kind.VIEW: "reshape transpose squeeze slice dynamic_slice split unstack broadcast_in_dim",
    Kind.CHOICE: "argmax argmin top_k approx_top_k sort",
    Kind.UNINITIALIZED: "empty empty2",
    # The op table has these as moves, but a program computes with them.
    Kind.COMPUTE: "max min clamp reduce_max reduce_min reduce_window_max reduce_window_min cummax cummin",
}
_KIND_OF = {primitive: kind for kind, primitives in _KINDS.items() for primitive in primitives.split()}
_RANDOM = os.path.join(JAX, "_src", "random")

CASTS = frozenset({"convert_element_type"})
DISCRETE = frozenset({"round", "floor", "ceil", "sign"})
UNCHANGED = frozenset({"stage", "device_put", "copy", "stop_gradient", "name", "optimization_barrier"})
"""Each result is the operand in its position."""
ON_REFS = frozenset({"get", "swap", "addupdate", "ref", "new_ref", "freeze"})


@functools.cache
def kind_of(primitive: str) -> Kind:
    if primitive.startswith(("random_", "threefry", "rng_")):
        return Kind.RANDOM
    if primitive == "reduce_precision":
        return Kind.COMPUTE
    moves = ops.rule_of(primitive, None).role in (Role.COPY, Role.MOVE)
    return _KIND_OF.get(primitive, Kind.MOVE if moves else Kind.COMPUTE)


def ranking_of(primitive: str, params: Params) -> Ranking | None:
    if primitive in ("argmax", "argmin"):
        return Ranking(params["axes"][0], descending=primitive == "argmax")
    if primitive == "top_k":
        return Ranking(params.get("axis", -1), params["k"])
    return Ranking(params["dimension"], None) if primitive == "sort" else None


def is_sampler(primitive: Any, params: Params) -> bool:
    """Whether it calls a function of `jax.random`, which is one op: its tricks with bits have no wider form."""
    return bool(primitive.name == "jit" and private.file_of(params["jaxpr"]).startswith(_RANDOM))


def count_primitives(params: Params) -> tuple[int, bool]:
    """How many primitives it holds, and whether running them a second time could be noticed, prints apart."""
    counts = [_count(jaxpr) for jaxpr in core.jaxprs_in_params(params)]
    return sum(count for count, _ in counts), any(acts for _, acts in counts)


@functools.lru_cache(1024)
def _count(jaxpr: Any) -> tuple[int, bool]:
    total, acts = 0, False
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        count, inner = count_primitives(equation.params)
        total += max(count, 1)
        acts |= inner or name in ON_REFS or name in ("pure_callback", "io_callback")
    return total, acts
