"""Works out, from a call's jaxprs, which masks and which accidents could put a bad value in each of its variables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tensorsan._frontends.jax import ops, private
from tensorsan._frontends.jax.arrays import format_of
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.program.callbacks import Path
from tensorsan._trace.values import INF, NAN, NEGINF, POSINF

_NARROW = 1e30
_EVERYDAY = 1e6
"""A few constant factors of up to this size leave an overflow of float32 far above any everyday number."""
_FOLDED: dict[str, Callable[..., Any]] = {"sqrt": np.sqrt, "mul": np.multiply, "div": np.divide, "neg": np.negative}
_POLYNOMIAL = "add", "sub", "mul", "neg", "square", "integer_pow", "pow", "convert_element_type"
_IDENTITIES = {"max": NEGINF, "min": POSINF}
_KINDS = {math.inf: POSINF, -math.inf: NEGINF}

FACTOR = (-1,)
"""In place of `Suspect.cleaned`: the probe gives the size of what an Inf is multiplied or divided by, or divides."""

Seen = Mapping[tuple[Path, Any], int]
"""The kinds of bad values that replays have met in each variable."""


class Suspect(NamedTuple):
    """The result of an op that may make a bad value of finite numbers."""

    caller: JaxPlace
    variable: Any
    cleaned: tuple[int, ...] = ()
    """If its operands hold bad values anyway: the kinds to take out of each, so that only new ones are left."""
    is_narrow: bool = False
    """Whether numbers of an everyday size overflow there, as they do in float16."""


class Sources(NamedTuple):
    masks: int = 0
    """The kinds of Inf that the program writes. They may be compared and ranked."""
    seen: int = 0
    """As in `Seen`."""
    suspects: frozenset[Suspect] = frozenset()
    """Where an overflow would show before it is absorbed or masked. If `seen`, where any new bad value would.

    Only the last of a chain is listed, since the Inf of an earlier one shows in it.
    """
    makers: frozenset[Suspect] = frozenset()
    """The ops whose results it holds. There are none for an argument, which has been checked."""
    number: complex | None = None
    """Its value, if it is a constant."""
    shrinks: frozenset[Suspect] = frozenset()
    """The ops since the last layer that could have brought an overflow's true value back to an everyday size."""
    polynomial_of: Any = None
    """A variable, if it is computed from that and from constants alone, as the operand of GELU's `tanh` is."""

    @property
    def expected(self) -> int:
        return self.masks | self.seen


_NONE = Sources()


