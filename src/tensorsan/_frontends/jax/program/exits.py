"""Finds where a NaN or an Inf could leave a call without showing in its floating-point results."""

from __future__ import annotations

import collections
import dataclasses
import enum
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from tensorsan._frontends.jax import ops, private
from tensorsan._frontends.jax.call_sites import JAX, JaxPlace
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.program.callbacks import Path
from tensorsan._frontends.jax.program.infinities import (
    FACTOR,
    Infinities,
    Sources,
    Suspect,
    bodies_of,
    count_operands,
    is_float,
)
from tensorsan._trace.values import INF, NAN

SMALL = 2**18
"""An array of up to this many elements may be kept to the end of a call."""

_ACTIVATIONS = tuple(os.path.join(JAX, "_src", folder, "") for folder in ("nn", "scipy"))
_DENSITIES = os.path.join(JAX, "_src", "scipy", "stats", "")
"""They may take a NaN for a number inside their support, or outside of it."""
_DROP_NAN = "one_hot", "comb", "hyp1f1", "hyp2f1", "rel_entr"
_SAMPLERS = os.path.join(JAX, "_src", "random")
_LONGEST_FORMULA = 12
_HIGH_BOUND = 1e12
_SATURATING = "exp", "exp2", "expm1", "tanh", "logistic", "erf", "erfc", "atan", "clamp"
_BOUNDS = "max", "min", "clamp"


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
    HIDDEN = enum.auto()
    """It would go on to be a divisor, to be levelled off, or to be taken for a mask or an explained value."""


class Probe(NamedTuple):
    variable: Any
    exit: Exit
    masks: int = 0
    """The kinds of Inf that it lets pass."""
    joins: bool = False
    """Whether it may share one reduction with others. Only the last of those that meet a bad value then says so."""
    cleaned: tuple[int, ...] = ()
    """As in `Suspect`. If given, it tests what its equation makes of the cleaned operands."""
    equation: Any = None
    """The one that makes the variable."""


@dataclasses.dataclass
class Knowledge:
    """What is kept of one function, from one plan to the next."""

    seen: dict[tuple[Path, Any], int] = dataclasses.field(default_factory=dict)
    """As in `Seen`."""
    suspects: dict[tuple[JaxPlace, Any], set[tuple[int, ...]]] = dataclasses.field(default_factory=dict)
    """None is ever dropped, since the replays so far have explained only calls that it did not report."""
    site: JaxPlace = dataclasses.field(default_factory=lambda: JaxPlace(private.nowhere()))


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

    probes: list[Probe] = dataclasses.field(default_factory=list)
    inner: dict[int, list[Plan]] = dataclasses.field(default_factory=dict)
    """By an equation's position, a plan for each of its jaxprs. A callback that has results is listed with none."""
    caller: int = 0
    """The id of the parameters of the equation that runs it."""

    def __bool__(self) -> bool:
        return bool(self.probes or self.inner)

    def located(self, path: Path = ()) -> Iterator[tuple[Path, Probe]]:
        """Each probe, in the order of their codes."""
        for at in sorted(self.inner):
            for plan in self.inner[at]:
                yield from plan.located((*path, plan.caller))
        yield from ((path, probe) for probe in self.probes)


