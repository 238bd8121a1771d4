"""The state that a step keeps in the attributes of an argument that is no pytree, such as `self`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from tensorsan._jax.leaves import is_array_type


class Flat(NamedTuple):
    leaves: Sequence[Any]
    structure: Any


class Assignment(NamedTuple):
    """An attribute into which the step has put arrays."""

    attributes: dict[str, Any]
    name: str
    old: Flat
    new: Any
    arrays: Sequence[Any]

    def undo(self) -> None:
        self.attributes[self.name] = jax.tree.unflatten(self.old.structure, self.old.leaves)

    def redo(self) -> None:
        self.attributes[self.name] = self.new


class Attributes:
    """Those of the objects among a call's leaves, as they are before the call."""

    def __init__(self, leaves: Iterable[Any]) -> None:
        owners = (getattr(leaf, "__dict__", None) for leaf in leaves if not is_array_type(type(leaf)))
        self._before = [
            (owner, {name: (value, flattened(value)) for name, value in owner.items()})
            for owner in owners
            if isinstance(owner, dict)
        ]

    def leaves(self) -> list[Any]:
        return [leaf for _, before in self._before for _, flat in before.values() for leaf in flat.leaves]

    def assignments(self) -> list[Assignment]:
        """A container that has only grown, such as a list of the losses so far, is no state of the step."""
        found = []
        for owner, before in self._before:
            for name, value in owner.items():
                (earlier, old), new = before.get(name) or (None, flattened(None)), flattened(value)
                only_grew = value is earlier and {*map(id, old.leaves)} <= {*map(id, new.leaves)}
                if not only_grew and (arrays := new_arrays(old.leaves, new.leaves)):
                    found.append(Assignment(owner, name, old, value, arrays))
        return found


def flattened(tree: Any) -> Flat:
    try:
        return Flat(*jax.tree.flatten(tree))
    except ValueError:  # a dict whose keys cannot be sorted is no pytree
        return Flat([tree], jax.tree.structure(0))


def new_arrays(before: Iterable[Any], after: Iterable[Any]) -> list[Any]:
    old = set(map(id, before))
    return [leaf for leaf in after if id(leaf) not in old and is_array_type(type(leaf))]
