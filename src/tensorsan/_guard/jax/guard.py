"""`ts.guard` on a JAX step: one pass over its results, and a replay on the tape when they are not finite."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tensorsan._checks.jitted import may_be_abnormal
from tensorsan._errors import TensorsanError
from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.arrays import format_of, value_of
from tensorsan._frontends.jax.leaves import floats_in, is_array_type, is_deleted
from tensorsan._guard.dumps import write_dump
from tensorsan._guard.jax import replay
from tensorsan._guard.jax.attributes import Attributes, flattened, new_arrays, searched
from tensorsan._guard.jax.dump import save_arguments
from tensorsan._guard.jax.step_count import restored_step
from tensorsan._guard.machine import Event, Machine
from tensorsan._guard.options import Options
from tensorsan._log import log
from tensorsan._render import printable
from tensorsan._report import Note
from tensorsan._trace.values import NAN

_JITTED = type(jax.jit(abs))
_COMPILED = _JITTED, jax.stages.Compiled
_MOST_PATTERNS = 1024
_PASSES = "Step %d passes, though %s is not finite: the program wrote those values, or was given them"
_INSIDE_JIT = "a guard needs real arrays: put @ts.guard() above @jax.jit, and not inside it"
_HARMED = Note("the step updates its arguments in place, so they are harmed, and it cannot be skipped")
_LOST = Note("the step deleted an argument of which there is no copy, so it cannot be skipped")


def claims(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a JAX array or a jitted function is among these, or among the attributes of one such as `self`."""
    leaves = searched((args, kwargs), math.inf).leaves
    return any(map(_is_jaxs, leaves)) or any(map(_is_jaxs, Attributes(leaves).leaves()))


def _is_jaxs(leaf: object) -> bool:
    return isinstance(leaf, (jax.Array, jax.Ref, *_COMPILED))


def guarded(step: Callable[..., Any], options: Options) -> JaxGuard:
    return JaxGuard(step, Machine(options))


