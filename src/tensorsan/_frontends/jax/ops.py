"""Maps JAX's primitives, and the library functions made of them, onto the op table."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from tensorsan._trace.ops import OPAQUE, Role, Rule, rule_for

# A row of the op table, and the primitives that behave like it. Others go by their own name.
_LIKE = {
    "index": """slice dynamic_slice dynamic_update_slice gather scatter scatter-max scatter-min pad split unstack
        select_and_scatter select_and_gather_add reduce_window_max reduce_window_min real imag complex get swap""",
    "clone": """broadcast_in_dim reshape transpose squeeze rev concatenate stack tile copy stop_gradient device_put
        name stage reshard sharding_constraint layout_constraint pvary""",
    "where": "select_n",
    "maximum": "max",
    "minimum": "min",
    "amax": "reduce_max reduce_min",
    "topk": "top_k approx_top_k",
    "add": "add_any",
    "pow": "integer_pow square",
    "sum": "reduce_sum",
    "prod": "reduce_prod",
    "cumsum": "reduce_window_sum",
    "sigmoid": "logistic",
    "fmod": "rem",
    "erfinv": "erf_inv",
    "tanh": "cbrt conj nextafter sign",
    "_to_copy": "convert_element_type reduce_precision",
    "linalg_cholesky_ex": "cholesky",
    "linalg_solve_triangular": "triangular_solve custom_linear_solve tridiagonal_solve lu",
    "special_zeta": "zeta regularized_incomplete_beta",
}
_NAMES = {primitive: name for name, primitives in _LIKE.items() for primitive in primitives.split()}

# What the primitives inside a library function take on. The outermost of these functions gives the op its name.
_COMPOSITES: tuple[tuple[dict[str, Any], str], ...] = (
    ({"softmax": True}, "softmax log_softmax logsumexp logaddexp"),
    ({"averages": True, "counts_terms": True}, "mean average var std nanmean nanvar nanstd"),
    ({"clamps": True, "scrubs": True}, "nan_to_num"),
    ({}, "where norm clip take take_along_axis solve inv det slogdet standardize"),
)
COMPOSITES = {name: traits for traits, names in _COMPOSITES for name in names.split()}
SOFTMAXES = "softmax", "log_softmax", "logsumexp"
"""They subtract the maximum, and then add up numbers that are at most 1."""

CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
"""Primitives that run one function once, and the parameter that holds it."""

CALLBACKS = frozenset({"pure_callback", "io_callback"})

KERNELS = frozenset({*CALLBACKS, "buffer_callback", "ffi_call", "pallas_call", "call_exported"})
"""They run code that is no jaxpr of plain arrays."""

COMBINERS = ("scatter", "reduce", "select_and_scatter", "custom_linear_solve")
"""The starts of the names of primitives that hold a jaxpr, and still are one op."""

WITH_USERS_CODE = frozenset({"custom_linear_solve", "reduce", "reduce_window"})
"""The combiners whose jaxpr may do anything. An iterative solver ends its loop at a NaN, with a finite result."""

LAYERS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})
"""One of their operands is taken for a model's weights."""

PRINTS = frozenset({"debug_print", "debug_callback"})

WRITES = frozenset({"swap", "addupdate"})
"""They write to the mutable array that is their first operand."""

KEEP_A_CONSTANT = frozenset({*_LIKE["clone"].split(), "convert_element_type"}) - {"concatenate", "stack"}
"""Their result holds one number throughout, if their operand does."""

_KEEP_NON_FINITE = """add add_any sub mul div neg abs sqrt square log log1p reduce_sum cumsum dot_general
    convert_element_type broadcast_in_dim reshape transpose squeeze rev concatenate stack copy stop_gradient name
    reshard sharding_constraint"""
KEEP_NON_FINITE = frozenset(_KEEP_NON_FINITE.split())
"""A NaN or an Inf anywhere in an operand leaves one in the result. Only an infinite divisor does not."""
KEEP_NAN = frozenset({"exp", "expm1", "tanh", "logistic", "erf", "erfc", "rsqrt", "sin", "cos", "max", "min"})
"""A NaN does."""
MAY_DROP_NAN = frozenset({"reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"})
"""On a CPU, XLA's vectorized kernels for these pass over a NaN, as if it were not there."""

_MAKE_INF = """add add_any sub mul div square integer_pow pow exp exp2 expm1 sinh cosh log log1p rsqrt reduce_sum
    reduce_prod cumsum cumprod reduce_window_sum scatter-add scatter-sub scatter-mul tan atanh erf_inv lgamma digamma"""
MAKE_INF = LAYERS | frozenset(_MAKE_INF.split())
"""The usual ops that overflow, or divide by zero."""
_MOVES = """slice dynamic_slice dynamic_update_slice scatter pad split unstack select_n sort top_k max min reduce_max
    reduce_min neg abs"""
MOVES = frozenset({*_LIKE["clone"].split(), *_MOVES.split()})
"""Any NaN or Inf in their result comes from an operand."""
END_MASKS = LAYERS | (KEEP_NAN - {"max", "min"}) | {"exp2", "sign"}
"""An Inf that masks an operand is no mask in their result."""

_EXACT = """add add_any sub mul div neg abs sqrt square integer_pow max min reduce_max reduce_min eq ne lt le gt ge
    and or not is_finite select_n convert_element_type iota broadcast_in_dim reshape transpose squeeze rev concatenate
    split slice dynamic_slice dynamic_update_slice pad gather"""
EXACT = frozenset(_EXACT.split())
"""They round alike however they are compiled, unlike a long sum or a polynomial such as tanh's."""

_WITH_FORMULAS = """sqrt rsqrt cbrt log log1p pow integer_pow square div rem abs max min clamp reduce_max reduce_min
    reduce_prod asin acos acosh atanh atan atan2 asinh erf_inv lgamma digamma"""
FACTORIZATIONS = frozenset({"eigh", "svd", "eig", "qr", "lu", "cholesky"})
WITH_FORMULAS = FACTORIZATIONS | frozenset(_WITH_FORMULAS.split())
"""JAX computes a factor of their backward formula right after them, in the forward pass. It may be singular."""

TO_BOOLEAN = rule_for("gt")
CONSTANT = rule_for("full")
FACTOR = rule_for("mul")
"""Writes a constant that is computed with: the blame takes a NaN there for a mistake."""
UNDEFINED = dataclasses.replace(CONSTANT, undefined=True)


@functools.cache
def rule_of(primitive: str, composite: str | None) -> Rule:
    if primitive in KERNELS:
        return OPAQUE
    rule = rule_for("logical_not" if primitive == "not" else _NAMES.get(primitive, primitive))
    traits = COMPOSITES[composite] if composite else {}
    if traits.get("clamps") and rule.role is not Role.MOVE:
        return rule
    if primitive in MAY_DROP_NAN and not composite:
        traits = {"drops_nan": 0}
    # Out of bounds, a gather may fill in a NaN.
    return dataclasses.replace(rule, **traits, undefined=primitive == "gather")
