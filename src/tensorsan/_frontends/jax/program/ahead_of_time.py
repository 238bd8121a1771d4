"""Finds the jaxpr of a function that was compiled ahead of time, and keeps the arguments that it would donate."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tensorsan._patching import wrap

_MOST_KEPT = 256


class LoweredFunctions:
    """A lowered function and its compiled form take no weak reference, but share the tree of their `args_info`."""

    def __init__(self) -> None:
        self._jaxprs: dict[int, tuple[Any, Any, str]] = {}

    def start(self) -> Callable[[], object]:
        return wrap(jax.stages.Traced, "lower", self._noting)

    def params_of(self, compiled: Any, count: int) -> dict[str, Any] | None:
        """Those of the `jit` primitive that does the same with this many arrays."""
        _, jaxpr, name = self._jaxprs.get(id(compiled.args_info), (None, None, ""))
        return {"jaxpr": jaxpr, "name": name} if jaxpr is not None and len(jaxpr.in_avals) == count else None

    def _noting(self, lower: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(lower)
        def noted(traced: Any, *args: Any, **kwargs: Any) -> Any:
            lowered = lower(traced, *args, **kwargs)
            if len(self._jaxprs) >= _MOST_KEPT:
                del self._jaxprs[next(iter(self._jaxprs))]
            self._jaxprs[id(lowered.args_info)] = lowered.args_info, traced.jaxpr, traced.fun_name
            return lowered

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