class JaxGuard:
    def __init__(self, step: Callable[..., Any], machine: Machine) -> None:
        self._step, self._machine = step, machine
        self._pure = isinstance(step, _COMPILED)
        self._numbered = machine.options.first_step is not None
        self._donated: dict[Any, list[int]] = {}
        """For each structure of arguments and types of its leaves, those that the step was seen to donate."""
        self._deliberate: set[replay.BadPattern] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if private.is_tracing():
            raise TensorsanError(_INSIDE_JIT)
        leaves, structure = jax.tree.flatten((args, kwargs))
        number = self._begin(leaves, structure)
        # A counter that starts as a Python 0, as in Flax's TrainState, is donated only once it is an array.
        kind = structure, tuple(map(type, leaves))
        spares = self._spares(leaves, structure, self._donated.get(kind))
        attributes = Attributes(() if self._pure else leaves)
        result = self._step(*args, **kwargs)
        if kind not in self._donated:
            self._donated[kind] = [index for index in spares if leaves[index].is_deleted()]

        def refill() -> None:
            for index, spare in spares.items():
                if leaves[index].is_deleted():
                    private.refill(leaves[index], spare)
            # What the step deletes only now and then is kept from now on.
            self._donated[kind] += [index for index, leaf in enumerate(leaves) if is_deleted(leaf)]

        call = replay.StepCall(self._step, leaves, structure, number, self._pure, False, attributes.assignments())
        return self._checked(call, result, args, kwargs, refill)

    def beside(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[Any, bool], Any]:
        """For a call that is given no JAX array, and runs under PyTorch's guard: a check to apply to its result.

        The check is also told whether the step is known to compute with JAX, so that its NumPy results may be JAX's.
        """
        leaves, structure, _ = searched((args, kwargs))
        number = self._begin(leaves, structure)
        attributes = Attributes(leaves)

        def check(result: Any, uses_jax: bool) -> Any:
            assignments = attributes.assignments()
            if not assignments and not any(uses_jax or _is_jaxs(leaf) for _, leaf in floats_in(result, "")):
                return result
            if private.is_tracing():
                raise TensorsanError(_INSIDE_JIT)
            call = replay.StepCall(self._step, leaves, structure, number, self._pure, False, assignments)
            return self._checked(call, result, args, kwargs, lambda: None)

        return check

    def _begin(self, leaves: Sequence[Any], structure: Any) -> int:
        """The number of this call. The guard cannot see inside it, so each call is one whole step."""
        machine = self._machine
        if not self._numbered:
            self._numbered = True
            trees = [jax.tree.unflatten(structure, leaves), *Attributes(leaves).values()]
            machine.step = next((step for step in map(restored_step, trees) if step is not None), 0)
        machine.on(Event.UPDATE)
        return machine.step - 1

    def _checked(
        self,
        call: replay.StepCall,
        result: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        refill: Callable[[], None],
    ) -> Any:
        """The result, or None for a step that is skipped. `refill` gives donated arguments their values back."""
        leaves, assignments = call.leaves, call.assignments
        # Flax's NNX puts new arrays into the pytrees that it was given.
        updated = [] if self._pure else new_arrays(leaves, flattened((args, kwargs)).leaves)
        updated += [array for assignment in assignments for array in assignment.arrays]
        updated += [leaf[...] for leaf in leaves if type(leaf) is jax.Ref]
        if _is_suspect(result, updated):
            refill()
            call = call._replace(in_place=bool(updated))
            try:
                if self._is_fault(call, call.bad_leaves(result, args, kwargs)):
                    return None
            finally:
                for assignment in assignments:
                    assignment.redo()
        self._machine.passed()
        return result

    def _spares(self, leaves: Sequence[Any], structure: Any, wanted: list[int] | None) -> dict[int, Any]:
        """Copies of what the step will donate, for a replay. Where only a call can tell, the first takes all."""
        if wanted is None and isinstance(self._step, _JITTED):
            args, kwargs = jax.tree.unflatten(structure, leaves)
            donated = [info.donated for info in jax.tree.leaves(self._step.trace(*args, **kwargs).args_info)]
            # Static arguments are not listed, and so shift the others.
            if len(donated) == len(leaves) or not any(donated):
                wanted = [index for index, gone in enumerate(donated) if gone]
        if wanted is None:
            arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array) and not leaf.is_deleted()}
            return {index: jax.device_put(array, may_alias=False) for index, array in arrays.items()}
        wanted = [index for index in wanted if is_array_type(type(leaves[index]))]
        return dict(zip(wanted, _at_once(_copies, [leaves[index] for index in wanted]), strict=True))

    def _is_fault(self, call: replay.StepCall, bad: replay.BadLeaves) -> bool:
        """Raises, unless the step is to be skipped or its values are deliberate."""
        if not bad or (pattern := replay.pattern_of(bad)) in self._deliberate:
            return False
        report = replay.explain(call, bad)
        if not report.findings:
            if len(self._deliberate) < _MOST_PATTERNS:
                self._deliberate.add(pattern)
                if report.warnings or any(value.kinds & NAN for value in bad.values()):
                    log.warning(_PASSES, call.number, printable(", ".join(bad)))
            return False
        if damage := _HARMED if call.in_place else _LOST if any(map(is_deleted, call.leaves)) else None:
            report = dataclasses.replace(report, warnings=(damage, *report.warnings))
        if (folder := self._machine.options.dump) is not None:
            report = write_dump(folder, report, call.number, "jax", functools.partial(save_arguments, call))
        if damage:
            self._machine.stop(report, call.number)
        self._machine.fault(report, call.number)
        return True


def _is_suspect(result: Any, updated: Sequence[Any]) -> bool:
    leaves = [*flattened(result).leaves, *updated]
    on_device = [leaf for leaf in leaves if is_array_type(type(leaf))]
    others = floats_in([leaf for leaf in leaves if not is_array_type(type(leaf))], "")
    if not on_device and not others:
        raise TensorsanError("the guarded step returned no array, so there is nothing to check; return its loss")
    return any(map(_is_set, _at_once(_abnormal, on_device))) or not all(value_of(leaf).finite for _, leaf in others)


def _is_set(flag: Any) -> bool:
    """Each device has judged its own replicas, which may differ, and `bool` would ask only the first."""
    return bool(flag) if flag.sharding.num_devices == 1 else any(shard.data for shard in flag.addressable_shards)


def _at_once(function: Callable[[list[Any]], list[Any]], arrays: list[Any]) -> list[Any]:
    try:
        return function(arrays) if arrays else []
    except ValueError:  # one compiled function takes only arrays that lie on the same devices
        return [found for array in arrays for found in function([array])]


@jax.jit
def _abnormal(arrays: list[Any]) -> list[Any]:
    verdicts = [may_be_abnormal(array) for array in arrays if format_of(array.dtype)]
    return [functools.reduce(jax.numpy.logical_or, verdicts)] if verdicts else []


@jax.jit
def _copies(arrays: list[Any]) -> list[Any]:
    return [array.copy() for array in arrays]
