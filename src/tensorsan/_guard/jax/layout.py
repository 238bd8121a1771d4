"""Tells a step's results apart, once for each structure: the new state, with the argument it replaces, and the loss."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tensorsan._frontends.jax.frontend import RESULT
from tensorsan._frontends.jax.leaves import is_array_type
from tensorsan._guard.jax.program import Program
from tensorsan._guard.jax.snapshot import Path, spelt

_PROBES = 12
_LOSS = re.compile(r"[.'](?:(?:train|total)[_/])?loss(?:'\])?$", re.IGNORECASE)
_TRAINED = re.compile(r"param|model|weights|opt|trainable")
_STATISTICS = re.compile(r"batch_stats|non_trainable|metrics|\.(mean|var)$")
"""State that moves in the forward pass, with or without a gradient."""


class Loss(NamedTuple):
    index: int  # type: ignore[assignment]
    is_certain: bool
    """A step is skipped for a spike only in what is known to be its loss."""


class Layout(NamedTuple):
    """Indices are into the leaves before the step (its arguments, then what it replaced in place) and after it."""

    arrays: Sequence[int]
    """The JAX arrays after the step. Which of them are floats may change from call to call."""
    others: Sequence[int]
    """The leaves after the step that are no JAX arrays."""
    pairs: Mapping[str, tuple[int, int]]
    """The floating-point state by name, before and after."""
    updates: Sequence[tuple[int, int]]
    """Those pairs that only a gradient moves."""
    probes: Sequence[tuple[int, int]]
    """A few of the updates, which are sampled at every step."""
    loss: Loss | None
    trains: bool
    has_norm: bool | None
    """None for a step that is plain Python, whose jaxpr is not known."""
    fixed: frozenset[str]
    """The results that hold nothing which the step computed."""
    donated: Sequence[int]
    """The arguments whose memory a donating step would have used for its results."""


class Leaves(NamedTuple):
    leaves: list[Any]
    structure: Any
    in_place: tuple[Path, ...]
    """The paths of the last leaves, which are not in `structure`."""


def layout_of(
    name_of: Callable[[Any], str], aliases: Mapping[str, str], before: Leaves, after: Leaves, program: Program | None
) -> Layout:
    """`name_of` names an argument by its position or its keyword."""
    old, new, returned = before.leaves, after.leaves, after.structure.num_leaves
    names = [_argument_name(name_of, path) for path in _paths(before)]
    paths = [RESULT + jax.tree_util.keystr(path) for path in _paths(after)]
    fixed = program.fixed if program and len(program.fixed) == returned and not after.in_place else [False] * returned
    matched = list(_matches(before, after))
    named = [(aliases.get(names[i], names[i]), i, j) for i, j in matched if not fixed[j]]
    named += [(spelt(path), len(names) + k, returned + k) for k, path in enumerate(before.in_place)]
    pairs = {name: (i, j) for name, i, j in named if old[i] is not new[j] and _are_alike(old[i], new[j])}
    updates = [(i, j) for name, (i, j) in pairs.items() if new[j].size > 1 and not _STATISTICS.search(name)]
    # The stride is no multiple of 2 or 3, or it would meet only the weights, or only one of their moments.
    stride = next(n for n in range(-(-len(updates) // _PROBES) or 1, len(updates) + 6) if n % 2 and n % 3)
    trains = bool(updates) and (program.trains if program else any(map(_TRAINED.search, pairs)))
    scalars = {j: paths[j] for j in range(returned) if _is_float_scalar(new[j])}
    donated = program.donated if program and len(program.donated) == len(names) else [False] * len(names)
    return Layout(
        [j for j, leaf in enumerate(new) if is_array_type(type(leaf))],
        [j for j, leaf in enumerate(new) if not is_array_type(type(leaf))],
        pairs,
        updates,
        updates[::stride] if trains or (program and program.has_norm) else [],
        _loss(scalars, {j for _, j in matched}, program) if trains else None,
        trains,
        program.has_norm if program else None,
        frozenset(path for path, is_fixed in zip(paths, fixed, strict=True) if is_fixed),
        [i for i, j in matched if donated[i] and is_array_type(type(old[i])) and old[i].dtype == new[j].dtype],
    )


def _paths(side: Leaves) -> list[Any]:
    if side.structure.num_nodes == side.structure.num_leaves:
        return [()]
    tree = jax.tree.unflatten(side.structure, side.leaves[: side.structure.num_leaves])
    return [path for path, _ in jax.tree.flatten_with_path(tree)[0]]


def _argument_name(name_of: Callable[[Any], str], path: Any) -> str:
    return name_of(path[1].key if path[0].idx else path[1].idx) + jax.tree_util.keystr(path[2:]) if path else ""


def _are_alike(old: Any, new: Any) -> bool:
    is_array = isinstance(old, jax.Array | np.ndarray) and isinstance(new, jax.Array)
    return is_array and old.shape == new.shape and jax.numpy.issubdtype(new.dtype, np.floating)


def _is_float_scalar(leaf: Any) -> bool:
    is_number = isinstance(leaf, jax.Array | np.ndarray | np.generic) and not leaf.shape
    return isinstance(leaf, float) or (is_number and jax.numpy.issubdtype(leaf.dtype, np.floating))


def _loss(scalars: Mapping[int, str], state: set[int], program: Program | None) -> Loss | None:
    """A counter, a rate or an accuracy is not the loss, although it may be the only number that is returned."""
    if is_known := program is not None and len(program.objectives) == len(scalars):
        assert program is not None
        candidates = [j for j, is_objective in zip(scalars, program.objectives, strict=True) if is_objective]
    else:
        candidates = list(scalars)
    candidates = [j for j in candidates if j not in state]
    if len(named := [j for j in scalars if j not in state and _LOSS.search(scalars[j])]) == 1:
        return Loss(named[0], True)
    if program and is_known and candidates:
        return Loss(candidates[0], len(candidates) == 1 and not program.drops_an_objective)
    return Loss(candidates[0], False) if len(candidates) == 1 else None


def _matches(before: Leaves, after: Leaves) -> Iterator[tuple[int, int]]:
    """A part of the result replaces the first argument, or part of one, that has its structure and its shapes."""
    parts: dict[Any, list[int]] = {}
    for part, start in _parts(after.structure, 0):
        parts.setdefault(part, []).append(start)
    old, new = ([getattr(leaf, "shape", ()) for leaf in side.leaves] for side in (before, after))
    taken: set[int] = set()

    def match(part: Any, start: int) -> Iterator[tuple[int, int]]:
        size = part.num_leaves
        for to in parts.get(part, ()):
            # A single number, such as a rate among the arguments, has the shape of the loss.
            if old[start : start + size] == new[to : to + size] != [()] and taken.isdisjoint(range(to, to + size)):
                taken.update(range(to, to + size))
                yield from ((start + k, to + k) for k in range(size))
                return
        for child, at in _children(part, start):
            yield from match(child, at)

    for group, start in _children(before.structure, 0):
        for argument, at in _children(group, start):
            yield from match(argument, at)


def _children(structure: Any, start: int) -> Iterator[tuple[Any, int]]:
    for child in structure.children():
        yield child, start
        start += child.num_leaves


def _parts(structure: Any, start: int) -> Iterator[tuple[Any, int]]:
    yield structure, start
    for child, at in _children(structure, start):
        yield from _parts(child, at)
