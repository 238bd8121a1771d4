"""One call of a step, which can be undone: what it replaced in place, wrote to a `jax.Ref`, or donated."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.arrays import value_of
from tensorsan._frontends.jax.frontend import RESULT
from tensorsan._frontends.jax.leaves import floats_in, is_array_type
from tensorsan._guard.jax import snapshot, step_check
from tensorsan._guard.jax.layout import Leaves
from tensorsan._guard.jax.snapshot import Assignment, Path, Snapshot, root, spelt
from tensorsan._trace.values import NAN, Value

BadLeaves = dict[str, Value]
"""The leaves that a step left non-finite, by their paths."""

_STEP = root("self")


class Step:
    """A step that `is_pure` changes nothing in place but a `jax.Ref`."""

    def __init__(self, function: Callable[..., Any], *, is_pure: bool) -> None:
        self.function, self.is_pure = function, is_pure
        self.refs: Mapping[Path, Any] = {}
        """The mutable arrays that compiled functions close over."""
        self.inert: Collection[int] = ()
        self.may_be_jaxs = True
        self.aliases: Mapping[str, str] = {}
        """Names that say what a leaf is, for arguments whose paths do not."""
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        self._names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")

    def name_of(self, place: int | str) -> str:
        if isinstance(place, str):
            return place
        return self._names[place] if place < len(self._names) else f"{self._rest}[{place - len(self._names)}]"

    def roots(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, closure: bool = True) -> dict[Path, Any]:
        roots = {root(self.name_of(place)): value for place, value in enumerate(args)}
        roots |= {root(name): value for name, value in kwargs.items()}
        if closure:
            roots[root("step") if _STEP in roots else _STEP] = self.function
        return roots


class StepCall:
    """Made before the call. `returned` follows it."""

    def __init__(
        self, step: Step, args: Sequence[Any], kwargs: Mapping[str, Any], number: int, *, is_jaxs: bool = True
    ) -> None:
        """The arguments and the closure of a call that may be PyTorch's are not worth flattening and searching."""
        self.step, self.args, self.kwargs, self.number = step, args, kwargs, number
        self.leaves, self.structure = _flattened((args, kwargs) if is_jaxs else ((), {}))
        self.types = tuple(map(type, self.leaves))
        self.snapshot: Snapshot | None = None
        refs = step.refs
        if not step.is_pure or jax.Ref in self.types:
            self.snapshot = Snapshot(step.roots(args, kwargs, closure=is_jaxs or step.may_be_jaxs), step.inert)
            step.inert = self.snapshot.inert
            refs = {**refs, **self.snapshot.refs}
        self._refs = {path: (ref, ref[...]) for path, ref in refs.items()}
        self._written: dict[Path, Any] = {}
        self._spares: dict[int, tuple[Any, Any]] = {}
        self._assignments: Sequence[Assignment] = ()
        self._redo: Callable[[], None] = lambda: None
        self.result: Any = None
        self.lost = False
        """Whether the call has deleted an array of which there is no copy."""

    def arrays(self) -> Mapping[Any, Any]:
        """Those that the call could donate, each under a key that stays the same from step to step."""
        if self.snapshot is not None:
            return self.snapshot.arrays
        return {index: leaf for index, leaf in enumerate(self.leaves) if is_array_type(type(leaf))}

    def keep_copies(self, arrays: list[Any], copy: Callable[[list[Any]], list[Any]] = step_check.copies) -> None:
        self._spares.update(zip(map(id, arrays), zip(arrays, copy(arrays), strict=True), strict=True))

    def has_copy(self, array: Any) -> bool:
        return id(array) in self._spares

    def returned(self, result: Any) -> None:
        self.result = result
        if self._refs:
            self._written = {path: ref[...] for path, (ref, _) in self._refs.items()}
        if self.snapshot is not None and (assignments := self.snapshot.assignments()):
            self._assignments = assignments
            # What had no array may be state that starts as NumPy's.
            if any(
                each.holder.entries.get(each.key) is not None and not self._had_arrays(each) for each in assignments
            ):
                self.step.inert = ()

    def in_place(self) -> dict[Path, Any]:
        """The new arrays of the state that the call has changed in place."""
        found = dict(self._written)
        for each in self._assignments:
            if not each.is_log:
                found.update(each.arrays)
        return found

    def logged_nans(self) -> list[str]:
        """The paths of those that the call has added to a list or a dict, as it may its metrics."""
        added = (item for each in self._assignments if each.is_log for item in each.arrays.items())
        leaves = (found for path, array in added for found in floats_in(array, spelt(path)))
        return [path for path, leaf in leaves if value_of(leaf).kinds & NAN]

    def sides(self) -> tuple[Leaves, Leaves]:
        """The leaves before the call, with a copy for each that was donated, and those after it."""
        in_place, old = self.in_place(), self.leaves
        new, structure = _flattened(self.result)
        if in_place:
            before = {**self.arrays(), **{path: value for path, (_, value) in self._refs.items()}}
            old, new = [*old, *map(before.get, in_place)], [*new, *in_place.values()]
        if spares := self._spares:
            old = [spares[id(leaf)][1] if id(leaf) in spares else leaf for leaf in old]
        return Leaves(old, self.structure, tuple(in_place)), Leaves(new, structure, tuple(in_place))

    def bad_leaves(self) -> BadLeaves:
        made = {RESULT: self.result, **{spelt(path): array for path, array in self.in_place().items()}}
        leaves = (found for name, tree in made.items() for found in floats_in(tree, name))
        return {path: value for path, leaf in leaves if not (value := value_of(leaf)).finite}

    def state(self) -> dict[str, Any]:
        """What `in_place` gives, by name, and with each `jax.Ref` for its value."""
        refs = {path: ref for path, (ref, _) in self._refs.items()}
        return {spelt(path): array for path, array in {**self.in_place(), **refs}.items()}

    def undo(self) -> None:
        self._redo = snapshot.redoing(self._assignments)
        snapshot.undo(self._assignments)
        for ref, value in self._refs.values():
            ref[...] = value
        for array, spare in self._spares.values():
            if array.is_deleted():
                private.refill(array, spare)

    def redo(self) -> None:
        self._redo()
        for path, (ref, _) in self._refs.items():
            ref[...] = self._written[path]

    def arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """As they were before the call, once that is undone."""
        if self.snapshot is None:
            return self.args, self.kwargs
        args, values = self.snapshot.rebuilt((tuple(self.args), tuple(self.kwargs.values())))
        return args, dict(zip(self.kwargs, values, strict=True))

    def again(self) -> StepCall:
        """Another call with the same arguments, which has yet to run."""
        call = StepCall(self.step, *self.arguments(), self.number)
        call.keep_copies([array for array, _ in self._spares.values()])
        return call

    def _had_arrays(self, assignment: Assignment) -> bool:
        return next(iter(assignment.arrays)) in self.arrays()


def _flattened(tree: Any) -> tuple[list[Any], Any]:
    try:
        return jax.tree.flatten(tree)
    except (ValueError, RecursionError):  # a dict whose keys cannot be sorted is no pytree, nor is a cycle
        return [tree], jax.tree.structure(0)
