"""Finds the arrays that may hold a NaN or an Inf, behind the call that makes them and with no wait for it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensorsan._checks.jitted import widened
from tensorsan._frontends.jax.arrays import value_of
from tensorsan._trace.values import Value

_FEW = 4
_SMALL = 2**14
_MOST_ADDED = 32


class ResultCheck:
    """A few arrays are read on the host, which compiles nothing. Others get one compiled pass on their devices."""

    def __init__(self, arrays: list[Any], implied: Sequence[Any] = ()) -> None:
        """The arrays of `implied` are finite if the others are, and no probe has met a bad value."""
        self._arrays, self._implied, self._sums = arrays, implied, None
        if len(arrays) <= _FEW and all(map(is_cheap_to_read, arrays)):
            for array in () if is_on_cpu() else arrays:
                array.copy_to_host_async()
            return
        # A sum over other processes' shards would be a collective that they do not expect.
        if not arrays[0].is_fully_addressable:
            return
        try:
            self._sums = _sums(arrays)
        except Exception:  # they lie on different devices or meshes, and each is counted by itself
            return
        self._sums.copy_to_host_async()

    def is_ready(self) -> bool:
        return all(array.is_ready() for array in (self._arrays if self._sums is None else (self._sums,)))

    def bad_values(self, has_hits: bool) -> dict[int, Value]:
        """Waits for the answer, and counts the arrays that are not finite. They go by their ids."""
        bad = _bad_among(self._suspects())
        return bad | _bad_among(self._implied) if bad or has_hits else bad

    def _suspects(self) -> list[Any]:
        if self._sums is None:
            return [array for array in self._arrays if not (array.size <= _SMALL and is_finite(array))]
        if (finite := np.isfinite(np.asarray(self._sums))).all():
            return []
        groups = zip(_groups(self._arrays), finite, strict=True)
        return [array for group, is_sound in groups if not is_sound for array in group]


def _bad_among(arrays: Sequence[Any]) -> dict[int, Value]:
    counted = ((array, value_of(np.asarray(array) if is_cheap_to_read(array) else array)) for array in arrays)
    return {id(array): value for array, value in counted if not value.finite}


def is_cheap_to_read(array: Any) -> bool:
    return bool(array.sharding.num_devices == 1 and (array.size <= _SMALL or is_on_cpu()))


def is_finite(array: Any) -> bool:
    """For one device's array, which is copied to the host. False for any other."""
    return array.sharding.num_devices == 1 and bool(np.isfinite(np.asarray(array)).all())


@functools.cache
def is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@jax.jit
def _sums(arrays: list[Any]) -> Any:
    """Each sum takes a kernel or two, so arrays of one shape are added up first, in the same pass."""
    totals = (functools.reduce(jnp.add, map(widened, group)).sum() for group in _groups(arrays))
    return jnp.stack([jnp.abs(total).astype(jnp.float32) for total in totals])


def _groups(arrays: Sequence[Any]) -> list[list[Any]]:
    alike: dict[Any, list[Any]] = {}
    for array in arrays:
        alike.setdefault((array.shape, jax.typeof(array).sharding), []).append(array)
    return [group[at : at + _MOST_ADDED] for group in alike.values() for at in range(0, len(group), _MOST_ADDED)]
