"""Finds where a NaN or an Inf could leave a call without showing in its floating-point results."""

from __future__ import annotations

import collections
import dataclasses
import enum
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from tensorsan._frontends.jax import ops, private
from tensorsan._frontends.jax.call_sites import JAX, JaxPlace
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.program.callbacks import Path
from tensorsan._frontends.jax.program.infinities import Infinities, Sources, bodies_of, is_float

_ACTIVATIONS = tuple(os.path.join(JAX, "_src", folder, "") for folder in ("nn", "scipy"))
_DENSITIES = os.path.join(JAX, "_src", "scipy", "stats", "")
"""They may take a NaN for a number inside their support, or outside of it."""
_DROP_NAN = "one_hot", "comb", "hyp1f1", "hyp2f1", "rel_entr"
_SAMPLERS = os.path.join(JAX, "_src", "random")
_LONGEST_FORMULA = 12


class Shows(enum.IntEnum):
    """Which bad values of an array are sure to make a result of the call non-finite."""

    UNUSED = 0
    NONE = 1
    NAN = 2
    ALL = 3


class Exit(enum.Flag):
    COMPARISON = enum.auto()
    CHOICE = enum.auto()
    """An index, as from `argmax` or a sort."""
    TEST = enum.auto()
    VALUE = enum.auto()
    """A cast to an integer, a callback, or any other."""
    OVERFLOW = enum.auto()
    """Its Inf would go on to be a divisor, to be clipped, or to be taken for a mask."""


class Probe(NamedTuple):
    exit: Exit
    masks: frozenset[float]
    """The infinities that it lets pass."""


_NO_EXIT = Exit(0)
_EXITS = {
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), Exit.COMPARISON),
    **dict.fromkeys(("argmax", "argmin", "sort", "top_k", "approx_top_k"), Exit.CHOICE),
    "is_finite": Exit.TEST,
}
_SHOWS = {**dict.fromkeys(ops.KEEP_NAN, Shows.NAN), **dict.fromkeys(ops.KEEP_NON_FINITE, Shows.ALL)}


@dataclasses.dataclass
class Plan:
    """What to add to one jaxpr."""

    probes: dict[Any, Probe] = dataclasses.field(default_factory=dict)
    """The variables to test."""
    inner: dict[int, list[Plan]] = dataclasses.field(default_factory=dict)
    """By an equation's position, a plan for each of its jaxprs. A callback that has results is listed with none."""
    caller: int = 0
    """The id of the parameters of the equation that runs it."""

    def __bool__(self) -> bool:
        return bool(self.probes or self.inner)

    def located(self, path: Path = ()) -> Iterator[tuple[Path, Any]]:
        """Each probe's variable, in the order of their codes."""
        for at in sorted(self.inner):
            for plan in self.inner[at]:
                yield from plan.located((*path, plan.caller))
        yield from ((path, variable) for variable in self.probes)


