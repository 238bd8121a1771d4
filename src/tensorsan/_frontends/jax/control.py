"""Runs jaxprs one primitive at a time, through calls, loops and branches."""

from __future__ import annotations

import abc
import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tensorsan._frontends.host_results.values import Shadowed
from tensorsan._frontends.jax import ops, private
from tensorsan._frontends.jax.arrays import ArrayState, TrackedArray, literal
from tensorsan._frontends.jax.call_sites import JaxPlace

Params = Mapping[str, Any]

_MOST_JOINED = 32


class JaxprWalker(abc.ABC):
    """A subclass runs and records the primitives."""

    def __init__(self) -> None:
        self._last_uses = functools.cache(_last_uses)
        self._control: dict[str, Callable[[Params, Sequence[TrackedArray], JaxPlace], list[TrackedArray]]] = {
            "scan": self._scan,
            "while": self._while,
            "cond": self._cond,
        }

    def apply(
        self, primitive: Any, params: Params, operands: Sequence[TrackedArray], site: JaxPlace
    ) -> list[TrackedArray]:
        """Run one primitive. Nothing is donated, so the caller's arrays stay as they are."""
        if body := params.get(ops.CALLS.get(primitive.name, "")):
            return self._call(body, operands, site)
        if primitive.name in self._control:
            return self._control[primitive.name](params, operands, site)
        return self._primitive(primitive, params, operands, site)

    @abc.abstractmethod
    def _primitive(
        self, primitive: Any, params: Params, operands: Sequence[TrackedArray], site: JaxPlace
    ) -> list[TrackedArray]:
        """Run one that is no call, loop or branch."""

    @abc.abstractmethod
    def _layer(self, stack: TrackedArray, index: int, site: JaxPlace) -> TrackedArray:
        """One iteration's part of what a scan runs over."""

    @abc.abstractmethod
    def _stack(self, layers: Sequence[TrackedArray], site: JaxPlace) -> TrackedArray:
        """Join what the iterations of a scan gave."""

    @abc.abstractmethod
    def _decide(self, condition: TrackedArray, site: JaxPlace) -> Any:
        """The values of a condition that a loop or a branch is about to follow."""

    def _spread(self, going: TrackedArray, array: Any, site: JaxPlace) -> TrackedArray:
        """`array` is a loop's condition, broadcast."""
        return TrackedArray(
            array, ArrayState(going.state.value, known=going.state.known and Shadowed(going.state.known.result))
        )

    def _iteration(self, index: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _release(self, variable: Any, tracked: TrackedArray) -> None:  # noqa: B027
        """The last equation that needs this variable has run."""

    def _constant(self, array: Any) -> TrackedArray:
        """An array that a jaxpr closes over."""
        return TrackedArray(array, ArrayState())

    def _call(self, function: Any, operands: Sequence[TrackedArray], caller: JaxPlace) -> list[TrackedArray]:
        jaxpr, constants = getattr(function, "jaxpr", function), getattr(function, "consts", ())
        arrays = dict(zip(jaxpr.invars, operands, strict=True))
        arrays |= {variable: self._constant(array) for variable, array in zip(jaxpr.constvars, constants, strict=True)}

        def read(atom: Any, site: JaxPlace) -> TrackedArray:
            return literal(atom.val, site) if isinstance(atom, core.Literal) else arrays[atom]

        for equation, spent in zip(jaxpr.eqns, self._last_uses(jaxpr), strict=True):
            site = caller.inside(equation)
            with private.settings_of(equation):
                operands = [read(atom, site) for atom in equation.invars]
                results = self.apply(equation.primitive, equation.params, operands, site)
            arrays.update(zip(equation.outvars, results, strict=True))
            for variable in spent:
                self._release(variable, arrays.pop(variable))
        for variable, tracked in arrays.items():
            self._release(variable, tracked)
        return [read(atom, caller) for atom in jaxpr.outvars]

    def _scan(self, params: Params, operands: Sequence[TrackedArray], site: JaxPlace) -> list[TrackedArray]:
        fixed, carried = private.scan_layout(params)
        constants, carry, stacks = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
        body, order = params["jaxpr"], range(params["length"])[:: -1 if params["reverse"] else 1]
        rows: dict[int, list[TrackedArray]] = {}
        for index in order:
            with self._iteration(index):
                results = self._call(body, [*constants, *carry, *(self._layer(s, index, site) for s in stacks)], site)
            carry, rows[index] = results[:carried], results[carried:]
        if not rows:
            empty = (jax.numpy.zeros((0, *row.shape), row.dtype) for row in body.out_avals[carried:])
            return [*carry, *(TrackedArray(array, ArrayState()) for array in empty)]
        columns = zip(*(rows[index] for index in sorted(rows)), strict=True)
        return [*carry, *(self._stack(column, site) for column in columns)]

    def _while(self, params: Params, operands: Sequence[TrackedArray], site: JaxPlace) -> list[TrackedArray]:
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, index = list(operands[fixed:]), 0
        while True:
            with self._iteration(index):
                (going,) = self._call(params["cond_jaxpr"], [*operands[:tested], *carry], site)
                if not self._decide(going, site).any():
                    return carry
                results = self._call(params["body_jaxpr"], [*operands[tested:fixed], *carry], site)
                # Under vmap the loop runs until every example is done, and those that are keep what they have.
                if np.ndim(going.array):
                    results = [self._pick(going, old, new, site) for old, new in zip(carry, results, strict=True)]
            carry = results
            index += 1

    def _pick(self, going: TrackedArray, old: TrackedArray, new: TrackedArray, site: JaxPlace) -> TrackedArray:
        array = jax.lax.broadcast_in_dim(going.array, old.array.shape, range(going.array.ndim))
        return self.apply(core.primitives.select_n_p, {}, [self._spread(going, array, site), old, new], site)[0]

    def _cond(self, params: Params, operands: Sequence[TrackedArray], site: JaxPlace) -> list[TrackedArray]:
        branch = int(self._decide(operands[0], site))
        return self._call(params["branches"][min(max(branch, 0), len(params["branches"]) - 1)], operands[1:], site)


def holds_code(primitive: Any, params: Params) -> bool:
    """Whether it runs a jaxpr that is not walked through."""
    return any(core.jaxprs_in_params(params)) and not primitive.name.startswith(ops.COMBINERS)


@jax.jit
def layer_of(stack: Any, index: int) -> Any:
    return jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)


def stacked(layers: Sequence[Any]) -> Any:
    """XLA's time to compile grows with the square of the number of operands, so a few are joined at a time."""
    join = jax.numpy.stack
    while True:
        layers = [join(layers[at : at + _MOST_JOINED]) for at in range(0, len(layers), _MOST_JOINED)]
        if len(layers) == 1:
            return layers[0]
        join = jax.numpy.concatenate  # type: ignore[assignment]


def _last_uses(jaxpr: Any) -> list[list[Any]]:
    """For each equation, the variables that are not needed after it."""
    last = {}
    for number, equation in enumerate(jaxpr.eqns):
        last.update({a: number for a in (*equation.invars, *equation.outvars) if not isinstance(a, core.Literal)})
    for atom in jaxpr.outvars:
        if not isinstance(atom, core.Literal):
            last.pop(atom, None)
    spent = collections.defaultdict(list)
    for variable, number in last.items():
        spent[number].append(variable)
    return [spent[number] for number in range(len(jaxpr.eqns))]
