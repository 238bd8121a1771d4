"""Sees the ops that choose by scores, such as a router's `topk`. A NaN there leaves only a wrong index behind."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.private import call_backend, run_before_backend, uncompiled
from tensorsan._trace.frames import hide_own_frames

_CHOOSING = {"argmax": "default", "argmin": "default", "topk": "default", "max": "dim", "min": "dim", "sort": "stable"}


@functools.cache
def install(note: Callable[[str, Tensor], None]) -> object:
    """These ops alone get a kernel in Python, so no other op is slower, and the compiler traces nothing new.

    They are never removed: a guard may be freed at any moment, even while another thread runs one.
    """
    ops = ((name, getattr(getattr(torch.ops.aten, name), overload)) for name, overload in _CHOOSING.items())
    return [run_before_backend(op, functools.partial(_note_first, note, name, op)) for name, op in ops]


@uncompiled
def _note_first(
    note: Callable[[str, Tensor], None], name: str, op: Any, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    # `nanquantile` sorts the NaNs to the end, to leave them out. Only its caller shows that this sort is its own.
    if name != "sort" or not _is_called_by("nanquantile"):
        note(name, args[0])
    try:
        return call_backend(op, keys, args, kwargs)
    except BaseException as error:
        hide_own_frames(error)
        # PyTorch's `redispatch` comes next, which the program has not called either.
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise


def _is_called_by(function: str) -> bool:
    caller = sys._getframe(1).f_back
    return caller is not None and function in caller.f_code.co_names
