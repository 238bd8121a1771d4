"""Works out what runs in place of a call of the program's: the same, with probes and with nothing donated."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun, primitives

from tensorsan._frontends.jax import private, private_jit
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.program.callbacks import Path
from tensorsan._frontends.jax.program.codes import Reading
from tensorsan._frontends.jax.program.exits import Exits, Knowledge, Probe
from tensorsan._frontends.jax.program.infinities import Seen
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
    probes: tuple[tuple[Path, Probe], ...] = ()
    failure: str | None = None


class Rewriter:
    """For one function. Once a replay has explained a bad value, more probes look for accidents that it could hide.

    It must not keep the function alive, so each method is given the primitive and its parameters.
    """

    def __init__(self, primitive: Any, params: Params) -> None:
        self.current = Rewriting()
        self.spare: Rewriter | None = None
        """Its probes are only for `probe_again`, so they cost the program's own calls nothing."""
        file = private.file_of(params["jaxpr"]) if primitive is primitives.jit_p else ""
        self.is_library = file.startswith(private.LIBRARY)
        self._known = Knowledge()
        self._exits: Exits | None = None
        self._probes_alone: Callable[..., Any] | None = None
        if not file.startswith(OWN_CODE):
            self._rewrite(primitive, params)

    def learn(self, primitive: Any, params: Params, seen: Seen) -> None:
        known, before = self._known.seen, self.current
        if news := {key: kinds | known.get(key, 0) for key, kinds in seen.items() if kinds & ~known.get(key, 0)}:
            known.update(news)
            self._rewrite(primitive, params)
        if self.current.function is not before.function:
            private_jit.forget_twins()

    def probe_again(self, primitive: Any, params: Params, args: Sequence[Any]) -> Reading | None:
        """What today's probes say of an earlier call. None if they cannot be run without calling the program back."""
        if self._exits is None or self._exits.has_callbacks or self.current.failure:
            return None
        if self._probes_alone is None:
            traced = jax.make_jaxpr(probed(primitive, params, self._exits, silent=True))
            self._probes_alone = jax.jit(jaxpr_as_fun(traced(*args)))
        return Reading.of(self._probes_alone(*args)[0], self.current.probes)

    def _rewrite(self, primitive: Any, params: Params) -> None:
        is_jit = primitive is primitives.jit_p
        try:
            exits = Exits(primitive.name, params, self._known, is_library=self.is_library)
            function: Any = None
            probes = exits.located()
            if self._exits and probes == self.current.probes:
                return
            if _needs_probes(exits):
                function = probed(primitive, params, exits)
                function = jax.make_jaxpr(function)(*params["jaxpr"].in_avals) if is_jit else jax.jit(function)
        except Exception as error:
            self.current = self.current._replace(failure=f"{type(error).__name__}: {error}".partition("\n")[0])
            return
        self._exits, self._probes_alone = exits, None
        self.current = Rewriting(function, frozenset(exits.implied), probes)


# It outlives a trace, so that the next one compiles nothing.
_rewriters: weakref.WeakKeyDictionary[Any, Rewriter] = weakref.WeakKeyDictionary()


def rewriter_of(params: Params) -> Rewriter:
    """For the parameters of a `jit`."""
    function = params["jaxpr"]
    if (found := _rewriters.get(function)) is None:
        found = _rewriters[function] = Rewriter(primitives.jit_p, params)
    return found


@functools.lru_cache(256)
def rewriter_of_control(primitive: Any, /, **params: Any) -> Rewriter:
    """For a loop or a branch outside of `jit`."""
    return Rewriter(primitive, params)


def rewritten(params: Params, rewriting: Rewriting | None = None) -> tuple[Params, Rewriting]:
    """The parameters of the `jit` to run, by default with the latest probes."""
    rewriting = rewriting or rewriter_of(params).current
    if rewriting.function is not None:
        params = private.with_another_result(params, rewriting.function)
    if not any(donated := params["donated_invars"]):
        return params, rewriting
    # A replay needs the arguments, and keeping them costs less than copying them.
    options = {**(_NO_CUDA_GRAPHS if jax.default_backend() == "gpu" else {}), **dict(params["compiler_options_kvs"])}
    changed = {"donated_invars": (False,) * len(donated), "compiler_options_kvs": tuple(options.items())}
    return {**params, **changed}, rewriting


def _needs_probes(exits: Exits) -> bool:
    """Raises if it needs some and cannot have them."""
    # A probe over other processes' shards would be a collective that they may not expect.
    if exits.located() and jax.process_count() > 1:
        raise NotImplementedError("a program that runs on several hosts gets no probes")
    return any(exits.plans) and jax.process_count() == 1