class Infinities:
    """Reads the jaxprs from the arguments forwards."""

    def __init__(self, primitive: str, params: Params, site: JaxPlace, seen: Seen) -> None:
        self._sources: dict[tuple[JaxPlace, Any], Sources] = {}
        self._seen = seen
        self.has_backward_pass = self.has_loops = False
        self.in_results: set[Suspect] = set()
        """Those whose bad values would be taken for the ones that a result, or a `jax.Ref`, has held before."""
        results = self._control(primitive, params, [_NONE] * count_operands(primitive, params), site, ())
        self.in_results.update(suspect for each in results if each.seen for suspect in each.suspects)

    def of(self, atom: Any, caller: JaxPlace) -> Sources:
        if not isinstance(atom, core.Literal):
            return self._sources.get((caller, atom), _NONE)
        if np.ndim(atom.val) or not jnp.issubdtype(jnp.result_type(atom.val), np.number):
            return _NONE
        number = complex(atom.val)
        return Sources(_KINDS.get(number.real, 0), number=number)

    def _read(self, function: Any, operands: Sequence[Sources], site: JaxPlace, path: Path) -> list[Sources]:
        jaxpr = getattr(function, "jaxpr", function)

        def note(variables: Sequence[Any], sources: Sequence[Sources]) -> None:
            for variable, each in zip(variables, sources, strict=True):
                seen = self._seen.get((path, variable), 0)
                self._sources[site, variable] = each._replace(seen=each.seen | seen) if seen else each

        note(jaxpr.constvars, [_NONE] * len(jaxpr.constvars))
        note(jaxpr.invars, operands)
        for equation in jaxpr.eqns:
            name, given = equation.primitive.name, [self.of(atom, site) for atom in equation.invars]
            self.has_backward_pass |= "transpose" in private.transformations_of(private.source_of(equation))
            if bodies_of(name, params := equation.params):
                results = self._control(name, params, given, site.inside(equation), (*path, id(params)))
            else:
                results = [
                    _result(equation, each, given, site, self._seen.get((path, each), 0)) for each in equation.outvars
                ]
                if results and (results[0].suspects or results[0].seen):
                    results[0] = _with_shrinks(results[0], equation, given, site)
            if name in ops.WRITES and given[0].seen:
                self.in_results |= _newcomers(given[1])
            note(equation.outvars, results)
        return [self.of(atom, site) for atom in jaxpr.outvars]

    def _control(
        self, primitive: str, params: Params, operands: Sequence[Sources], site: JaxPlace, path: Path
    ) -> list[Sources]:
        bodies = bodies_of(primitive, params)
        if primitive == "cond":
            branches = (self._read(body, operands[1:], site, path) for body in bodies)
            return list(map(_merged, zip(*branches, strict=True)))
        if primitive not in ("scan", "while"):
            return self._read(bodies[0], operands, site, path)
        self.has_loops = True
        tested = params.get("cond_nconsts", 0)
        given = operands[tested:]
        fixed, carried = private.scan_layout(params) if primitive == "scan" else (params["body_nconsts"], len(given))
        carry, earlier = list(given[fixed : fixed + carried]), None
        while carry != earlier:
            results = self._read(bodies[-1], [*given[:fixed], *carry, *given[fixed + carried :]], site, path)
            carry, earlier = list(map(_merged, zip(carry, results, strict=False))), carry
        if primitive == "while":
            self._read(bodies[0], [*operands[:tested], *carry], site, path)
        return [*carry, *results[carried:]]


def bodies_of(primitive: str, params: Params) -> Sequence[Any]:
    """The jaxprs of a call, a loop, a branch or a `shard_map`."""
    if primitive == "while":
        return params["cond_jaxpr"], params["body_jaxpr"]
    if primitive == "cond":
        return params["branches"]  # type: ignore[no-any-return]
    body = params.get("jaxpr" if primitive in ("scan", "shard_map") else ops.CALLS.get(primitive, ""))
    return () if body is None else (body,)


def count_operands(primitive: str, params: Params) -> int:
    body = bodies_of(primitive, params)[-1]
    return int(len(getattr(body, "jaxpr", body).invars) + (primitive == "cond") + params.get("cond_nconsts", 0))


def is_float(atom: Any) -> bool:
    return isinstance(atom.aval, private.core.ShapedArray) and format_of(atom.aval.dtype) is not None


def largest_of(dtype: Any) -> float:
    return found.max if (found := format_of(dtype)) else math.inf


def _result(equation: Any, variable: Any, operands: Sequence[Sources], site: JaxPlace, seen: int) -> Sources:
    if not (is_float(variable) and variable.aval.size):
        return _NONE
    name = equation.primitive.name
    if name in ops.KEEP_A_CONSTANT and operands and operands[0].number is not None:
        return operands[0]
    if name in _FOLDED and all(each.number is not None for each in operands):
        with np.errstate(all="ignore"):
            number = complex(_FOLDED[name](*(each.number for each in operands)))
        if not number.imag and 1 / _EVERYDAY < abs(number) < min(_EVERYDAY, largest_of(variable.aval.dtype)):
            return Sources(number=number)
    masks, _, suspects, makers, *_ = _merged([each._replace(seen=0) if each.seen else each for each in operands])
    if name not in ops.MOVES or (makers and name not in ops.KEEP_A_CONSTANT):
        makers = frozenset({Suspect(site, variable)})
    if name in ops.END_MASKS:
        masks, suspects = 0, frozenset()
    elif name in _IDENTITIES and not all(_IDENTITIES[name] & each.masks for each in operands):
        masks &= ~_IDENTITIES[name]
    if not (seen or _may_overflow(equation, operands)):
        return Sources(masks, seen, suspects, makers)
    # JAX widens float16 to add it up.
    is_narrow = _is_narrow(variable) or (name == "reduce_sum" and any(each.is_narrow for each in suspects))
    if not (masks or seen):
        return Sources(suspects=frozenset({Suspect(site, variable, (), is_narrow)}), makers=makers)
    if seen:
        suspects = frozenset(suspect for each in operands for suspect in _newcomers(each))
    # There a score that overflows gets a weight of 0, as it should, and a probe would take a pass over all scores.
    if not (is_narrow or seen & NAN) and site.inside(equation).composite in ("softmax", "logsumexp"):
        return Sources(masks, seen, suspects, makers)
    births = (Suspect(site, variable, cleaned, is_narrow) for cleaned in _cleanings(equation, operands, seen))
    return Sources(masks, seen, suspects.union(births), makers)


