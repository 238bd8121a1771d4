"""Replaces attributes of other people's modules, classes and objects, and restores them.

`tensorsan run` loads this file by its path into every Python process, so it imports next to nothing.
"""

from __future__ import annotations

import _thread
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Undo = Callable[[], object]
    MakeWrapper = Callable[[Any], Any]

_ABSENT = object()
# One lock for everything, and reentrant, since the garbage collector may undo a patch in the middle of another.
_lock = _thread.RLock()
_covered: dict[tuple[int, str, int], tuple[object, object, object]] = {}
"""Patches that were undone while a later one lay on top: the owner, the replacement and what it replaced."""


def replace(owner: Any, name: str, replacement: object) -> Undo:
    """Set an attribute, and return a function that restores it. Patches may be undone in any order.

    A later patch, ours or anyone's, stays when this one is undone. It may go on calling the replacement, which must
    then only pass calls on.
    """
    with _lock:
        replaced = [vars(owner).get(name, _ABSENT)]
        setattr(owner, name, replacement)

    def undo() -> None:
        with _lock:
            if replaced:
                _covered[id(owner), name, id(replacement)] = owner, replacement, replaced.pop()
                _restore(owner, name)

    return undo


def wrap(owner: Any, name: str, make_wrapper: MakeWrapper) -> Undo:
    """Replace a function with `make_wrapper(function)`, and return a function that restores it.

    A property, a static method or a class method stays one, and `make_wrapper` is given the function inside it.
    """
    with _lock:
        return replace(owner, name, _wrapped(owner, name, make_wrapper))


class SharedPatches:
    """Patches that are in place for as long as they have a user. `install` adds to a list what undoes each."""

    def __init__(self, install: Callable[[list[Undo]], None]) -> None:
        self._install = install
        self._undos: list[Undo] = []
        self._users = 0

    def acquire(self) -> None:
        with _lock:
            self._users += 1
            if self._users == 1:
                self._install(self._undos)

    def release(self) -> None:
        with _lock:
            self._users -= 1
            while self._undos and not self._users:
                self._undos.pop()()


def _wrapped(owner: Any, name: str, make_wrapper: MakeWrapper) -> object:
    classes = owner.__mro__ if isinstance(owner, type) else ()
    stored = next((vars(each)[name] for each in classes if name in vars(each)), _ABSENT)
    if isinstance(stored, property):
        return property(make_wrapper(stored.fget), stored.fset, stored.fdel)
    if isinstance(stored, classmethod):
        return classmethod(make_wrapper(stored.__func__))
    wrapper = make_wrapper(getattr(owner, name))
    # A built-in function, such as the `__new__` of a C type, is not bound to an instance either.
    is_static = isinstance(stored, staticmethod) or not hasattr(stored, "__get__")
    return staticmethod(wrapper) if classes and is_static else wrapper


def _restore(owner: Any, name: str) -> None:
    """Take off patches from the top, for as long as they are ones that were undone."""
    while patch := _covered.pop((id(owner), name, id(vars(owner).get(name, _ABSENT))), None):
        if patch[2] is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, patch[2])


def _after_fork() -> None:
    """The thread that held the lock may not exist in the child."""
    global _lock
    _lock = _thread.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
