"""Lets the guards see a program's own saves, which may come before the step that would find harmed weights."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tensorsan._frontends.torch.dtypes import NUMPY_CODES, from_numpy
from tensorsan._frontends.torch.leaves import results_in
from tensorsan._frontends.torch.private import uncompiled
from tensorsan._guard.torch import private
from tensorsan._guard.torch.probe import Probe, is_plain
from tensorsan._guard.torch.step_check import Bad, StepCheck
from tensorsan._guard.torch.thread_flag import ThreadFlag
from tensorsan._imports import when_imported
from tensorsan._log import log
from tensorsan._patching import SharedPatches, replace, wrap

if TYPE_CHECKING:
    from tensorsan._patching import Undo


class Listener(Protocol):
    def check_saved(self, found: Sequence[Bad], *, refused: bool) -> None:
        """Raise if these non-finite tensors are harmed state. `refused` says that they have not been written yet."""


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
unchecked = ThreadFlag()
"""For a dump, which holds bad values on purpose, and for the saves that another save is made of."""


def listen(listener: Listener) -> Undo:
    _PATCHES.acquire()
    _listeners.add(listener)
    stop = weakref.finalize(listener, _stop_listening, weakref.ref(listener))
    stop.atexit = False
    return stop


def _stop_listening(listener: weakref.ref[Listener]) -> None:
    if (alive := listener()) is not None:
        _listeners.discard(alive)
    _PATCHES.release()


def _install(undos: list[Undo]) -> None:
    undos.append(wrap(torch, "save", _checked_save))
    undos.append(replace(torch.serialization, "save", torch.save))
    for name in ("save", "savez", "savez_compressed"):
        _check_first(undos, np, name, lambda *args, **kwargs: _harmed_arrays((args, kwargs)))
    for module, patch in (
        ("torch.jit", _patch_torchscript),
        ("torch.export", _patch_export),
        ("torch.onnx", _patch_onnx),
        ("safetensors.torch", _patch_safetensors),
        ("torch.distributed.checkpoint.default_planner", _patch_planner),
        ("huggingface_hub.serialization._torch", _patch_sharding),
        ("accelerate.accelerator", _patch_accelerator),
    ):
        undos.append(when_imported(module, functools.partial(patch, undos)))


_PATCHES = SharedPatches(_install)


def _checked_save(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def save(obj: object, f: object, *args: Any, **kwargs: Any) -> None:
        # Opening a file has emptied it already, so a save to an open file is left to finish.
        by_name = isinstance(f, str | os.PathLike)
        if by_name:
            _check(lambda: obj)
        with unchecked():
            original(obj, f, *args, **kwargs)
        # `pickle` saves each storage so, and a trace's marks on one lead to unrelated tensors.
        if not (by_name or torch.is_storage(obj)):
            _check(lambda: obj, refused=False)

    return uncompiled(save)


def _patch_safetensors(undos: list[Undo], module: Any) -> None:
    """Programs import `save_file` by name, so this wraps the function that it first hands the tensors to."""
    for name in private.SAFETENSORS_FLATTEN:
        _check_first(undos, module, name, lambda tensors, *_, **__: tensors)


def _patch_torchscript(undos: list[Undo], module: Any) -> None:
    _check_first(undos, module, "save", lambda m, *_, **__: _state_of(m))
    for kind in (module.ScriptModule, module.RecursiveScriptModule):
        _check_first(undos, kind, "save", lambda m, *_, **__: _state_of(m))


def _patch_export(undos: list[Undo], module: Any) -> None:
    _check_first(undos, module, "save", lambda ep, *_, **__: _state_of(ep))


def _patch_onnx(undos: list[Undo], module: Any) -> None:
    _check_first(undos, module, "export", lambda model, *_, **__: _state_of(model))


def _state_of(model: Any) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()] if hasattr(model, "buffers") else []


def _harmed_arrays(saved: object) -> list[Tensor]:
    arrays = (leaf for _, leaf in results_in(saved) if isinstance(leaf, np.ndarray) and leaf.dtype.char in NUMPY_CODES)
    return [from_numpy(array) for array in arrays if not np.isfinite(array).all()]


def _patch_sharding(undos: list[Undo], module: Any) -> None:
    """`save_pretrained` and its like split the state into shards, delete the old shards, and only then write."""
    _check_first(undos, module, "split_state_dict_into_shards_factory", lambda state_dict, *_, **__: state_dict)


def _patch_accelerator(undos: list[Undo], module: Any) -> None:
    """`save_state` begins by deleting the checkpoints that are over its limit."""

    def state_of(accelerator: Any, *_: object, **__: object) -> object:
        weights = [[*model.parameters(), *model.buffers()] for model in getattr(accelerator, "_models", ())]
        return weights, [getattr(each, "state", None) for each in getattr(accelerator, "_optimizers", ())]

    _check_first(undos, module.Accelerator, "save_state", state_of)


def _patch_planner(undos: list[Undo], module: Any) -> None:
    """A distributed checkpoint is planned before any file is touched, and an error there is raised on every rank."""
    _check_first(undos, module.DefaultSavePlanner, "set_up_planner", lambda _self, state_dict, *_, **__: state_dict)


def _check_first(undos: list[Undo], owner: Any, name: str, saved_by: Callable[..., object]) -> None:
    """Wrap a function, if this release of its library has it. `saved_by` picks what is saved from its arguments."""

    def checking(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def checked(*args: Any, **kwargs: Any) -> Any:
            _check(lambda: saved_by(*args, **kwargs))
            return original(*args, **kwargs)

        return checked

    if hasattr(owner, name):
        undos.append(wrap(owner, name, checking))


def _check(saved: Callable[[], object], *, refused: bool = True) -> None:
    if unchecked.is_set or not _listeners:
        return
    try:
        named = [(path, leaf) for path, leaf in results_in(saved()) if isinstance(leaf, Tensor) and is_plain(leaf)]
        found = StepCheck(Probe(), {"result": ([path for path, _ in named], [leaf for _, leaf in named])}).finish().bad
    except Exception as error:  # any object of the program's may be in there, and its save must not fail for that
        log.warning("tensorsan: a save was not checked for harmed weights (%s: %s)", type(error).__name__, error)
        return
    if found:
        for listener in list(_listeners):
            listener.check_saved(found, refused=refused)
