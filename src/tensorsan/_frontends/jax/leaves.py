"""Finds the arrays in a call's arguments and results without reading them, and names each by its path."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tensorsan._frontends.jax.arrays import HOST_TYPES, dtype_of, format_of
from tensorsan._views.containers import children_of_any, is_inert
from tensorsan._views.pytrees import Children, TreeWalker, attributes

Leaf = tuple[str, Any]

_DEEPEST = 32


class _Leaves(TreeWalker):
    """Also opens objects that are not pytrees, to a limited depth, since anything may be reached through them."""

    def expand(self, x: Any, path: str) -> Children:
        if isinstance(x, (jax.Array, jax.Ref, *HOST_TYPES)):
            self.leaves.append((path, x))
        elif self.object_depth < _DEEPEST and not is_inert(x) and self.is_new(x):
            if (found := children_of_any(x)) is not None:
                return found
            # The attributes of a jitted function or a Python module are none of the program's data.
            if not (inspect.isroutine(x) or inspect.ismodule(x)):
                return attributes(x)
        return None


def leaves_in(tree: Any, name: str) -> list[Leaf]:
    """The arrays and numbers in any container."""
    return _Leaves().visit(tree, name)


def floats_in(tree: Any, name: str) -> list[Leaf]:
    """The floating-point leaves that have not been deleted."""
    found = (leaf for leaf in leaves_in(tree, name) if not isinstance(leaf[1], int))
    return [(path, leaf) for path, leaf in found if format_of(dtype_of(leaf)) and not is_deleted(leaf)]


# Several times quicker than `isinstance`, which a step's hundreds of leaves would feel.
is_array_type: Callable[[type], bool] = functools.cache(lambda kind: issubclass(kind, jax.Array))


def is_deleted(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def own_weights(target: Any) -> dict[str, Any]:
    """The object that is called, or whose method is."""
    function = inspect.unwrap(target)
    return {} if inspect.isfunction(function) else {"model": getattr(function, "__self__", function)}


def closure_of(target: Any) -> dict[str, Any]:
    """What a function takes from the scopes around it."""
    function = inspect.unwrap(target)
    try:
        named = inspect.getclosurevars(function)
    except (TypeError, ValueError):  # it is no function, or one of its variables is not bound yet
        return {}
    return {**named.globals, **named.nonlocals}


def named_arguments(target: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return inspect.signature(target).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # it has no signature, or the call is about to fail with a better message
        return {"args": args, **kwargs}
