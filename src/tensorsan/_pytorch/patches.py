"""Wraps the functions whose work no op shows, for as long as any trace is open."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tensorsan._imports import when_imported
from tensorsan._pytorch.dispatch import hide_own_frames
from tensorsan._pytorch.private import no_torch_function, uncompiled

if TYPE_CHECKING:
    from tensorsan._pytorch.tracer import Tracer

Watch = Generator[Any, Any, None]
"""Runs up to its one `yield`, which may give other arguments for the call, is sent the result, and runs on."""


class Patch(NamedTuple):
    module: str
    path: str
    watcher: Callable[..., Watch]
    """Takes the tracer, the caller's frame and the call's arguments."""
    find_tracer: Callable[[], Tracer | None]


class Patches:
    """Counts its users, since traces nest and run side by side in threads."""

    def __init__(self, patches: Iterable[Patch], *installers: Callable[[], Callable[[], object]]) -> None:
        self._patches = tuple(patches)
        self._installers = installers
        self._undo = contextlib.ExitStack()
        self._users = 0
        self._lock = threading.Lock()

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                for patch in self._patches:
                    self._undo.callback(when_imported(patch.module, functools.partial(self._apply, patch)))
                for install in self._installers:
                    self._undo.callback(install())

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _apply(self, patch: Patch, module: Any) -> None:
        *outer, name = patch.path.split(".")
        owner = functools.reduce(getattr, outer, module)
        own, original = vars(owner).get(name), getattr(owner, name)
        wrapper = _wrap(getattr(original, "fget", original), patch)
        if isinstance(original, property):
            wrapper = property(wrapper)
        elif name == "__new__":
            wrapper = staticmethod(wrapper)
        setattr(owner, name, wrapper)
        self._undo.callback(_restore, owner, name, wrapper, own)


def _restore(owner: Any, name: str, wrapper: Any, own: Any) -> None:
    # Someone who has wrapped the wrapper since keeps it; without a tracer it only passes calls on.
    if vars(owner).get(name) is not wrapper:
        return
    if own is None:
        delattr(owner, name)
    else:
        setattr(owner, name, own)


def _wrap(original: Callable[..., Any], patch: Patch) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        watch = None
        try:
            watch, args = _before(patch, args, kwargs)
            result = original(*args, **kwargs)
            if watch is not None:
                _after(patch, watch, result)
        except BaseException as error:
            _abandon(watch, error)
            raise
        return result

    # A save is recognised by the names on the stack, and this frame is there before the original's is.
    wrapper.__code__ = wrapper.__code__.replace(co_name=patch.path.rpartition(".")[2])  # type: ignore[attr-defined]
    # A method of a C type has no module, and pickle must find the wrapper by its name.
    if not hasattr(original, "__module__"):
        wrapper.__module__, wrapper.__qualname__ = patch.module, patch.path
    return uncompiled(wrapper, callees_too=False)


@uncompiled
def _before(patch: Patch, args: Any, kwargs: Any) -> tuple[tuple[Tracer, Watch] | None, Any]:
    tracer = patch.find_tracer()
    if tracer is None:
        return None, args
    try:
        with no_torch_function():
            watch = patch.watcher(tracer, sys._getframe(1).f_back, *args, **kwargs)
            args = next(watch) or args
    except Exception as error:
        tracer.recorder.give_up(patch.path, error)
        return None, args
    try:
        tracer.deliver()
    except BaseException:
        watch.close()
        raise
    return (tracer, watch), args


@uncompiled
def _after(patch: Patch, watch: tuple[Tracer, Watch], result: Any) -> None:
    tracer, steps = watch
    with tracer.recorder.owning_up(patch.path), no_torch_function(), contextlib.suppress(StopIteration):
        steps.send(result)
    tracer.deliver()


@uncompiled
def _abandon(watch: tuple[Tracer, Watch] | None, error: BaseException) -> None:
    if watch is not None:
        watch[1].close()
    hide_own_frames(error)
