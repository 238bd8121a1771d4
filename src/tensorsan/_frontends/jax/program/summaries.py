"""What the jaxprs of a call tell about it, without running it. It is worked out once for each function."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tensorsan._frontends.jax import ops, private
from tensorsan._frontends.jax.arrays import value_of
from tensorsan._frontends.jax.call_sites import JAX, is_optimizers
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.program.dropped_steps import DroppedSteps
from tensorsan._frontends.jax.program.rewriting import Rewriter, rewriter_of
from tensorsan._trace.frames import OWN_CODE
from tensorsan._trace.values import NAN, Value

_RANDOM = "random_", "threefry", "rng_"
_LOOPS = "scan", "while"


@dataclasses.dataclass(eq=False)
class Summary:
    name: str
    primitives: int = 0
    loops: bool = False
    has_layers: bool = False
    is_random: bool = False
    has_effects: bool = False
    differentiates: bool = False
    transposes: bool = False
    optimizes: bool = False
    tests_finiteness: bool = False
    """Whether it tests for NaN or Inf outside of what it differentiates."""
    dropped_steps: DroppedSteps | None = None
    """Only for a function that could drop the gradients that it computes."""
    is_own: bool = False
    """Whether it is one of tensorsan's functions, such as a guard's check."""
    argument_names: tuple[str, ...] = ()
    """Only for a function that is not JAX's own."""
    constants: tuple[Any, ...] = ()
    """The arrays that it closes over."""
    bad_constants: tuple[Value, ...] = ()
    """The NumPy arrays with a NaN that it closes over, which no call has checked."""
    floats: dict[frozenset[int], tuple[list[int], list[int], int]] = dataclasses.field(default_factory=dict)
    """By `Rewriting.implied`: the positions of the results to check and of the implied ones, and the bytes of both."""
    rewriter: Rewriter | None = None
    """Only for a `jit`."""
    calls: int = 0
    calls_with_bad_layers: int = 0
    """Those whose replay met a NaN or an Inf in the result of a layer."""


class Summaries:
    def __init__(self) -> None:
        self._of_function: weakref.WeakKeyDictionary[Any, Summary] = weakref.WeakKeyDictionary()
        self._of_primitive: dict[str, Summary] = {}

    def of(self, primitive: Any, params: Params) -> Summary:
        name = primitive.name
        function = params.get("jaxpr") or params.get("body_jaxpr") or (params.get("branches") or (None,))[0]
        if function is None:
            if name not in self._of_primitive:
                self._of_primitive[name] = Summary(name)
                _note(self._of_primitive[name], name)
            return self._of_primitive[name]
        if (summary := self._of_function.get(function)) is None:
            summary = self._of_function[function] = _summary(name, params, function)
        return summary


def _summary(primitive: str, params: Params, function: Any) -> Summary:
    file = private.file_of(function)
    summary = Summary(params.get("name") or primitive, is_own=file.startswith(OWN_CODE))
    if primitive == "jit" and not file.startswith(JAX):
        summary.argument_names = private.argument_names(function)
    if primitive == "jit":
        summary.rewriter = rewriter_of(params)
    summary.constants = tuple(each for each in getattr(function, "consts", ()) if isinstance(each, jax.Array | jax.Ref))
    from_numpy = (value_of(each) for each in getattr(function, "consts", ()) if isinstance(each, np.ndarray))
    summary.bad_constants = tuple(value for value in from_numpy if value.kinds & NAN)
    _note(summary, primitive)
    _walk(summary, core.jaxprs_in_params(params), set())
    if summary.transposes and summary.tests_finiteness:
        summary.dropped_steps = DroppedSteps(summary.argument_names, loops=summary.loops)
    return summary


def _walk(summary: Summary, jaxprs: Iterable[Any], seen: set[int], in_derivative: bool = False) -> None:
    for jaxpr in jaxprs:
        if id(jaxpr) in seen:
            continue
        seen.add(id(jaxpr))
        summary.has_effects |= bool(jaxpr.effects)
        # An optimizer comes last, and reading stacks is the slow part.
        for equation in reversed(jaxpr.eqns):
            _note(summary, equation.primitive.name)
            source = private.source_of(equation)
            transformations = private.transformations_of(source)
            summary.differentiates |= "jvp" in transformations
            summary.transposes |= "transpose" in transformations
            if not (summary.optimizes or "jvp" in transformations):
                summary.optimizes = is_optimizers(private.stack_of(source))
            is_derivative = in_derivative or "jvp" in transformations
            summary.tests_finiteness |= not is_derivative and _tests_finiteness(equation)
            _walk(summary, core.jaxprs_in_params(equation.params), seen, is_derivative)


def _tests_finiteness(equation: Any) -> bool:
    name, operands = equation.primitive.name, equation.invars
    return bool(name == "is_finite" or (name in ("ne", "eq") and operands[0] is operands[1]))


def _note(summary: Summary, primitive: str) -> None:
    summary.primitives += 1
    summary.loops |= primitive in _LOOPS
    summary.has_layers |= primitive in ops.LAYERS
    summary.is_random |= primitive.startswith(_RANDOM)
