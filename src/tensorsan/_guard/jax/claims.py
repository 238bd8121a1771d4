"""Tells from a call's arguments whether it is JAX's."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from tensorsan._views.pytrees import attributes

JITTED = type(jax.jit(abs))
COMPILED = JITTED, jax.stages.Compiled
# An attribute may be a data set or a vocabulary.
_MOST_ITEMS = 10_000
_CONTAINERS = list, tuple, dict, deque


def claims(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a JAX array or a jitted function is among these, or among the attributes of one such as `self`."""
    if any(map(is_jaxs, args)):
        return True
    leaves = _leaves((args, kwargs), math.inf)
    held = (value for leaf in leaves if not isinstance(leaf, type) for value in attributes(leaf).values())
    return any(map(is_jaxs, leaves)) or any(is_jaxs(leaf) for value in held for leaf in _leaves(value, _MOST_ITEMS))


def is_jaxs(leaf: object) -> bool:
    return isinstance(leaf, (*COMPILED, jax.Array, jax.Ref))


def _leaves(tree: Any, items: float) -> list[Any]:
    """A container stays a leaf once so many items were met, or if it was met before, as in a cycle."""
    met: dict[int, Any] = {}

    def stays_whole(node: Any) -> bool:
        nonlocal items
        if not isinstance(node, _CONTAINERS):
            return False
        whole, met[id(node)] = id(node) in met or len(node) > items, node
        items -= 0 if whole else len(node)
        return whole

    try:
        return jax.tree.leaves(tree, stays_whole)
    except ValueError:  # a dict whose keys cannot be sorted is no pytree
        return []
