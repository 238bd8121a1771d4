"""A check of JAX tracers: a primitive that is judged at once on real arrays, and deferred in compiled code."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from tensorsan._census import has_kernel
from tensorsan._checks import deferred
from tensorsan._checks.counting import run
from tensorsan._checks.mode import EVERY_COUNT, FAIL
from tensorsan._checks.verdict import Call
from tensorsan._views.containers import Leaf, Walk, leaves_of


class Check(NamedTuple):
    path: str
    call: Call

    @property
    def fails(self) -> bool:
        return bool(self.call.bits & FAIL)

    def defer(self, array: Any) -> None:
        run(leaves_of(array, self.path, has_kernel), self.call, defer=True)


def check_tracers(values: Mapping[str, object], kind: type[Walk], call: Call) -> list[Leaf]:
    """Put a check into the trace for each tracer among the values, and return the leaves that are real arrays."""

    class Tracing(kind):  # type: ignore[valid-type, misc]
        def refuse(self, x: Any, path: str, error: Exception) -> None:
            if not isinstance(x, jax.core.Tracer):
                super().refuse(x, path, error)
            elif jax.numpy.issubdtype(x.dtype, jax.numpy.inexact):
                CHECK.bind(jax.lax.stop_gradient(x), check=Check(path, call))

    walk: Walk = Tracing(has_kernel)
    for name, value in values.items():
        walk.visit(value, name)
    return walk.leaves


def may_be_abnormal(array: Any) -> Any:
    """True for every array with a NaN or an Inf, and for one whose sum overflows. A sum is XLA's quickest pass."""
    return ~jax.numpy.isfinite(widened(array).sum())


def widened(array: Any) -> Any:
    """In float32 at least."""
    return array.astype(jax.numpy.promote_types(array.dtype, "float32") if array.dtype.itemsize > 1 else "float32")


def _at_once(array: Any, *, check: Check) -> list[Any]:
    run(leaves_of(array, check.path, has_kernel), check.call, defer=False)
    return []


def _compiled(array: Any, *, check: Check) -> list[Any]:
    """Only an abnormal array goes to the host."""
    to_host = functools.partial(jax.debug.callback, check.defer, array)
    if check.call.bits & EVERY_COUNT:
        to_host()
    else:
        jax.lax.cond(may_be_abnormal(array), to_host, lambda: None)
    return []


def _batched(axis_data: object, arrays: Sequence[Any], axes: Sequence[Any], *, check: Check) -> Any:
    """The whole batch is checked, with its axis first."""
    CHECK.bind(arrays[0] if axes[0] is None else jax.numpy.moveaxis(arrays[0], axes[0], 0), check=check)
    return [], []


# The effect of a callback keeps the check from being optimised away, and is allowed in loops and in remat.
_EFFECTS = jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects

CHECK: Any = Primitive("tensorsan_check")
CHECK.multiple_results = True
CHECK.def_impl(_at_once)
CHECK.def_effectful_abstract_eval(lambda array, *, check: ([], _EFFECTS))
mlir.register_lowering(CHECK, mlir.lower_fun(_compiled, multiple_results=True))
batching.fancy_primitive_batchers[CHECK] = _batched
deferred.barriers.append(jax.effects_barrier)
