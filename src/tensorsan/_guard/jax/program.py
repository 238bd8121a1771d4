"""What the jaxpr of a compiled step says about its results: which is the loss, and which are only passed through."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.arrays import format_of

_CARRY_A_LOSS = "convert_element_type", "div", "mul", "add", "reduce_sum", "psum", "psum_invariant", "copy", "squeeze"
_CHOICES = "argmax", "argmin", "sort", "top_k", "approx_top_k"


class Source(enum.Flag):
    """What a value is computed from."""

    CONSTANT = 0
    INPUT = enum.auto()
    SMOOTH = enum.auto()
    """Floating-point inputs, with no integer or boolean on the way, unlike an accuracy."""
    OBJECTIVE = enum.auto()
    """A function that is differentiated, with at most a scale or a mean after it."""
    GRADIENT = enum.auto()


class Program(NamedTuple):
    trains: bool
    has_norm: bool
    """Whether it takes the root of a single number, as clipping by the global norm does."""
    fixed: Sequence[bool]
    """For each result: whether it is a constant or an argument, and so holds nothing that the step computed."""
    objectives: Sequence[bool]
    """For each single float among the results: whether the differentiated function computed it."""
    drops_an_objective: bool
    """Whether such a number is thrown away, so that one which is returned need not be the loss."""
    donated: Sequence[bool]
    hides_scores: bool
    """Whether it chooses by scores, as `argmax` does, and returns no float that a NaN in them could reach."""


def is_traceable(kind: type) -> bool:
    """Whether it is the type of a jitted function, JAX's own or a library's."""
    return hasattr(kind, "trace") and hasattr(kind, "lower")


def program_of(step: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program | None:
    """None for a step that is plain Python. The trace is the one that JAX has cached for the call."""
    if not is_traceable(type(step)):
        return None
    try:
        traced = step.trace(*args, **kwargs)
        traced = getattr(traced, "traced", traced)  # NNX wraps it
        jaxpr = traced.jaxpr.jaxpr
        donated = [info.donated for info in jax.tree.leaves(traced.args_info)]
    except Exception:  # other libraries' wrappers of jit may trace in other ways
        return None
    flow = _Flow()
    given = [Source.INPUT | Source.SMOOTH if _is_float(var) else Source.INPUT for var in jaxpr.invars]
    results = list(zip(jaxpr.outvars, flow.through(jaxpr, given, set()), strict=True))
    arguments = set(map(id, jaxpr.invars))
    fixed = [not source or id(var) in arguments for var, source in results]
    objectives = [_is_objective(source) for var, source in results if _is_float(var) and not var.aval.shape]
    is_smooth = (Source.SMOOTH in source and id(var) not in arguments for var, source in results)
    hides_scores = flow.chooses and not any(is_smooth)
    return Program(flow.trains, flow.has_norm, fixed, objectives, flow.drops_an_objective, donated, hides_scores)


class _Flow:
    def __init__(self) -> None:
        self.trains = self.has_norm = self.drops_an_objective = self.chooses = False

    def through(self, jaxpr: Any, given: Sequence[Source], around: set[str]) -> list[Source]:
        sources = dict(zip(map(id, jaxpr.invars), given, strict=True))
        unused: set[int] = set()
        for equation in jaxpr.eqns:
            operands = [sources.get(id(var), Source.CONSTANT) for var in equation.invars]
            unused.difference_update(map(id, equation.invars))
            for var, source in zip(equation.outvars, self._results(equation, operands, around), strict=True):
                sources[id(var)] = source if _is_float(var) else source & (Source.INPUT | Source.GRADIENT)
                if _is_objective(sources[id(var)]) and not var.aval.shape and len(equation.outvars) == 1:
                    unused.add(id(var))
        self.drops_an_objective |= bool(unused.difference(map(id, jaxpr.outvars)))
        return [sources.get(id(var), Source.CONSTANT) for var in jaxpr.outvars]

    def _results(self, equation: Any, operands: list[Source], around: set[str]) -> list[Source]:
        name, count = equation.primitive.name, len(equation.outvars)
        around = around | private.transformations_of(private.source_of(equation))
        merged = Source.INPUT if equation.effects else Source.CONSTANT
        for source in operands:
            merged |= source
        self.trains |= "transpose" in around
        self.has_norm |= name in ("sqrt", "rsqrt") and bool(merged) and not equation.outvars[0].aval.shape
        self.chooses |= name in _CHOICES and Source.SMOOTH in merged
        for inner in core.jaxprs_in_params(equation.params):
            fits = len(inner.invars) == len(operands)
            results = self.through(inner, operands if fits else [merged] * len(inner.invars), around)
            if fits and len(results) == count and name not in ("cond", "while"):
                # A loop's carry may take in any operand in a later iteration.
                return [source | (merged & Source.INPUT) for source in results]
        if "transpose" in around:
            merged |= Source.GRADIENT
        elif "jvp" in around:
            merged |= Source.OBJECTIVE
        elif name not in _CARRY_A_LOSS:
            merged &= ~Source.OBJECTIVE
        return [merged] * count


def _is_float(var: Any) -> bool:
    return format_of(getattr(var.aval, "dtype", None)) is not None


def _is_objective(source: Source) -> bool:
    return source == Source.INPUT | Source.SMOOTH | Source.OBJECTIVE