class Exits:
    """Reads the jaxprs of one call from the results backwards."""

    def __init__(self, primitive: str, params: Params) -> None:
        self.implied: set[int] = set()
        """The positions of the results whose bad values would show in another, as Adam's mean does in the weights."""
        self.has_callbacks = False
        self._in_shards = False
        """No replay goes in there, so its callbacks need not be recorded."""
        bodies, site = bodies_of(primitive, params), JaxPlace(private.nowhere())
        self._infinities = Infinities(bodies, site)
        self._suspects: set[tuple[JaxPlace, Any]] = set()
        if primitive == "jit":
            jaxpr = _open(bodies[0])
            results = {atom: at for at, atom in enumerate(jaxpr.outvars) if not isinstance(atom, core.Literal)}
            # XLA simplifies `log(exp(x))` and `sqrt(x * x)`, so only a sum is sure to be used as it was returned.
            self._sums = {each.outvars[0] for each in jaxpr.eqns if each.primitive.name in ("add", "add_any", "sub")}
            self.plans = [self._read(bodies[0], (), site, results=results)[0]]
        else:
            self.plans = self._control(primitive, params, [Shows.ALL] * len(_open(bodies[-1]).outvars), site)[0]

    def located(self) -> tuple[tuple[Path, Any], ...]:
        return tuple(each for plan in self.plans for each in plan.located())

    def _read(
        self,
        function: Any,
        outputs: Sequence[Shows],
        site: JaxPlace,
        *,
        results: dict[Any, int] | None = None,
        is_call: bool = False,
    ) -> tuple[Plan, list[tuple[Shows, Exit]]]:
        """Returns what becomes of each operand too. A plain call leaves the probes of those to its caller."""
        jaxpr, plan = _open(function), Plan()
        shows: dict[Any, Shows] = collections.defaultdict(lambda: Shows.UNUSED)
        exits: dict[Any, Exit] = collections.defaultdict(lambda: _NO_EXIT)

        def use(atom: Any, level: Shows, exit: Exit = _NO_EXIT) -> None:
            if not isinstance(atom, core.Literal):
                shows[atom] = max(shows[atom], level)
                if exit and is_float(atom) and atom.aval.size:
                    exits[atom] |= exit

        def settle(variable: Any) -> Shows:
            """All of its uses have been read."""
            level = shows[variable]
            if results and variable in results:
                # XLA may go on with a narrow value as it was before its rounding.
                if level is Shows.ALL and variable in self._sums and variable.aval.dtype.itemsize >= 4:
                    self.implied.add(results[variable])
                return Shows.ALL if is_float(variable) else Shows.NONE
            exit = exits[variable] | (Exit.OVERFLOW if (site, variable) in self._suspects else _NO_EXIT)
            if not exit or level >= (Shows.NAN if exit is Exit.COMPARISON else Shows.ALL):
                return level
            plan.probes[variable] = self._probe(variable, exit, site)
            return level if exit is Exit.OVERFLOW else Shows.NAN

        for atom, level in zip(jaxpr.outvars, outputs, strict=False):
            use(atom, level if is_float(atom) else min(level, Shows.NONE))
        for at, equation in reversed(list(enumerate(jaxpr.eqns))):
            levels, name = list(map(settle, equation.outvars)), equation.primitive.name
            if not (any(levels) or equation.effects):
                continue
            if bodies_of(name, equation.params):
                plans, uses = self._control(name, equation.params, levels, site.inside(equation))
                if any(plans):
                    plan.inner[at] = [dataclasses.replace(each, caller=id(equation.params)) for each in plans]
            else:
                self._note_absorbed(equation, site)
                exit = _exit_of(jaxpr.eqns, at, levels, site)
                uses = [(level, exit) for level in _passed_on(equation, levels)]
                if name in ops.CALLBACKS and equation.outvars and not self._in_shards:
                    plan.inner[at], self.has_callbacks = [], True
            for atom, (level, exit) in zip(equation.invars, uses, strict=True):
                use(atom, level, exit)
        for variable in jaxpr.constvars:
            settle(variable)
        return plan, [(shows[each], exits[each]) if is_call else (settle(each), _NO_EXIT) for each in jaxpr.invars]

    def _probe(self, variable: Any, exit: Exit, site: JaxPlace) -> Probe:
        masks, suspects, _ = self._infinities.of(variable, site)
        if not masks or exit & (Exit.VALUE | Exit.TEST):
            return Probe(exit, frozenset())
        # Here an accident looks like the mask, so it is looked for before the two meet.
        self._suspects.update(each[:2] for each in suspects)
        return Probe(exit, masks)

    def _note_absorbed(self, equation: Any, caller: JaxPlace) -> None:
        """A training step has divisors in every layer and for every weight, so only its narrow ones are probed."""
        clips = equation.primitive.name in ("max", "min") and caller.inside(equation).composite == "clip"
        operands = [self._infinities.of(atom, caller) for atom in equation.invars]
        suspects = [
            each for operand in (operands if clips else _divisors(equation, operands)) for each in operand.suspects
        ]
        wanted = [each[:2] for each in suspects if each.is_narrow or not (clips or self._infinities.has_backward_pass)]
        # A softmax divides by a sum of numbers up to 1, and a backward formula by what the forward pass has seen.
        if wanted and not ((site := caller.inside(equation)).composite == "softmax" or site.transposed):
            self._suspects.update(wanted)

    def _control(
        self, primitive: str, params: Params, outputs: Sequence[Shows], site: JaxPlace
    ) -> tuple[list[Plan], list[tuple[Shows, Exit]]]:
        bodies = bodies_of(primitive, params)
        if primitive in ops.CALLS:
            plan, uses = self._read(bodies[0], outputs, site, is_call=True)
            return [plan], uses
        count = len(_open(bodies[-1]).invars) + (primitive == "cond") + params.get("cond_nconsts", 0)
        # A rejection sampler turns down its own NaNs.
        if primitive == "while" and any(code.co_filename.startswith(_SAMPLERS) for code, _ in site.call):
            return [Plan(), Plan()], [(Shows.NONE, Exit.COMPARISON)] * count
        # The next iteration may overwrite what a loop carries.
        if primitive in ("scan", "while"):
            carried = private.scan_layout(params)[1] if primitive == "scan" else len(outputs) + 1
            outputs = [*[Shows.NONE] * carried, *outputs[carried:]]
        outer, self._in_shards = self._in_shards, self._in_shards or primitive == "shard_map"
        plans = [self._read(body, outputs, site)[0] for body in bodies]
        self._in_shards = outer
        return plans, [(Shows.NONE, _NO_EXIT)] * count


