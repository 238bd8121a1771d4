"""Finds the names of a model's parameters among the program's variables, since JAX marks no array as a weight."""

from __future__ import annotations

import contextlib
import re
import sys
import weakref
from typing import Any

import jax
import numpy as np

from tensorsan._frontends.jax.call_sites import JAX
from tensorsan._trace.frames import OWN_CODE, is_users

_PARAMETERS = re.compile(r"param|weight|variables|model|theta|^[pw]$|^(train_?)?state$", re.IGNORECASE)
_ARRAYS = (jax.Array, np.ndarray)


class WeightNames:
    def __init__(self) -> None:
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}

    def of(self, array: Any) -> str | None:
        """The path of an array in a variable that plainly holds parameters, in any frame of the running stack."""
        if self._lookup(array) is None:
            frame: Any = sys._getframe(1)
            while frame:
                file = frame.f_code.co_filename
                if not file.startswith((JAX, OWN_CODE)):
                    self._search(frame.f_locals)
                    if is_users(file) and frame.f_globals is not frame.f_locals:
                        self._search(frame.f_globals)
                frame = frame.f_back
        return self._lookup(array)

    def _lookup(self, array: Any) -> str | None:
        entry = self._names.get(id(array))
        return entry[1] if entry and entry[0]() is array else None

    def _search(self, variables: Any) -> None:
        """Outer frames come later and win, since they have the whole path."""
        for name, value in list(variables.items()):
            if _PARAMETERS.search(name) or callable(value):
                with contextlib.suppress(Exception):  # anyone's code may flatten it
                    for path, leaf in jax.tree_util.tree_leaves_with_path(value):
                        if isinstance(leaf, _ARRAYS) and not isinstance(leaf, jax.core.Tracer):
                            told = jax.tree_util.keystr(path, simple=True, separator=".")
                            if "opt_state" not in told:
                                self._names[id(leaf)] = weakref.ref(leaf), told or name
