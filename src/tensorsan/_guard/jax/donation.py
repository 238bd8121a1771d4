"""Learns which arrays a step donates, so that only those are copied before it."""

from __future__ import annotations

from typing import Any

import jax

from tensorsan._guard.jax.call import StepCall

_MOST_STRUCTURES = 256
_MOST_BYTES = 2**30
"""Of arrays that are no arguments, copied only to learn whether they are donated. They may be a data set."""


class Donations:
    def __init__(self) -> None:
        self._known: dict[Any, dict[Any, bool]] = {}
        """For each structure of arguments: whether the array under each key was ever donated."""

    def before(self, call: StepCall) -> dict[Any, Any]:
        """Copy what the call may donate. Returns what `after` needs."""
        if len(self._known) > _MOST_STRUCTURES:
            self._known.clear()
        known = self._known.setdefault(call.structure, {})
        alive = {key: array for key, array in call.arrays().items() if not array.is_deleted()}
        if donated := [array for key, array in alive.items() if known.get(key)]:
            call.keep_copies(donated)
        # A counter that starts as a Python 0, as in Flax's TrainState, is donated only once it is an array.
        if new := [array for key, array in alive.items() if key not in known]:
            call.keep_copies(_affordable(new, call), lambda arrays: jax.device_put(arrays, may_alias=False))
        return alive

    def after(self, call: StepCall, alive: dict[Any, Any]) -> None:
        known = self._known.setdefault(call.structure, {})
        for key, array in alive.items():
            # What the step deletes only now and then is kept from now on.
            if array.is_deleted():
                known[key] = True
                call.lost |= not call.has_copy(array)
            elif key not in known:
                known[key] = False


def _affordable(arrays: list[Any], call: StepCall) -> list[Any]:
    arguments = set(map(id, call.leaves))
    others = sum(array.nbytes for array in arrays if id(array) not in arguments)
    return arrays if others <= _MOST_BYTES else [array for array in arrays if id(array) in arguments]
