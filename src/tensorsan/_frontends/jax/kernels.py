"""Runs one primitive. On small arrays nearly all of the time goes into compiling it, so that is done hastily."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tensorsan._frontends.host_results.arrays import at_least
from tensorsan._frontends.jax import ops

_SMALL = 2**16
_FLOAT64 = np.dtype(np.float64)
_HASTE = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
}


def run(primitive: Any, params: Mapping[str, Any], arrays: Sequence[Any], holds_code: bool) -> list[Any]:
    if holds_code:
        return jax.jit(_binding(primitive, params))(*arrays)  # type: ignore[no-any-return]
    small = all(getattr(array, "size", 1) <= _SMALL for array in arrays)
    if small and primitive.name in ops.EXACT and jax.default_backend() == "cpu":
        return _hasty(primitive, **params)(*arrays)
    return _binding(primitive, params)(*arrays)


def bind(primitive: Any, params: Mapping[str, Any], arrays: Sequence[Any]) -> list[Any]:
    """Run it as JAX would."""
    return _binding(primitive, params)(*arrays)


def rerun(primitive: Any, params: Mapping[str, Any], arrays: Sequence[Any], wide: bool) -> list[Any] | None:
    """With `wide` the operands are in float64."""
    return run_wide(primitive, params, arrays, _FLOAT64) if wide else run(primitive, params, arrays, False)


def run_wide(primitive: Any, params: Mapping[str, Any], arrays: Sequence[Any], wide: np.dtype[Any]) -> list[Any] | None:
    """The operands are in this format, and so must be each format that the parameters name."""
    if primitive.name == "reduce_precision":
        return list(arrays)
    # A solver holds functions that were traced for its own format.
    if primitive.name == "custom_linear_solve":
        return None
    return run(primitive, {name: _widened(each, wide) for name, each in params.items()}, arrays, False)


def _widened(param: Any, wide: np.dtype[Any]) -> Any:
    if isinstance(param, core.Jaxpr):
        return _widened_combiner(param, wide)
    if isinstance(param, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return None
    return at_least(param, wide) if isinstance(param, np.dtype) else param


@functools.lru_cache(256)
def _widened_combiner(jaxpr: Any, wide: np.dtype[Any]) -> Any:
    """The function with which a scatter or a reduction joins two numbers."""
    operands = (np.zeros(each.aval.shape, at_least(each.aval.dtype, wide)) for each in jaxpr.invars)
    return jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, jaxpr, ()))(*operands).jaxpr


def _binding(primitive: Any, params: Mapping[str, Any]) -> Callable[..., list[Any]]:
    def bind(*arrays: Any) -> list[Any]:
        result = primitive.bind(*arrays, **primitive.get_bind_params(params))
        return list(result) if primitive.multiple_results else [result]

    return bind


@functools.lru_cache(4096, typed=True)
def _hasty(primitive: Any, /, **params: Any) -> Callable[..., list[Any]]:
    return jax.jit(_binding(primitive, params), compiler_options=_known_options())


@functools.cache
def _known_options() -> dict[str, Any]:
    """XLA's options come and go between releases."""
    known = {}
    for name, value in _HASTE.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda x: x, compiler_options={name: value}).lower(0).compile()
            known[name] = value
    return known
