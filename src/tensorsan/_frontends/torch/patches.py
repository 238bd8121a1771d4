"""Wraps the functions whose work no op shows, for as long as any trace is open."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from tensorsan._frontends.torch.builtin_patch import wrap_in_place
from tensorsan._frontends.torch.private import COMPILING, no_torch_function, uncompiled
from tensorsan._imports import when_imported
from tensorsan._patching import SharedPatches, wrap
from tensorsan._trace.frames import hide_own_frames
from tensorsan._trace.session import Session

if TYPE_CHECKING:
    from tensorsan._patching import Undo

Watch = Generator[Any, Any, None]
"""Runs up to its one `yield`, which may give other arguments for the call, is sent the result, and runs on."""


class _Subject(Protocol):
    """The part of a frontend that a watcher is given."""

    @property
    def session(self) -> Session: ...


class Patch(NamedTuple):
    module: str
    path: str
    watcher: Callable[..., Watch]
    """Takes what `find` gives, the caller's frame and the call's arguments."""
    find: Callable[[], _Subject | None]
    """Gives None in a thread that no trace watches."""
    in_place: bool = False
    """For a function that is written in C: whether its other names lead to the watcher too."""


class Patches(SharedPatches):
    """Shared by all traces, which nest and run side by side in threads."""

    def __init__(self, patches: Iterable[Patch], *installers: Callable[[], Undo]) -> None:
        super().__init__(functools.partial(_install, tuple(patches), installers))


def unwatched(subject: Any, frame: FrameType, /, *args: Any, **kwargs: Any) -> Watch:
    with subject.paused():
        yield


def pauses(find: Callable[[], _Subject | None]) -> list[Patch]:
    """For the calls in which no frontend may be active. What `find` gives has a `paused`."""
    compiling = (Patch(*target, unwatched, find) for target in COMPILING)
    return [Patch("torch", "Tensor.__new__", _subclass_made, find), *compiling]


def _subclass_made(subject: Any, frame: FrameType, cls: type, /, *args: Any, **kwargs: Any) -> Watch:
    """Under any mode the constructor of a subclass finds its tensor already taken by Python."""
    with contextlib.nullcontext() if cls is torch.Tensor else subject.paused():
        yield


def _install(patches: Iterable[Patch], installers: Iterable[Callable[[], Undo]], undos: list[Undo]) -> None:
    def apply(patch: Patch, module: Any) -> None:
        *outer, name = patch.path.split(".")
        owner = functools.reduce(getattr, outer, module)
        undos.append((wrap_in_place if patch.in_place else wrap)(owner, name, functools.partial(_wrap, patch=patch)))

    for patch in patches:
        undos.append(when_imported(patch.module, functools.partial(apply, patch)))
    undos.extend(install() for install in installers)


def _wrap(original: Callable[..., Any], patch: Patch) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # `is_compiling` would also be true while another thread compiles.
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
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
def _before(patch: Patch, args: Any, kwargs: Any) -> tuple[tuple[Session, Watch] | None, Any]:
    subject = patch.find()
    if subject is None:
        return None, args
    session = subject.session
    try:
        with no_torch_function():
            watch = patch.watcher(subject, sys._getframe(1).f_back, *args, **kwargs)
            args = next(watch) or args
    except Exception as error:
        session.give_up(patch.path, error)
        return None, args
    try:
        session.deliver_news()
    except BaseException:
        watch.close()
        raise
    return (session, watch), args


@uncompiled
def _after(patch: Patch, watch: tuple[Session, Watch], result: Any) -> None:
    session, steps = watch
    with session.record_tracer_errors(patch.path), no_torch_function(), contextlib.suppress(StopIteration):
        steps.send(result)
    session.deliver_news()


@uncompiled
def _abandon(watch: tuple[Session, Watch] | None, error: BaseException) -> None:
    if watch is not None:
        watch[1].close()
    hide_own_frames(error)