class Exits:
    """Reads the jaxprs of one call from the results backwards."""

    def __init__(self, primitive: str, params: Params, known: Knowledge, *, is_library: bool = False) -> None:
        """What goes into a library function such as `jnp.argmax` has been checked, so only its divisors are exits."""
        self.implied: set[int] = set()
        """The positions of the results whose bad values would show in another, as Adam's mean does in the weights."""
        self.has_callbacks = False
        self._is_library = is_library
        self._in_shards = False
        """No replay goes in there, so its callbacks need not be recorded."""
        self._infinities = Infinities(primitive, params, known.site, known.seen)
        self._suspects, self._has_new_suspects = known.suspects, False
        self._suspect(self._infinities.in_results)
        while True:
            self._has_new_suspects = False
            self.plans = self._plans(primitive, params, known.site)
            # In a loop, a suspect may come after its use. A quotient is read before its divisor.
            if not (self._has_new_suspects and (self._infinities.has_loops or known.seen)):
                break

    def located(self) -> tuple[tuple[Path, Probe], ...]:
        return tuple(each for plan in self.plans for each in plan.located())

    def _plans(self, primitive: str, params: Params, site: JaxPlace) -> list[Plan]:
        body = bodies_of(primitive, params)[-1]
        jaxpr = _open(body)
        if primitive != "jit":
            return self._control(primitive, params, [Shows.ALL] * len(jaxpr.outvars), site)[0]
        results = {atom: at for at, atom in enumerate(jaxpr.outvars) if not isinstance(atom, core.Literal)}
        # XLA simplifies `log(exp(x))` and `sqrt(x * x)`, so only a sum is sure to be used as it was returned.
        self._sums = {each.outvars[0] for each in jaxpr.eqns if each.primitive.name in ("add", "add_any", "sub")}
        return [self._read(body, (), site, results=results)[0]]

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

        def settle(variable: Any, equation: Any = None) -> Shows:
            """All of its uses have been read."""
            level, ways = probe(variable, equation), sorted(self._suspects.get((site, variable), ()))
            if FACTOR in ways and not _has_factor(equation):
                ways.remove(FACTOR)
            plan.probes += [Probe(variable, Exit.HIDDEN, cleaned=way, equation=equation) for way in ways if way]
            return level

        def probe(variable: Any, equation: Any) -> Shows:
            level, sources = shows[variable], self._infinities.of(variable, site)
            # A new bad value does not show beside an old one.
            most = Shows.NONE if sources.seen & NAN else Shows.NAN if sources.seen else Shows.ALL
            if results and variable in results:
                # XLA may go on with a narrow value as it was before its rounding.
                if level is Shows.ALL and variable in self._sums and variable.aval.dtype.itemsize >= 4:
                    self.implied.add(results[variable])
                return most if is_float(variable) else Shows.NONE
            is_suspect = () in self._suspects.get((site, variable), ())
            level, exit = min(level, most), exits[variable] | (Exit.HIDDEN if is_suspect else _NO_EXIT)
            if not exit or level >= (Shows.NAN if exit is Exit.COMPARISON else Shows.ALL):
                return level
            masks = 0 if exit & (Exit.VALUE | Exit.TEST | Exit.HIDDEN) else sources.masks
            if masks or sources.seen:
                # Here an accident looks like the mask, so it is looked for before the two meet.
                self._suspect(sources.suspects)
            joins = exit is Exit.HIDDEN and not sources.seen and self._lives_long(variable, site.inside(equation))
            plan.probes.append(Probe(variable, exit, masks, joins, (), equation))
            if exit is not Exit.HIDDEN:
                return min(most, Shows.NAN)
            return most if variable.aval.dtype.itemsize >= 4 else level

        for atom, level in zip(jaxpr.outvars, outputs, strict=False):
            use(atom, level if is_float(atom) else min(level, Shows.NONE))
        for at, equation in reversed(list(enumerate(jaxpr.eqns))):
            levels, name = [settle(each, equation) for each in equation.outvars], equation.primitive.name
            if not (any(levels) or equation.effects):
                continue
            if bodies_of(name, equation.params):
                plans, uses = self._control(name, equation.params, levels, site.inside(equation))
                if any(plans):
                    plan.inner[at] = [dataclasses.replace(each, caller=id(equation.params)) for each in plans]
            else:
                self._note_absorbed(equation, site)
                exit = _NO_EXIT if self._is_library else _exit_of(jaxpr.eqns, at, levels, site)
                uses = [(level, exit) for level in _passed_on(equation, levels)]
                if name in ops.CALLBACKS and equation.outvars and not self._in_shards:
                    plan.inner[at], self.has_callbacks = [], True
            for atom, (level, exit) in zip(equation.invars, uses, strict=True):
                use(atom, level, exit)
        for variable in jaxpr.constvars:
            settle(variable)
        return plan, [(shows[each], exits[each]) if is_call else (settle(each), _NO_EXIT) for each in jaxpr.invars]

    def _suspect(self, suspects: Iterable[Suspect]) -> None:
        for caller, variable, cleaned, _ in suspects:
            ways = self._suspects.setdefault((caller, variable), set())
            self._has_new_suspects = self._has_new_suspects or cleaned not in ways
            ways.add(cleaned)

    def _lives_long(self, variable: Any, site: JaxPlace) -> bool:
        """Whether it costs nothing to keep it to the end of the call: it is small, or a part of the optimizer."""
        if variable.aval.size <= SMALL:
            return True
        # Two weights of one shape may be sharded differently.
        return self._infinities.has_backward_pass and not site.differentiated and jax.device_count() == 1

    def _note_absorbed(self, equation: Any, caller: JaxPlace) -> None:
        operands = [self._infinities.of(atom, caller) for atom in equation.invars]
        if _levels_off(equation, operands, caller):
            absorbed: Sequence[Sources] = operands
            suspects = _levelled_wrongly(equation, operands, caller)
            factors = [each for operand in operands for each in operand.shrinks]
        else:
            absorbed = _divisors(equation, operands)
            suspects = [each for operand in absorbed for each in operand.suspects]
            factors = [Suspect(caller, equation.outvars[0])] if absorbed else []
        # A replay has judged this Inf only for factors of the size that it met.
        if any(each.seen & INF & ~each.masks for each in absorbed):
            suspects += [each._replace(cleaned=FACTOR) for each in factors]
        if not suspects or (site := caller.inside(equation)).composite in ops.SOFTMAXES:
            return
        # A backward formula divides by what the forward pass has seen.
        if not (site.transposed or site.recomputed):
            self._suspect(suspects)

    def _control(
        self, primitive: str, params: Params, outputs: Sequence[Shows], site: JaxPlace
    ) -> tuple[list[Plan], list[tuple[Shows, Exit]]]:
        bodies = bodies_of(primitive, params)
        if primitive in ops.CALLS:
            plan, uses = self._read(bodies[0], outputs, site, is_call=True)
            return [plan], uses
        count = count_operands(primitive, params)
        # A rejection sampler turns down its own NaNs.
        if primitive == "while" and _is_in_sampler(site):
            return [Plan(), Plan()], [(Shows.NONE, _NO_EXIT if self._is_library else Exit.COMPARISON)] * count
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


