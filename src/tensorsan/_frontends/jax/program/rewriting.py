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
from tensorsan._frontends.jax.program.exits import Exits
from tensorsan._frontends.jax.program.probes import probed
from tensorsan._frontends.jax.program.result_check import is_on_cpu
from tensorsan._trace.frames import OWN_CODE

CONTROL = frozenset({"scan", "while", "cond"})

_NO_CUDA_GRAPHS = {"xla_gpu_enable_command_buffer": ""}
"""Without donation the state moves in each call, and no kernel would start until XLA had updated the whole graph."""


class Rewriting(NamedTuple):
    function: Any = None
    """The jaxpr of a `jit` with its probes, or None if it needs none."""
    implied: frozenset[int] = frozenset()
    """As in `Exits`."""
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
    options = {**({} if is_on_cpu() else _NO_CUDA_GRAPHS), **dict(params["compiler_options_kvs"])}
    return {**params, "donated_invars": (False,) * len(donated), "compiler_options_kvs": tuple(options.items())}


def probed_control(primitive: Any, args: Sequence[Any], params: Params) -> Any:
    """For a loop or a branch outside of `jit`: a jitted function with its probes, or None if it needs none."""
    if function := _probed_control(primitive, **params):
        function.trace(*args)  # so that a failure is not taken for the program's
    return function


@functools.lru_cache(256)
def _probed_control(primitive: Any, /, **params: Any) -> Any:
    exits = Exits(primitive.name, params)
    return jax.jit(probed(primitive, params, exits)) if any(exits.plans) else None


def _rewriting(params: Params) -> Rewriting:
    function = params["jaxpr"]
    # What goes into a function such as `jnp.argmax` has been checked.
    if private.file_of(function).startswith((OWN_CODE, *private.LIBRARY)):
        return Rewriting()
    try:
        exits = Exits("jit", params)
        traced = (
            jax.make_jaxpr(probed(primitives.jit_p, params, exits))(*function.in_avals) if any(exits.plans) else None
        )
    except Exception as error:
        return Rewriting(failure=f"{type(error).__name__}: {error}".partition("\n")[0])
    return Rewriting(traced, frozenset(exits.implied))