def _with_shrinks(result: Sources, equation: Any, operands: Sequence[Sources], site: JaxPlace) -> Sources:
    name = equation.primitive.name
    if name in ops.END_MASKS:
        return result
    given = zip(equation.invars, operands, strict=True)
    roots = [each.polynomial_of or atom for atom, each in given if each.number is None]
    variables = len(set(map(id, roots)))
    shrinks = frozenset[Suspect]().union(*(each.shrinks for each in operands))
    scaled = operands[:1] if name == "div" else operands
    if any(each.suspects or each.seen for each in scaled) and _may_shrink(name, operands, variables):
        shrinks |= {Suspect(site, equation.outvars[0])}
    is_polynomial = name in _POLYNOMIAL and variables == 1
    return result._replace(shrinks=shrinks, polynomial_of=roots[0] if is_polynomial else None)


def _may_shrink(name: str, operands: Sequence[Sources], variables: int) -> bool:
    if name == "mul":
        return variables > 1 or any(0 < abs(each.number or 0) < 1 / _EVERYDAY for each in operands)
    if name == "div":
        return operands[1].number is None or abs(operands[1].number) > _EVERYDAY
    if name == "pow":
        return (operands[1].number or 0).real < 1
    return name in ("log", "log1p")


def _newcomers(operand: Sources) -> frozenset[Suspect]:
    """Where a bad value would show that this operand has not held before."""
    return operand.suspects if operand.expected else operand.makers


def _cleanings(equation: Any, operands: Sequence[Sources], seen: int) -> Iterator[tuple[int, ...]]:
    """For an op whose result holds bad values anyway. Each is as in `Suspect.cleaned`."""
    name, expected = equation.primitive.name, tuple(each.expected for each in operands)
    if not any(expected) or equation.effects or name in ops.KERNELS:
        return
    may_hide_nan = name not in ops.MOVES or any(kinds and not kinds & NAN for kinds in expected)
    if _may_overflow(equation, operands) or (seen & NAN and may_hide_nan):
        yield expected
    # In `where(valid, log(x), -inf)` it matters whether a bad value of the logarithm is selected.
    if name == "select_n" and sum(map(bool, expected)) > 1:
        for at, case in enumerate(operands):
            if case.seen & ~case.masks and case.number is None:
                yield tuple(case.masks if other == at else kinds and NAN | INF for other, kinds in enumerate(expected))


def _may_overflow(equation: Any, operands: Sequence[Sources]) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        return _is_narrow(equation.outvars[0]) and equation.invars[0].aval.dtype.itemsize > 1
    # An epsilon does not, nor the count of a mean, a root, or a rate of decay.
    if name in ("add", "sub") and any(each.number is not None for each in operands):
        return False
    if name == "div" and abs(operands[1].number or 0) >= 1:
        return False
    if name in ("mul", "pow") and any(0 < (each.number or 0).real <= 1 for each in operands):
        return False
    return name in ops.MAKE_INF


def _is_narrow(variable: Any) -> bool:
    return largest_of(variable.aval.dtype) < _NARROW


def _merged(sources: Sequence[Sources]) -> Sources:
    """For a value that may be any of these, as the result of a branch is."""
    masks = seen = 0
    for each in sources:
        masks, seen = masks | each.masks, seen | each.seen
    suspects = frozenset[Suspect]().union(*(_newcomers(each) if seen else each.suspects for each in sources))
    makers = frozenset[Suspect]().union(*(each.makers for each in sources))
    shrinks = frozenset[Suspect]().union(*(each.shrinks for each in sources))
    return Sources(masks, seen, suspects, makers, shrinks=shrinks)