def _passed_on(equation: Any, outputs: Sequence[Shows]) -> list[Shows]:
    """What shows of each operand."""
    name, count = equation.primitive.name, len(equation.invars)
    level = _SHOWS.get(name, Shows.NONE)
    if name == "integer_pow":
        level = Shows.ALL if equation.params["y"] > 0 else Shows.NONE
    elif name == "pow" and isinstance(exponent := equation.invars[1], core.Literal) and np.all(exponent.val != 0):
        level = Shows.NAN
    if level is Shows.NONE or not _holds_bad_values(equation.outvars[0]):
        return [Shows.NONE] * count
    level = min(level, outputs[0])
    return [level, min(level, Shows.NAN)] if name == "div" else [level] * count


def _divisors(equation: Any, operands: Sequence[Sources]) -> Sequence[Sources]:
    name = equation.primitive.name
    if name in ("pow", "integer_pow"):
        exponent = (operands[1].number or 0) if name == "pow" else equation.params["y"]
        return operands[:1] if exponent.real < 0 else ()
    return operands[-1:] if name in ("div", "rsqrt") else ()


def _exit_of(equations: Sequence[Any], at: int, outputs: Sequence[Shows], caller: JaxPlace) -> Exit:
    equation = equations[at]
    name = equation.primitive.name
    if name in ops.CALLBACKS or name in ops.PRINTS or name in ops.WITH_USERS_CODE:
        return Exit.VALUE
    if name in ops.MAY_DROP_NAN and jax.default_backend() == "cpu" and not _passes_nan_on(caller.inside(equation)):
        return Exit.COMPARISON
    gives_integers = any(level and not is_float(each) for each, level in zip(equation.outvars, outputs, strict=True))
    if not (gives_integers and any(map(is_float, equation.invars))):
        return _NO_EXIT
    exit, site = _EXITS.get(name, Exit.VALUE), caller.inside(equation)
    if exit in (Exit.COMPARISON, Exit.TEST) and _passes_nan_on(site):
        return _NO_EXIT
    if exit is Exit.COMPARISON and site.differentiated:
        # In a backward formula, as that of `max`, it only repeats what the op did with a NaN.
        before = (
            each for each in equations[max(at - _LONGEST_FORMULA, 0) : at] if each.primitive.name in ops.WITH_FORMULAS
        )
        if (
            site.recomputed
            or (site.transposed and site.in_library)
            or any(caller.inside(each).call == site.call for each in before)
        ):
            return _NO_EXIT
    return exit


def _passes_nan_on(site: JaxPlace) -> bool:
    """Whether it is inside a function of JAX's, such as `leaky_relu` or `logsumexp`, that gives NaN for NaN."""
    if site.composite:
        return not site.composite.startswith("nan")
    return any(
        code.co_filename.startswith(_ACTIVATIONS)
        and not (code.co_filename.startswith(_DENSITIES) or code.co_name.endswith(_DROP_NAN))
        for code, _ in site.call[:2]
    )


def _open(function: Any) -> Any:
    return getattr(function, "jaxpr", function)


def _holds_bad_values(atom: Any) -> bool:
    """A format of 8 bits or fewer may saturate."""
    return is_float(atom) and atom.aval.dtype.itemsize > 1 and atom.aval.size > 0
