"""Traces a call again, so that it also tells whether a NaN or an Inf reached one of its exits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tensorsan._checks.jitted import widened
from tensorsan._frontends.jax import kernels, private
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.program import callbacks
from tensorsan._frontends.jax.program.exits import Exit, Exits, Plan, Probe
from tensorsan._frontends.jax.program.infinities import bodies_of, largest_of
from tensorsan._trace.values import Value

_FAILED_TEST = 1

_Probed = tuple[list[Any], list[Any]]
"""The results, and a code for each probe."""


class Reading(NamedTuple):
    """What a probed call gives after its own results."""

    codes: tuple[int, ...] = ()
    """Empty if no probe met a bad value. Otherwise it is equal for calls whose probes met the same kinds."""
    answers: callbacks.Answers | None = None

    @classmethod
    def of(cls, array: Any) -> Reading:
        ticket, *codes = np.asarray(array if array.is_fully_addressable else array.addressable_data(0)).tolist()
        return cls(tuple(codes) if any(codes) else (), callbacks.take_answers(ticket))


def gives_code(value: Value, code: int) -> bool:
    """Whether it holds what a probe has reported: twice the worst kind, plus one if all values are bad."""
    counts = value.counts
    return code == _FAILED_TEST or bool(
        (counts.neginf, counts.posinf, counts.nan)[code // 2 - 1] and (value.bad == value.size or not code % 2)
    )


def probed(primitive: Any, params: Params, exits: Exits) -> Callable[..., list[Any]]:
    """A function to trace. It does what the call, loop or branch does, and has one more result, for `Reading.of`."""

    def with_probes(*args: Any) -> list[Any]:
        ticket = callbacks.new_ticket() if exits.has_callbacks else np.int32(-1)
        tracer = _ProbeTracer(ticket)
        if primitive.name == "jit":
            results, codes = tracer.call(params["jaxpr"], exits.plans[0], args)
        else:
            results, codes = tracer.apply(primitive, params, exits.plans, args)
        return [*results, jnp.stack([ticket, *codes])]

    return with_probes


class _ProbeTracer:
    """Binds a jaxpr's equations again in the current trace. Only calls and loops that hold a probe are rebuilt."""

    def __init__(self, ticket: Any, path: callbacks.Path = ()) -> None:
        self._ticket, self._path = ticket, path

    def call(self, function: Any, plan: Plan, operands: Sequence[Any]) -> _Probed:
        jaxpr, codes = getattr(function, "jaxpr", function), list[Any]()
        arrays = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(function, "consts", ()), *operands), strict=True)
        )

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else arrays[atom]

        for at, equation in enumerate(jaxpr.eqns):
            primitive, params, args = equation.primitive, equation.params, list(map(read, equation.invars))
            with private.settings_of(equation), private.written_at(equation):
                if at in plan.inner:
                    inner = _ProbeTracer(self._ticket, (*self._path, id(params)))
                    results, more = inner.apply(primitive, params, plan.inner[at], args)
                    codes += more
                else:
                    results = kernels.bind(primitive, params, args)
            arrays.update(zip(equation.outvars, results, strict=True))
        # The zero gives each code the same type under `shard_map`.
        codes += [
            self._probe_on_its_mesh(arrays[variable], probe) + _zeros(1)[0] for variable, probe in plan.probes.items()
        ]
        return list(map(read, jaxpr.outvars)), codes

    def apply(self, primitive: Any, params: Params, plans: Sequence[Plan], operands: Sequence[Any]) -> _Probed:
        if not plans:
            return callbacks.bind_recording(primitive, params, operands, self._ticket, self._path), []
        functions = bodies_of(primitive.name, params)
        bodies = [functools.partial(self.call, *each) for each in zip(functions, plans, strict=True)]
        sizes = [len(list(plan.located())) for plan in plans]
        if primitive.name == "scan":
            return _scan(params, bodies[0], sizes[0], operands)
        if primitive.name == "while":
            return _while(params, bodies[0], bodies[1], sizes[1], operands)
        if primitive.name == "shard_map":
            return _shard_map(params, bodies[0], operands)
        if primitive.name == "cond":
            return _cond(params, bodies, sizes, operands)
        if primitive.name == "jit":
            results, codes = bodies[0](list(map(_placed, operands, params["in_shardings"])))
            return list(map(_placed, results, params["out_shardings"])), codes
        return bodies[0](_recomputed(params, operands) if primitive.name == "remat2" else operands)

    def _probe_on_its_mesh(self, array: Any, probe: Probe) -> Any:
        """Inside `auto_axes` or `explicit_axes`, an array has another mesh than the function around it."""
        own, outer = jax.typeof(array).sharding.mesh, jax.sharding.get_abstract_mesh()
        if own.empty or outer.empty or own == outer:
            return self._probe(array, probe)
        with jax.sharding.use_abstract_mesh(own):
            code = self._probe(array, probe)
        return jax.sharding.reshard(code, jax.P())  # type: ignore[no-untyped-call]

    def _probe(self, array: Any, probe: Probe) -> Any:
        # A loss scaler works this out for every gradient, and XLA does so only once.
        if probe.exit is Exit.TEST:
            return (~jnp.isfinite(array).all()).astype(np.int32)
        # XLA may skip the rounding to float16 for the probe alone, so a number out of range counts as an Inf.
        largest = largest_of(jnp.result_type(array))
        with jax.numpy_dtype_promotion("standard"):
            array = widened(jnp.abs(array) if jnp.iscomplexobj(array) else jnp.asarray(array))
        kinds = jnp.where(jnp.isnan(array), np.int8(3), np.int8(0))
        for code, infinity in enumerate((-math.inf, math.inf), 1):
            if infinity not in probe.masks:
                kinds = jnp.where(array > largest if infinity > 0 else array < -largest, np.int8(code), kinds)
        return 2 * kinds.max().astype(np.int32) + (kinds.min() > 0).astype(np.int32)


