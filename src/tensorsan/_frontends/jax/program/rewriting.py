"""Works out what runs in place of a call of the program's: the same, with probes and with nothing donated."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import primitives

from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.program.callbacks import Path
from tensorsan._frontends.jax.program.exits import Exits
from tensorsan._frontends.jax.program.probes import probed
from tensorsan._trace.frames import OWN_CODE

CONTROL = frozenset({"scan", "while", "cond"})

_NO_CUDA_GRAPHS = {"xla_gpu_enable_command_buffer": ""}
"""Without donation the state moves in each call, and no kernel would start until XLA had updated the whole graph."""


class Rewriting(NamedTuple):
    function: Any = None
    """A `jit`'s jaxpr with its probes, or a jitted function for a loop or a branch. None if it needs no probes."""
    implied: frozenset[int] = frozenset()
    """As in `Exits`."""
    probes: tuple[tuple[Path, Any], ...] = ()
    failure: str | None = None


# It outlives a trace, so that the next one compiles nothing.
_rewritings: weakref.WeakKeyDictionary[Any, Rewriting] = weakref.WeakKeyDictionary()


def rewriting_of(params: Params) -> Rewriting:
    """For the parameters of a `jit`."""
    function = params["jaxpr"]
    if (found := _rewritings.get(function)) is None:
        found = _rewritings[function] = _rewriting(params)
    return found


def rewritten(params: Params) -> Params:
    """The parameters of the `jit` to run."""
    if (function := rewriting_of(params).function) is not None:
        params = private.with_another_result(params, function)
    if not any(donated := params["donated_invars"]):
        return params
    # A replay needs the arguments, and keeping them costs less than copying them.
    options = {**(_NO_CUDA_GRAPHS if jax.default_backend() == "gpu" else {}), **dict(params["compiler_options_kvs"])}
    return {**params, "donated_invars": (False,) * len(donated), "compiler_options_kvs": tuple(options.items())}


def rewriting_of_control(primitive: Any, args: Sequence[Any], params: Params) -> Rewriting:
    """For a loop or a branch outside of `jit`."""
    found = _rewriting_of_control(primitive, **params)
    if found.function:
        found.function.trace(*args)  # so that a failure is not taken for the program's
    return found


@functools.lru_cache(256)
def _rewriting_of_control(primitive: Any, /, **params: Any) -> Rewriting:
    exits = Exits(primitive.name, params)
    function = jax.jit(probed(primitive, params, exits)) if _needs_probes(exits) else None
    return Rewriting(function, probes=exits.located())


def _needs_probes(exits: Exits) -> bool:
    """Raises if it needs some and cannot have them."""
    # A probe over other processes' shards would be a collective that they may not expect.
    if exits.located() and jax.process_count() > 1:
        raise NotImplementedError("a program that runs on several hosts gets no probes")
    return any(exits.plans) and jax.process_count() == 1


def _rewriting(params: Params) -> Rewriting:
    function = params["jaxpr"]
    # What goes into a function such as `jnp.argmax` has been checked.
    if private.file_of(function).startswith((OWN_CODE, *private.LIBRARY)):
        return Rewriting()
    try:
        exits = Exits("jit", params)
        traced = None
        if _needs_probes(exits):
            traced = jax.make_jaxpr(probed(primitives.jit_p, params, exits))(*function.in_avals)
    except Exception as error:
        return Rewriting(failure=f"{type(error).__name__}: {error}".partition("\n")[0])
    return Rewriting(traced, frozenset(exits.implied), exits.located())
