"""The state that a step keeps in the attributes of an argument that is no pytree, such as `self`."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from tensorsan._frontends.jax.leaves import is_array_type
from tensorsan._views.pytrees import attributes, slots_of

# An attribute is searched twice at every step, and may be a data set or a vocabulary.
_MOST_ITEMS = 10_000
_CONTAINERS = list, tuple, dict, deque


class Flat(NamedTuple):
    leaves: Sequence[Any]
    structure: Any
    containers: Sequence[Any] = ()


class Assignment(NamedTuple):
    """An attribute into which the step has put arrays."""

    owner: object
    name: str
    old: Flat
    new: Any
    arrays: Sequence[Any]

    def undo(self) -> None:
        self._set(jax.tree.unflatten(self.old.structure, self.old.leaves))

    def redo(self) -> None:
        self._set(self.new)

    def _set(self, value: Any) -> None:
        kind: type = type(self.owner)
        if self.name in slots_of(kind):
            object.__setattr__(self.owner, self.name, value)
        else:
            vars(self.owner)[self.name] = value


class Attributes:
    """The attributes of the objects among a call's leaves, as they are before the call."""

    def __init__(self, leaves: Iterable[Any]) -> None:
        owners = (leaf for leaf in leaves if not is_array_type(type(leaf)) and _has_attributes(leaf))
        self._before = [
            (owner, {name: (value, searched(value)) for name, value in attributes(owner).items()}) for owner in owners
        ]

    def values(self) -> list[Any]:
        return [value for _, before in self._before for value, _ in before.values()]

    def leaves(self) -> list[Any]:
        return [leaf for _, before in self._before for _, flat in before.values() for leaf in flat.leaves]

    def assignments(self) -> list[Assignment]:
        """A container that has only grown, such as a list of the losses so far, is no state of the step."""
        found = []
        for owner, before in self._before:
            for name, value in attributes(owner).items():
                (earlier, old), new = before.get(name) or (None, flattened(None)), searched(value)
                only_grew = value is earlier and {*map(id, old.leaves)} <= {*map(id, new.leaves)}
                if not only_grew and (arrays := new_arrays(old.leaves, [*new.leaves, *_beyond_the_limit(old, new)])):
                    found.append(Assignment(owner, name, old, value, arrays))
        return found


def _has_attributes(x: object) -> bool:
    return isinstance(getattr(x, "__dict__", None), dict) or hasattr(type(x), "__slots__")


def _beyond_the_limit(old: Flat, new: Flat) -> Sequence[Any]:
    """A container that the step has made is searched in full, however large."""
    known = set(map(id, old.containers))
    made = [leaf for leaf in new.leaves if isinstance(leaf, _CONTAINERS) and id(leaf) not in known]
    return searched(made, math.inf).leaves if made else ()


def searched(tree: Any, items: float = _MOST_ITEMS, is_leaf: Callable[[Any], bool] | None = None) -> Flat:
    """A container stays a leaf once so many items were met, or if it was met before, as in a cycle."""
    met: dict[int, Any] = {}

    def stays_whole(node: Any) -> bool:
        nonlocal items
        if is_leaf and is_leaf(node):
            return True
        if not isinstance(node, _CONTAINERS):
            return False
        whole, met[id(node)] = id(node) in met or len(node) > items, node
        items -= 0 if whole else len(node)
        return whole

    return flattened(tree, stays_whole)._replace(containers=list(met.values()))


def flattened(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Flat:
    try:
        return Flat(*jax.tree.flatten(tree, is_leaf))
    except ValueError:  # a dict whose keys cannot be sorted is no pytree
        return Flat([tree], jax.tree.structure(0))


def new_arrays(before: Iterable[Any], after: Iterable[Any]) -> list[Any]:
    old = set(map(id, before))
    return [leaf for leaf in after if id(leaf) not in old and is_array_type(type(leaf))]