_Body = Callable[[Sequence[Any]], _Probed]


def _scan(params: Params, body: _Body, size: int, operands: Sequence[Any]) -> _Probed:
    fixed, carried = private.scan_layout(params)

    def step(state: _Probed, layers: list[Any]) -> tuple[_Probed, list[Any]]:
        results, codes = body([*operands[:fixed], *state[0], *layers])
        return (results[:carried], list(map(jnp.maximum, state[1], codes))), results[carried:]

    start, stacks = (list(operands[fixed : fixed + carried]), _zeros(size)), list(operands[fixed + carried :])
    (carry, codes), rows = jax.lax.scan(step, start, stacks, params["length"], params["reverse"], params["unroll"])
    return [*carry, *rows], codes


def _while(params: Params, test: _Body, body: _Body, size: int, operands: Sequence[Any]) -> _Probed:
    """The condition is carried, since it may hold probes too."""
    tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def step(state: tuple[Any, list[Any], Any]) -> tuple[Any, list[Any], Any]:
        going, carry, codes = state
        results, in_body = body([*operands[tested:fixed], *carry])
        # Under vmap the loop runs until every example is done, and those that are keep what they have.
        if going.ndim:
            spread = (jax.lax.broadcast_in_dim(going, old.shape, range(going.ndim)) for old in carry)
            results = list(map(jax.lax.select, spread, results, carry))
        (going,), in_test = test([*operands[:tested], *results])
        return going, results, list(map(jnp.maximum, codes, in_test + in_body))

    (going,), in_test = test([*operands[:tested], *operands[fixed:]])
    start = going, list(operands[fixed:]), in_test + _zeros(size)
    return jax.lax.while_loop(lambda state: state[0].any(), step, start)[1:]


def _cond(params: Params, bodies: Sequence[_Body], sizes: Sequence[int], operands: Sequence[Any]) -> _Probed:
    def branch(at: int) -> _Probed:
        results, codes = bodies[at](operands[1:])
        return results, _zeros(sum(sizes[:at])) + codes + _zeros(sum(sizes[at + 1 :]))

    branches = [functools.partial(branch, at) for at in range(len(bodies))]
    # `lax.platform_dependent` compiles only the branch of its platform.
    if platforms := params.get("branches_platforms"):
        named = {name: each for names, each in zip(platforms, branches, strict=True) for name in names or ("default",)}
        return jax.lax.platform_dependent(**named)  # type: ignore[no-any-return]
    return jax.lax.switch(operands[0], branches)  # type: ignore[no-any-return]


def _shard_map(params: Params, body: _Body, operands: Sequence[Any]) -> _Probed:
    axes = tuple(sorted(params["newly_manual_axes"], key=str))

    def per_device(*arrays: Any) -> _Probed:
        results, codes = body(arrays)
        return results, jax.lax.pmax(codes, axes)  # type: ignore[no-untyped-call]

    replicated = jax.P()  # type: ignore[no-untyped-call]
    specs = {"in_specs": params["in_specs"], "out_specs": (list(params["out_specs"]), replicated)}
    mapped = jax.shard_map(
        per_device, mesh=params["mesh"], axis_names=set(axes), check_vma=params["check_vma"], **specs
    )
    return mapped(*operands)


def _placed(array: Any, sharding: Any) -> Any:
    is_given = isinstance(sharding, jax.sharding.Sharding)
    return jax.lax.with_sharding_constraint(array, sharding) if is_given else array  # type: ignore[no-untyped-call]


def _recomputed(params: Params, operands: Sequence[Any]) -> list[Any]:
    """The barrier that keeps XLA from undoing a remat."""
    wanted = np.broadcast_to(params["prevent_cse"], len(operands)) & params["differentiated"]
    behind = {at: operands[at] for at in np.flatnonzero(wanted).tolist()}
    behind = jax.lax.optimization_barrier(behind)  # type: ignore[no-untyped-call]
    return [behind.get(at, each) for at, each in enumerate(operands)]


def _zeros(size: int) -> list[Any]:
    """Under `shard_map` they differ by device from the start, since a loop's carry cannot change its type."""
    zero, axes = np.int32(0), jax.sharding.get_abstract_mesh().manual_axes
    return [jax.lax.pcast(zero, axes, to="varying") if axes else zero] * size
