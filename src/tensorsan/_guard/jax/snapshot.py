"""Finds the JAX arrays that a step can replace in place, and puts the old ones back.

They are in the containers and objects that the step is given, or that it names: NNX modules, `self.params`, a global.
"""

from __future__ import annotations

import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Mapping
from operator import is_
from typing import Any, NamedTuple

import jax
import numpy as np

from tensorsan._guard.jax.program import is_traceable
from tensorsan._trace.frames import is_users
from tensorsan._views.pytrees import slots_of

Path = tuple[Any, ...]
"""The parent's path, the format of one step such as ".{}", and its key. It is spelt out only for a report."""

_ROOT: Path = ()
_ITEM, _ATTRIBUTE, _NAME = "[{!r}]", ".{}", "{}"
_ABSENT = object()
_DEEPEST = 64
# The search runs before every step, and may meet a data set or a vocabulary.
_LONG, _VERY_LONG, _LARGE = 32, 1000, 200
_DATA = int, float, str, bytes, np.ndarray, np.generic
_CLOSED = {*sys.stdlib_module_names, "jax", "jaxlib", "numpy", "tensorsan"}
_OPEN = "UserDict", "UserList", "SimpleNamespace", "Namespace"


class Holder(NamedTuple):
    """Something whose entries can be replaced, with those that it had."""

    owner: Any
    read: Callable[[Any], Mapping[Any, Any]]
    write: Callable[[Any, Any, Any], None]
    entries: Mapping[Any, Any]
    path: Path
    form: str


class Assignment(NamedTuple):
    """An entry into which the step has put arrays."""

    holder: Holder
    key: Any
    new: Any
    arrays: dict[Path, Any]

    @property
    def is_log(self) -> bool:
        """Whether a container has only grown, as a list of the losses so far does."""
        return self.holder.form == _ITEM and self.key not in self.holder.entries


