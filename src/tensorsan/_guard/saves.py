"""Lets the guards see a program's own saves, which may come before the step that would find harmed weights."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tensorsan._guard import private
from tensorsan._guard.look import Look
from tensorsan._guard.probe import Probe, is_plain
from tensorsan._imports import when_imported
from tensorsan._pytorch.nests import results_in
from tensorsan._pytorch.private import uncompiled


class Listener(Protocol):
    def check_saved(self, tensors: Sequence[Tensor], *, refused: bool) -> None:
        """Raise if these non-finite tensors are harmed state. `refused` says that they have not been written yet."""


class _Saving(threading.local):
    unchecked = False


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_saving = _Saving()


def listen(listener: Listener) -> None:
    _install()
    _listeners.add(listener)


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """For a dump, which holds bad values on purpose, and for the saves that another save is made of."""
    before, _saving.unchecked = _saving.unchecked, True
    try:
        yield
    finally:
        _saving.unchecked = before


@functools.cache
def _install() -> None:
    torch.save = torch.serialization.save = _checked_save(torch.save)
    when_imported("safetensors.torch", _patch_safetensors)
    when_imported("torch.distributed.checkpoint.default_planner", _patch_planner)


def _checked_save(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def save(obj: object, f: object, *args: Any, **kwargs: Any) -> None:
        # Opening a file has emptied it already, so a save to an open file is left to finish.
        by_name = isinstance(f, str | os.PathLike)
        if by_name:
            _check(obj)
        with unchecked():
            original(obj, f, *args, **kwargs)
        if not by_name:
            _check(obj, refused=False)

    return uncompiled(save)


def _patch_safetensors(module: Any) -> None:
    """Programs import `save_file` by name, so this wraps the function that it first hands the tensors to."""

    def checked(original: Callable[..., Any], tensors: object, *args: Any, **kwargs: Any) -> Any:
        _check(tensors)
        return original(tensors, *args, **kwargs)

    for name in vars(module).keys() & private.SAFETENSORS_FLATTEN:
        setattr(module, name, functools.partial(checked, getattr(module, name)))


def _patch_planner(module: Any) -> None:
    """A distributed checkpoint is planned before any file is touched, and an error there is raised on every rank."""
    original = module.DefaultSavePlanner.set_up_planner

    @functools.wraps(original)
    def set_up_planner(planner: object, state_dict: object, *args: Any, **kwargs: Any) -> Any:
        _check(state_dict)
        return original(planner, state_dict, *args, **kwargs)

    module.DefaultSavePlanner.set_up_planner = set_up_planner


def _check(saved: object, *, refused: bool = True) -> None:
    if _saving.unchecked or not _listeners:
        return
    tensors = [leaf for _, leaf in results_in(saved) if isinstance(leaf, Tensor) and is_plain(leaf)]
    if found := Look(Probe(), {"result": ([""] * len(tensors), tensors)}).finish().bad:
        for listener in list(_listeners):
            listener.check_saved([bad.tensor for bad in found], refused=refused)
