"""Traces a call again, so that it also tells whether a NaN or an Inf reached one of its exits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tensorsan._frontends.jax import kernels, ops, private
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.program import callbacks
from tensorsan._frontends.jax.program.codes import Unjoined, code_of, code_of_operands, joined
from tensorsan._frontends.jax.program.exits import Exits, Plan, Probe
from tensorsan._frontends.jax.program.infinities import bodies_of

_Probed = tuple[list[Any], list[Any]]
"""The results, and a code for each probe."""


def probed(primitive: Any, params: Params, exits: Exits, *, silent: bool = False) -> Callable[..., list[Any]]:
    """A function to trace. It does what the call, loop or branch does, and has one more result, for `Reading.of`.

    With `silent` it has only that result, and leaves out prints and other equations that have none.
    """

    def with_probes(*args: Any) -> list[Any]:
        ticket = callbacks.new_ticket() if exits.has_callbacks else np.int32(-1)
        tracer = _ProbeTracer(ticket, silent)
        if primitive.name == "jit":
            results, codes = tracer.body(params["jaxpr"], exits.plans[0], args)
        else:
            results, codes = tracer.apply(primitive, params, exits.plans, args)
        return [*(() if silent else results), jnp.stack([ticket, *codes])]

    return with_probes


class _ProbeTracer:
    """Binds a jaxpr's equations again in the current trace. Only calls and loops that hold a probe are rebuilt."""

    def __init__(self, ticket: Any, silent: bool, path: callbacks.Path = ()) -> None:
        self._ticket, self._silent, self._path = ticket, silent, path

    def body(self, function: Any, plan: Plan, operands: Sequence[Any]) -> _Probed:
        """As `call`, for a jaxpr whose arrays cannot be used outside of it."""
        results, codes = self.call(function, plan, operands)
        # The zero gives each code the same type under `shard_map`.
        return results, [code + _zeros(1)[0] for code in joined(codes)]

    def call(self, function: Any, plan: Plan, operands: Sequence[Any]) -> _Probed:
        jaxpr, codes = getattr(function, "jaxpr", function), list[Any]()
        arrays = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(function, "consts", ()), *operands), strict=True)
        )
        outer = jax.sharding.get_abstract_mesh()

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else arrays[atom]

        for at, equation in enumerate(jaxpr.eqns):
            primitive, params, args = equation.primitive, equation.params, list(map(read, equation.invars))
            plans, more, moved = plan.inner.get(at), list[Any](), False
            if self._silent and equation.effects:
                if bodies := bodies_of(primitive.name, params):
                    plans = plans or [Plan()] * len(bodies)
                elif not equation.outvars:
                    continue
            with private.settings_of(equation), private.written_at(equation):
                if plans is None:
                    results = kernels.bind(primitive, params, args)
                else:
                    inner = _ProbeTracer(self._ticket, self._silent, (*self._path, id(params)))
                    results, more = inner.apply(primitive, params, plans, args)
                    # Inside `auto_axes`, a call has another mesh than the function around it.
                    if moved := not outer.empty and jax.sharding.get_abstract_mesh() != outer:
                        more = joined(more)
            codes += jax.sharding.reshard(more, jax.P()) if moved else more  # type: ignore[no-untyped-call]
            arrays.update(zip(equation.outvars, results, strict=True))
        for probe in plan.probes:
            operands = list(map(read, probe.equation.invars)) if probe.equation else ()
            codes.append(_code_on_its_mesh(arrays[probe.variable], operands, probe))
        return list(map(read, jaxpr.outvars)), codes

    def apply(self, primitive: Any, params: Params, plans: Sequence[Plan], operands: Sequence[Any]) -> _Probed:
        if not plans:
            return callbacks.bind_recording(primitive, params, operands, self._ticket, self._path), []
        functions = bodies_of(primitive.name, params)
        run = self.call if primitive.name in ops.CALLS else self.body
        bodies = [functools.partial(run, *each) for each in zip(functions, plans, strict=True)]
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


def _code_on_its_mesh(array: Any, operands: Sequence[Any], probe: Probe) -> Any:
    """Inside `auto_axes` or `explicit_axes`, an array has another mesh than the function around it."""
    own, outer = jax.typeof(array).sharding.mesh, jax.sharding.get_abstract_mesh()
    if own.empty or outer.empty or own == outer:
        if probe.joins:
            return Unjoined.of(array, operands, probe.equation)
        return code_of_operands(probe, operands) if probe.cleaned else code_of(array, probe)
    with jax.sharding.use_abstract_mesh(own):
        code = _code_on_its_mesh(array, operands, probe._replace(joins=False))
    return jax.sharding.reshard(code, jax.P())  # type: ignore[no-untyped-call]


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