def _levels_off(equation: Any, operands: Sequence[Sources], caller: JaxPlace) -> bool:
    """Whether it may make a wrong finite number of an overflow, as in `exp(-x * x / s)`. An activation does not."""
    name = equation.primitive.name
    if name in ("max", "min") and caller.inside(equation).composite == "clip":
        return True
    # ReLU gives 0 for the true value too.
    is_relu = any(each.number == 0 for each in operands)
    is_bound = name in ("max", "min") and not is_relu and any(each.number or each.shrinks for each in operands)
    return (is_bound or name in _SATURATING) and not _passes_nan_on(caller.inside(equation))


def _levelled_wrongly(equation: Any, operands: Sequence[Sources], caller: JaxPlace) -> list[Suspect]:
    """In a wide format, the true value gives the same result unless it was shrunk on its way or the bound is high."""
    bounds = (abs(each.number or 0) for each in operands if equation.primitive.name in _BOUNDS)
    is_high = any(_HIGH_BOUND < bound < np.inf for bound in bounds)
    wide = [each for operand in operands if is_high or operand.shrinks for each in operand.suspects]
    narrow = [each for operand in operands for each in operand.suspects if each.is_narrow]
    return narrow if not wide or _is_in_sampler(caller.inside(equation)) else narrow + wide


def _is_in_sampler(site: JaxPlace) -> bool:
    return any(code.co_filename.startswith(_SAMPLERS) for code, _ in site.call)


def _divisors(equation: Any, operands: Sequence[Sources]) -> Sequence[Sources]:
    name = equation.primitive.name
    if name in ("pow", "integer_pow"):
        exponent = (operands[1].number or 0) if name == "pow" else equation.params["y"]
        return operands[:1] if exponent.real < 0 else ()
    return operands[-1:] if name in ("div", "rsqrt") else ()


def _has_factor(equation: Any) -> bool:
    return equation.primitive.name in ("mul", "div") and not any(isinstance(a, core.Literal) for a in equation.invars)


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
