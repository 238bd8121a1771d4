"""The compiled pass over a step's results. It is queued behind the step, and its answer takes one transfer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tensorsan import formats
from tensorsan._checks.jitted import may_be_abnormal, widened
from tensorsan._frontends.jax.arrays import format_of

_SAMPLED = 16
_MOST_ADDED = 32
Pairs = Sequence[tuple[Any, Any]]


class Answer(NamedTuple):
    is_suspect: bool
    """Whether an array may hold a NaN or an Inf."""
    may_have_stalled: bool
    loss: float | None


def queue(arrays: list[Any], probes: Pairs, loss: Any) -> Callable[[], Answer]:
    """Returns a function that waits for the answer. `probes` are a few arrays of the state, before and after."""
    if arrays and arrays[0].sharding.num_devices == 1:
        try:
            figures = _figures(arrays, probes, loss)
        except (ValueError, TypeError):  # other arrays lie on other devices
            pass
        else:
            figures.copy_to_host_async()
            return functools.partial(_read, figures, loss is not None)
    flags = at_once(_abnormal, arrays)
    stalled = _stalled_in_shards(probes, _SAMPLED)
    return lambda: Answer(any(map(_is_set, flags)), bool(stalled), None if loss is None else float(local(loss)))


def has_stalled(updates: Pairs) -> bool:
    """Whether the state shows no trace of a gradient: it stayed as it was, or its moments only decayed."""
    return bool(_stalled_in_shards(updates, None))


def copies(arrays: list[Any]) -> list[Any]:
    return at_once(_copies, arrays)


def at_once(function: Callable[[list[Any]], list[Any]], arrays: list[Any]) -> list[Any]:
    try:
        return function(arrays) if arrays else []
    except ValueError:  # one compiled function takes only arrays that lie on the same devices
        return [found for array in arrays for found in function([array])]


def local(array: Any) -> Any:
    """The first shard, which can be sliced with no collective."""
    return array.addressable_data(0) if isinstance(array, jax.Array) and array.sharding.num_devices > 1 else array


def sample(array: Any, most: int) -> Any:
    """The stride is odd, so that it does not stay in one column."""
    stride = (array.size // most - 1) | 1 if array.size > most else 1
    return array.ravel()[: stride * most : stride]


def _read(figures: Any, has_loss: bool) -> Answer:
    total, stalled, loss = np.asarray(figures).tolist()
    return Answer(total - total != 0, bool(stalled), loss if has_loss else None)


def _is_set(flag: Any) -> bool:
    """Each device has judged its own replicas, which may differ, and `bool` would ask only the first."""
    return bool(flag) if flag.sharding.num_devices == 1 else any(shard.data for shard in flag.addressable_shards)


def _stalled_in_shards(pairs: Pairs, most: int | None) -> Any:
    shards = [(local(old), local(new)) for old, new in pairs]
    shards = [(old, new) for old, new in shards if old.shape == new.shape]
    if not shards:
        return False
    device = next(iter(shards[0][1].devices()))
    shards = [pair for pair in shards if all(isinstance(x, np.ndarray) or x.devices() == {device} for x in pair)]
    with jax.set_mesh(None):
        return bool(shards) and _stalled(shards, most)


@jax.jit
def _figures(arrays: list[Any], probes: Pairs, loss: Any) -> Any:
    """A GPU launches a kernel or two for each sum, so arrays of one shape are added up first, in the same pass."""
    alike: dict[Any, list[Any]] = {}
    for array in _floats(arrays):
        alike.setdefault((array.shape, jax.typeof(array).sharding), []).append(widened(array))
    groups = [group[at : at + _MOST_ADDED] for group in alike.values() for at in range(0, len(group), _MOST_ADDED)]
    total = sum(jnp.abs(sum(group[1:], group[0]).sum()) for group in groups)
    figures = total, _stalled(probes, _SAMPLED), 0.0 if loss is None else loss
    return jnp.stack([jnp.asarray(figure, jnp.float32) for figure in figures])


@functools.partial(jax.jit, static_argnums=1)
def _stalled(pairs: Pairs, most: int | None) -> Any:
    """With no gradient, each array is a multiple of what it was, except for weights that momentum carries on."""
    if not (pairs := [(old, new) for old, new in pairs if old.shape == new.shape and new.size and _floats([new])]):
        return False
    infos = [formats.get(new.dtype) for _, new in pairs]
    eps = np.array([max(2.5 * info.eps, 3e-7) for info in infos], np.float32)
    tiny = np.array([max(4 * info.smallest_normal, 1e-35) for info in infos], np.float32)
    if most is None:
        ranges = [_ratios(old.ravel(), new.ravel(), least) for (old, new), least in zip(pairs, tiny, strict=True)]
        low, high = (jnp.stack(side) for side in zip(*ranges, strict=True))
    else:
        rows = ([jnp.resize(widened(sample(x, most)), (most,)) for x in side] for side in zip(*pairs, strict=True))
        old, new = map(jnp.stack, rows)
        low, high = _ratios(old, new, tiny[:, None])
    moved = (high - low > eps) | (high > 1 + eps)
    decayed = ~moved & (low > 0) & (low <= high) & (high < 1 - eps)
    return 2 * decayed.sum() >= moved.sum()


def _ratios(old: Any, new: Any, tiny: Any) -> tuple[Any, Any]:
    """The least and the greatest ratio along the last axis, of the elements that are not zero both times."""
    old, new = widened(old), widened(new)
    counts = (jnp.abs(old) > tiny) | (jnp.abs(new) > tiny)
    ratios = jnp.where(old == 0, 2.0, new / jnp.where(old == 0, 1.0, old))
    return jnp.where(counts, ratios, 2.0).min(-1), jnp.where(counts, ratios, -2.0).max(-1)


@jax.jit
def _abnormal(arrays: list[Any]) -> list[Any]:
    return [functools.reduce(jnp.logical_or, map(may_be_abnormal, _floats(arrays)), jnp.asarray(False))]


def _floats(arrays: list[Any]) -> list[Any]:
    return [array for array in arrays if format_of(array.dtype)]


@jax.jit
def _copies(arrays: list[Any]) -> list[Any]:
    return [array.copy() for array in arrays]
