"""Finds the jaxpr of a function that was compiled ahead of time, and gives it probes or keeps its arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from tensorsan._patching import wrap

_MOST_KEPT = 256


@dataclasses.dataclass
class _Lowered:
    args_info: Any
    params: dict[str, Any]
    options: Any = None
    """Those that it was compiled with."""
    with_probes: tuple[Any, Any] = None, None
    """A jaxpr, and its compiled form."""


class LoweredFunctions:
    """A lowered function and its compiled form take no weak reference, but share the tree of their `args_info`."""

    def __init__(self) -> None:
        self._known: dict[int, _Lowered] = {}

    def start(self) -> Callable[[], object]:
        stack = contextlib.ExitStack()
        stack.callback(wrap(jax.stages.Traced, "lower", self._noting))
        stack.callback(wrap(jax.stages.Lowered, "compile", self._noting_options))
        return stack.close

    def params_of(self, compiled: Any, count: int) -> dict[str, Any] | None:
        """Those of the `jit` primitive that does the same with this many arrays."""
        known = self._known.get(id(compiled.args_info))
        return known.params if known and len(known.params["jaxpr"].in_avals) == count else None

    def with_probes(self, compiled: Any, jaxpr: Any) -> Any:
        """The jaxpr that has its probes, compiled for the same devices and layouts. It takes and gives flat lists."""
        known = self._known[id(compiled.args_info)]
        if known.with_probes[0] is not jaxpr:
            taken = compiled.in_tree.flatten_up_to(compiled.input_formats)
            given = compiled.out_tree.flatten_up_to(compiled.output_formats)
            function = jax.jit(
                core.jaxpr_as_fun(jaxpr),
                in_shardings=taken,
                out_shardings=[*given, None],
                compiler_options=known.options,
            )
            known.with_probes = jaxpr, function.lower(*jaxpr.in_avals).compile()
        return known.with_probes[1]

    def _noting(self, lower: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(lower)
        def noted(traced: Any, *args: Any, **kwargs: Any) -> Any:
            lowered = lower(traced, *args, **kwargs)
            if len(self._known) >= _MOST_KEPT:
                del self._known[next(iter(self._known))]
            params = {"jaxpr": traced.jaxpr, "name": traced.fun_name}
            self._known[id(lowered.args_info)] = _Lowered(lowered.args_info, params)
            return lowered

        return noted

    def _noting_options(self, compile: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile)
        def noted(lowered: Any, compiler_options: Any = None, **kwargs: Any) -> Any:
            if known := self._known.get(id(lowered.args_info)):
                known.options = compiler_options
            return compile(lowered, compiler_options, **kwargs)

        return noted


def with_copies_to_donate(compiled: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The arguments and keywords to call it with."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    donated = [at for at in compiled.donate_argnums if at < len(leaves) and isinstance(leaves[at], jax.Array)]
    if not donated:
        return args, kwargs
    for at, copy in zip(donated, jax.device_put([leaves[at] for at in donated], may_alias=False), strict=True):
        leaves[at] = copy
    return jax.tree.unflatten(structure, leaves)
