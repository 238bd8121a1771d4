"""Finds the arrays in a call's arguments and results without reading them, and names each by its path."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tensorsan._census import has_kernel
from tensorsan._jax.arrays import HOST_TYPES, dtype_of, format_of
from tensorsan._views.containers import Walk, is_inert

Leaf = tuple[str, Any]

_DEEPEST = 32


class _Leaves(Walk):
    """It also enters the attributes of objects that are no pytrees."""

    def __init__(self) -> None:
        super().__init__(has_kernel)
        self.found: list[Leaf] = []
        self._seen: dict[int, object] = {}

    def visit(self, x: Any, path: str, depth: int = 0) -> None:
        """`depth` counts only such objects, through which any other may be reached."""
        if isinstance(x, (jax.Array, jax.Ref, *HOST_TYPES)):
            self.found.append((path, x))
        elif depth < _DEEPEST and id(x) not in self._seen and not is_inert(x):
            self._seen[id(x)] = x
            if (children := self.children(x)) is None:
                children, depth = ((f".{name}", value) for name, value in _attributes_of(x).items()), depth + 1
            for step, child in children:
                self.visit(child, path + step, depth)


def _attributes_of(x: object) -> dict[str, Any]:
    """Those of a jitted function or a Python module are none of the program's data."""
    if inspect.isroutine(x) or inspect.ismodule(x):
        return {}
    return stored_in(x)


def stored_in(x: object) -> dict[str, Any]:
    return {**getattr(x, "__dict__", {}), **{name: getattr(x, name, None) for name in slots_of(type(x))}}


def slots_of(kind: type) -> list[str]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member.__name__ for member in members if inspect.ismemberdescriptor(member)]


def leaves_in(tree: Any, name: str) -> list[Leaf]:
    """The arrays and numbers in any container."""
    walk = _Leaves()
    walk.visit(tree, name)
    return walk.found


def floats_in(tree: Any, name: str) -> list[Leaf]:
    """Those that could hold a NaN, and still hold data."""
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
