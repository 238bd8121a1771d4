"""Notices a training step that keeps dropping its gradients, though all that it takes and gives is finite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensorsan._frontends.jax.arrays import format_of
from tensorsan._frontends.jax.leaves import is_array_type
from tensorsan._trace.thresholds import SKIPS_OF_A_COLLAPSE


class DroppedSteps:
    """For one function. It checks calls 1, 2, 4, 8 and so on, and each call after one that shows a new sign.

    A sign is a result that is all zeros or equal to an argument, or a flag that `optax.zero_nans` has set.
    """

    def __init__(self, argument_names: Sequence[str], *, loops: bool) -> None:
        self._flags = [at for at, name in enumerate(argument_names) if "found_nan" in name]
        self._loops = loops
        self._calls = self._in_a_row = 0
        self._signs: set[object] = set()
        self._usual: set[object] = set()
        """The signs that a replay has explained, such as frozen weights."""

    def needs_replay(self, args: Sequence[Any], results: Sequence[Any]) -> bool:
        self._calls += 1
        if not self._in_a_row and self._calls.bit_count() > 1:
            return False
        self._signs = self._signs_of(args, results)
        if self._signs <= self._usual:
            self._accept()
            return False
        self._in_a_row += 1
        # One call that moves nothing may be the start of a warm-up. A loop may hold all of the steps.
        return self._in_a_row > 1 or self._loops

    def replayed(self, *, had_bad_gradients: bool) -> None:
        """A loss scaler's skips are followed until there are enough to call it a collapse."""
        if not had_bad_gradients or self._in_a_row > SKIPS_OF_A_COLLAPSE:
            self._accept()

    def _accept(self) -> None:
        self._usual, self._in_a_row = self._signs, 0

    def _signs_of(self, args: Sequence[Any], results: Sequence[Any]) -> set[object]:
        given, made = (list(filter(_may_be_weight, arrays)) for arrays in (args, results))
        # A checksum over other processes' shards would be a collective that they do not expect.
        if not made or not all(array.is_fully_addressable for array in (*given, *made)):
            return set()
        try:
            with jax.transfer_guard("allow"):
                sums = np.asarray(_checksums([*given, *made])).tolist()
                flags = {("flag", at) for at in self._flags if np.asarray(args[at]).any()}
        except ValueError:  # they lie on different devices or meshes
            return set()
        before = {(array.shape, total) for array, total in zip(given, sums, strict=False)}
        after = enumerate(zip(made, sums[len(given) :], strict=True))
        idle = [at for at, (array, total) in after if not total or (array.shape, total) in before]
        # A loop may take long to replay, so a few frozen weights are no reason to.
        return {*flags, *(() if self._loops and 2 * len(idle) < len(made) else idle)}


def _may_be_weight(array: Any) -> bool:
    """A scalar is more often a setting, such as a loss scale."""
    return is_array_type(type(array)) and bool(format_of(array.dtype)) and array.ndim > 0 and not array.is_deleted()


@jax.jit
def _checksums(arrays: list[Any]) -> Any:
    """Sums of bits, since a sum of floats would round a small update away."""
    bits = (jax.lax.bitcast_convert_type(jnp.abs(array).astype(jnp.float32), jnp.uint32) for array in arrays)
    return jnp.stack([(each ^ (each >> 15)).sum(dtype=jnp.uint32) for each in bits])