class Snapshot:
    """`inert` is that of the previous step's snapshot. With `in_full`, nothing is passed over as data."""

    def __init__(
        self,
        roots: Mapping[Path, Any],
        inert: Collection[int] = (),
        *,
        in_full: bool = False,
        into_compiled: bool = False,
    ) -> None:
        self.arrays: dict[Path, Any] = {}
        self.refs: dict[Path, Any] = {}
        self.inert: dict[int, object] = {}
        """The large objects that hold no array, by their ids."""
        self.objects: list[object] = []
        self._holders: list[Holder] = []
        self._seen: set[int] = set()
        self._known_inert, self._in_full, self._into_compiled = inert, in_full, into_compiled
        self._nodes = 0
        self._visit(roots, None, "", 0)

    def assignments(self) -> list[Assignment]:
        found: list[Assignment] = []
        old_arrays: set[int] | None = None
        for holder in self._holders:
            old, now = holder.entries, holder.read(holder.owner)
            if len(now) == len(old) and all(map(is_, now.values(), old.values())):
                continue
            old_arrays = old_arrays or set(map(id, self.arrays.values()))
            for key, value in list(now.items()):
                if value is not old.get(key, _ABSENT):
                    path = holder.path, holder.form, key
                    held = {path: value} if _opener(type(value)) is _ARRAY else self._arrays_in(path, value)
                    if arrays := {path: array for path, array in held.items() if id(array) not in old_arrays}:
                        found.append(Assignment(holder, key, value, arrays))
        return found

    def rebuilt(self, tree: Any) -> Any:
        """The tree as it was, in plain containers of its own, from which a replay may take entries out."""
        entries = {id(holder.owner): holder.entries for holder in self._holders}

        def rebuild(node: Any) -> Any:
            if type(node) is tuple:
                return tuple(map(rebuild, node))
            if type(node) not in (dict, list) or (old := entries.pop(id(node), None)) is None:
                return node
            values = list(map(rebuild, old.values()))
            return values if type(node) is list else dict(zip(old, values, strict=True))

        return rebuild(tree)

    def _arrays_in(self, path: Path, value: Any) -> dict[Path, Any]:
        """What was there before the step is judged by its own entries."""
        return Snapshot({path: value}, self._seen, in_full=True).arrays

    def _visit(self, entries: Mapping[Any, Any], parent: Path | None, form: str, depth: int) -> None:
        for key, node in entries.items():
            if (opener := _opener(type(node))) is None:
                continue
            path = key if parent is None else (parent, form, key)
            if opener is _ARRAY:
                self.arrays[path] = node
            elif id(node) in self._known_inert:
                self.inert[id(node)] = node
            elif id(node) not in self._seen and depth < _DEEPEST:
                self._seen.add(id(node))
                nodes, arrays = self._nodes, len(self.arrays)
                self._nodes += 1
                opener(self, node, path, depth + 1)
                if self._nodes - nodes > _LARGE and arrays == len(self.arrays) and depth and _may_be_inert(node):
                    self.inert[id(node)], self._nodes = node, nodes + 1

    def _hold(self, owner: Any, read: Any, write: Any, path: Path, form: str, depth: int) -> None:
        entries = dict(read(owner))
        self._holders.append(Holder(owner, read, write, entries, path, form))
        self._visit(entries, path, form, depth)

    def _is_data(self, items: Collection[Any]) -> bool:
        if len(items) <= _LONG or self._in_full:
            return False
        first = list(itertools.islice(items, 4))
        if len(items) <= _VERY_LONG:
            return isinstance(items, list | tuple | deque) and all(isinstance(item, _DATA) for item in first)
        if not isinstance(items, list | tuple | deque):
            first = list(Snapshot(dict.fromkeys([_ROOT], first)).arrays.values())
        return not any(isinstance(item, jax.Array) and item.ndim for item in first)

    def _dict(self, node: Any, path: Path, depth: int) -> None:
        if not self._is_data(dict.values(node)):
            self._hold(node, _itself, _write_item, path, _ITEM, depth)

    def _list(self, node: Any, path: Path, depth: int) -> None:
        if not self._is_data(node):
            self._hold(node, _numbered, _write_item, path, _ITEM, depth)

    def _tuple(self, node: Any, path: Path, depth: int) -> None:
        if fields := getattr(type(node), "_fields", None):
            self.objects.append(node)
            self._visit(dict(zip(fields, node, strict=False)), path, _ATTRIBUTE, depth)
        elif not self._is_data(node):
            self._visit(_numbered(node), path, _ITEM, depth)

    def _object(self, node: Any, path: Path, depth: int) -> None:
        self.objects.append(node)
        kind: type = type(node)
        if slots_of(kind):
            self._hold(node, _slots, _write_slot, path, _ATTRIBUTE, depth)
        if kind.__dictoffset__:
            self._hold(object.__getattribute__(node, "__dict__"), _itself, _write_item, path, _ATTRIBUTE, depth)

    def _variable(self, node: Any, path: Path, depth: int) -> None:
        """NNX has one for each array. Its metadata would triple the search."""
        self._hold(node, _value_of_variable, _write_variable, path, _NAME, depth)

    def _ref(self, node: Any, path: Path, depth: int) -> None:
        self.refs[path] = node

    def _compiled(self, node: Any, path: Path, depth: int) -> None:
        """Its Python runs only when it is traced, so it can write nothing but a `jax.Ref`."""
        if self._into_compiled:
            self._visit({path: getattr(node, "__wrapped__", None)}, None, "", depth)

    def _bound(self, node: Any, path: Path, depth: int) -> None:
        if isinstance(node, functools.partial):
            parts = {"func": node.func, "args": node.args, **node.keywords}
        else:
            parts = {"func": node.__func__, "self": node.__self__}
        self._visit(parts, _ROOT, _NAME, depth)

    def _function(self, node: Any, path: Path, depth: int) -> None:
        code = node.__code__
        if node.__closure__:
            cells = dict(zip(code.co_freevars, node.__closure__, strict=True))
            self._hold(cells, _cell_contents, _write_cell, _ROOT, _NAME, depth)
        if depth > 1 and not is_users(code.co_filename):
            return
        names = _names_in(code)
        read = functools.partial(_named, names)
        self._hold(node.__globals__, read, _write_item, _ROOT, _NAME, depth)
        for name, space in read(node.__globals__).items():
            if isinstance(space, type | types.ModuleType) and _is_users_namespace(space):
                self._hold(space, read, _write_attribute, root(name), _ATTRIBUTE, depth)


