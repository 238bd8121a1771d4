"""Works out, from a call's jaxprs, which masks and which accidents could put an Inf in each of its variables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tensorsan._frontends.jax import ops, private
from tensorsan._frontends.jax.arrays import format_of
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.control import Params

_NARROW = 1e30
_IDENTITIES = {"max": -math.inf, "min": math.inf}


class Suspect(NamedTuple):
    """The result of an op that may make an Inf of finite numbers. It holds no mask."""

    caller: JaxPlace
    variable: Any
    is_narrow: bool
    """Whether numbers of an everyday size overflow there, as they do in float16."""


class Sources(NamedTuple):
    masks: frozenset[float] = frozenset()
    """The infinities that the program writes. They may be compared and ranked."""
    suspects: frozenset[Suspect] = frozenset()
    """Only the last of a chain is listed, since the Inf of an earlier one shows in it."""
    number: complex | None = None
    """Its value, if it is a constant."""


_NONE = Sources()


class Infinities:
    """Reads the jaxprs from the arguments forwards. It does not follow a value into a loop's next iteration."""

    def __init__(self, bodies: Sequence[Any], site: JaxPlace) -> None:
        self._sources: dict[tuple[JaxPlace, Any], Sources] = {}
        self.has_backward_pass = False
        for body in bodies:
            self._read(body, (), site)

    def of(self, atom: Any, caller: JaxPlace) -> Sources:
        if not isinstance(atom, core.Literal):
            return self._sources.get((caller, atom), _NONE)
        if np.ndim(atom.val) or not jnp.issubdtype(jnp.result_type(atom.val), np.number):
            return _NONE
        number = complex(atom.val)
        return Sources(frozenset({number.real}) & {math.inf, -math.inf}, number=number)

    def _read(self, function: Any, operands: Sequence[Sources], site: JaxPlace) -> list[Sources]:
        jaxpr = getattr(function, "jaxpr", function)
        self._sources.update(((site, each), given) for each, given in zip(jaxpr.invars, operands, strict=False))
        for equation in jaxpr.eqns:
            name, given = equation.primitive.name, [self.of(atom, site) for atom in equation.invars]
            self.has_backward_pass |= "transpose" in private.transformations_of(private.source_of(equation))
            if bodies := bodies_of(name, equation.params):
                if name == "while":
                    tested, fixed = equation.params["cond_nconsts"], len(given) - len(equation.outvars)
                    self._read(bodies[0], given[:tested] + given[fixed:], site.inside(equation))
                    bodies, given = bodies[1:], given[tested:]
                each_body = (self._read(body, given[name == "cond" :], site.inside(equation)) for body in bodies)
                results = list(map(_merged, zip(*each_body, strict=True)))
            else:
                results = [_result(equation, each, given, site) for each in equation.outvars]
            self._sources.update(((site, each), made) for each, made in zip(equation.outvars, results, strict=True))
        return [self.of(atom, site) for atom in jaxpr.outvars]


def bodies_of(primitive: str, params: Params) -> Sequence[Any]:
    """The jaxprs of a call, a loop, a branch or a `shard_map`."""
    if primitive == "while":
        return params["cond_jaxpr"], params["body_jaxpr"]
    if primitive == "cond":
        return params["branches"]  # type: ignore[no-any-return]
    body = params.get("jaxpr" if primitive in ("scan", "shard_map") else ops.CALLS.get(primitive, ""))
    return () if body is None else (body,)


def is_float(atom: Any) -> bool:
    return isinstance(atom.aval, private.core.ShapedArray) and format_of(atom.aval.dtype) is not None


def largest_of(dtype: Any) -> float:
    return found.max if (found := format_of(dtype)) else math.inf


def _result(equation: Any, variable: Any, operands: Sequence[Sources], site: JaxPlace) -> Sources:
    if not (is_float(variable) and variable.aval.size):
        return _NONE
    name = equation.primitive.name
    if name in ops.KEEP_A_CONSTANT and operands and operands[0].number is not None:
        return operands[0]
    masks, suspects, _ = _NONE if name in ops.END_MASKS else _merged(operands)
    if name in _IDENTITIES and not all(_IDENTITIES[name] in each.masks for each in operands):
        masks -= {_IDENTITIES[name]}
    if masks or not _may_overflow(equation, operands):
        return Sources(masks, suspects)
    # JAX widens float16 to add it up.
    is_narrow = _is_narrow(variable) or (name == "reduce_sum" and any(each.is_narrow for each in suspects))
    return Sources(suspects=frozenset({Suspect(site, variable, is_narrow)}))


def _may_overflow(equation: Any, operands: Sequence[Sources]) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        return _is_narrow(equation.outvars[0]) and equation.invars[0].aval.dtype.itemsize > 1
    # Neither an epsilon does, nor the count of a mean.
    if name in ("add", "sub") and any(each.number is not None for each in operands):
        return False
    if name == "div" and abs(operands[1].number or 0) >= 1:
        return False
    return name in ops.MAKE_INF


def _is_narrow(variable: Any) -> bool:
    return largest_of(variable.aval.dtype) < _NARROW


def _merged(sources: Sequence[Sources]) -> Sources:
    masks = frozenset(mask for each in sources for mask in each.masks)
    return Sources(masks, frozenset(suspect for each in sources for suspect in each.suspects))