def root(name: str) -> Path:
    return _ROOT, _NAME, name


def spelt(path: Path) -> str:
    return f"{spelt(path[0])}{path[1].format(path[2])}" if path else ""


def undo(assignments: Collection[Assignment]) -> None:
    for holder in {id(each.holder): each.holder for each in assignments}.values():
        # The items of a sequence may have moved.
        if isinstance(holder.owner, list | deque):
            holder.owner.clear()
            holder.owner.extend(holder.entries.values())
    for holder, key, _, _ in assignments:
        if not isinstance(holder.owner, list | deque):
            holder.write(holder.owner, key, holder.entries.get(key, _ABSENT))


def redoing(assignments: Collection[Assignment]) -> Callable[[], None]:
    """A function that makes the assignments again after `undo`."""
    holders = {id(each.holder): each.holder for each in assignments}
    now = {key: holder._replace(entries=dict(holder.read(holder.owner))) for key, holder in holders.items()}
    return functools.partial(undo, [each._replace(holder=now[id(each.holder)]) for each in assignments])


_ARRAY: Any = object()


def _opener_of(kind: type) -> Any:
    """The method that opens an object of this type, or None."""
    for kinds, opener in (
        (jax.Ref, Snapshot._ref),
        (jax.Array, _ARRAY),
        (dict, Snapshot._dict),
        (list | deque, Snapshot._list),
        (tuple, Snapshot._tuple),
        (types.FunctionType, Snapshot._function),
        (types.MethodType | functools.partial, Snapshot._bound),
        (type | types.ModuleType | str | bytes, None),
    ):
        if issubclass(kind, kinds):
            return opener
    if hasattr(kind, "get_raw_value") and hasattr(kind, "set_raw_value"):
        return Snapshot._variable
    if is_traceable(kind):
        return Snapshot._compiled
    packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
    is_closed = "torch" in packages or (packages[0] in _CLOSED and kind.__name__ not in _OPEN)
    return None if is_closed else Snapshot._object


_opener: Callable[[type], Any] = functools.lru_cache(4096)(_opener_of)


def _may_be_inert(node: object) -> bool:
    """An object of the program's own may get its arrays later."""
    return isinstance(node, dict | list | tuple | deque) or not (callable(node) or _is_users_namespace(type(node)))


def _is_users_namespace(space: Any) -> bool:
    module = sys.modules.get(space.__module__) if isinstance(space, type) else space
    names = getattr(module, "__dict__", {})
    return names.get("__name__") == "__main__" or bool((file := names.get("__file__")) and is_users(file))


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names_in(each))
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _itself(entries: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return entries


def _numbered(items: Any) -> dict[int, Any]:
    return dict(enumerate(items))


def _named(names: Collection[str], space: Any) -> dict[str, Any]:
    entries = space if isinstance(space, dict) else vars(space)
    return {name: entries[name] for name in names if name in entries}


def _slots(owner: object) -> dict[str, Any]:
    kind: type = type(owner)
    found = {}
    for name in slots_of(kind):
        try:
            found[name] = object.__getattribute__(owner, name)
        except AttributeError:
            continue
    return found


def _value_of_variable(variable: Any) -> dict[str, Any]:
    return {"": variable.get_raw_value()}


def _write_variable(variable: Any, _: str, value: Any) -> None:
    variable.set_raw_value(value)


def _cell_contents(cells: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, cell in cells.items():
        try:
            found[name] = cell.cell_contents
        except ValueError:  # the variable is not bound yet
            continue
    return found


def _write_item(owner: Any, key: Any, value: Any) -> None:
    owner.pop(key, None) if value is _ABSENT else owner.__setitem__(key, value)


def _write_slot(owner: Any, name: str, value: Any) -> None:
    object.__delattr__(owner, name) if value is _ABSENT else object.__setattr__(owner, name, value)


def _write_attribute(owner: Any, name: str, value: Any) -> None:
    delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def _write_cell(cells: Any, name: str, value: Any) -> None:
    _write_attribute(cells[name], "cell_contents", value)
