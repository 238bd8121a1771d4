"""Runs jaxprs one primitive at a time, through calls, loops and branches."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tensorsan._checks.jitted import CHECK
from tensorsan._frontends.jax import kernels, ops, private
from tensorsan._frontends.jax.arrays import ArrayState, TrackedArray, literal
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.recorder import PrimitiveRecorder
from tensorsan._trace.jax_records import BranchUse
from tensorsan._trace.records import Use, UseKind
from tensorsan._trace.values import NAN, Value

Params = Mapping[str, Any]
OnFailedCheck = Callable[[Value, Callable[[], None]], None]
"""Takes the value that failed a check in compiled code, and a function that makes the next flush raise for it."""


class JaxprInterpreter:
    def __init__(self, recorder: PrimitiveRecorder, on_failed_check: OnFailedCheck) -> None:
        self._recorder, self._on_failed_check = recorder, on_failed_check
        self._last_uses = functools.cache(_last_uses)
        self._control: dict[str, Callable[[Params, Sequence[TrackedArray], JaxPlace], list[TrackedArray]]] = {
            "scan": self._scan,
            "while": self._while,
            "cond": self._cond,
            CHECK.name: self._check,
        }

    def apply(
        self, primitive: Any, params: Params, operands: Sequence[TrackedArray], site: JaxPlace
    ) -> list[TrackedArray]:
        """Run one primitive. Nothing is donated, so the caller's arrays stay as they are."""
        name, recorder = primitive.name, self._recorder
        if body := params.get(ops.CALLS.get(name, "")):
            return self._call(body, operands, site)
        if name in self._control:
            return self._control[name](params, operands, site)
        holds_code = any(core.jaxprs_in_params(params)) and not name.startswith(ops.COMBINERS)
        results = kernels.run(primitive, params, [tracked.array for tracked in operands], holds_code)
        if name in ops.PRINTS:
            for tracked in operands:
                value = recorder.value(tracked, site)
                recorder.session.emit(Use(UseKind.READ, [value], "printed", site, recorder.when(site)))
        if opaque := holds_code or name in ops.KERNELS:
            self.leave_unchecked(name, site)
        scrubs_nothing = name == "select_n" and self._select(operands, results[0], site)
        repeatable = not opaque and name != "bitcast_convert_type" and not _has_effects(params)
        rerun = functools.partial(kernels.rerun, primitive, params) if repeatable else None
        outputs = recorder.record(
            name, params, operands, results, site, rerun, opaque=opaque, scrubs_nothing=scrubs_nothing
        )
        if name in ops.WITH_USERS_CODE and _holds_nan(operands) and not _holds_nan(outputs):
            self.leave_unchecked(name, site, "a NaN went in and none came out, so its result may be wrong")
        if name in ops.WRITES:
            self._write(name, operands, site)
        return outputs

    def leave_unchecked(self, name: str, site: JaxPlace, why: str = "only its results were counted") -> None:
        where = f" at {site.line.file}:{site.line.line}" if site.line else ""
        self._recorder.session.leave_unchecked(f"the inside of {name}{where}", why)

    def _call(self, function: Any, operands: Sequence[TrackedArray], caller: JaxPlace) -> list[TrackedArray]:
        jaxpr, constants = getattr(function, "jaxpr", function), getattr(function, "consts", ())
        arrays = dict(zip(jaxpr.invars, operands, strict=True))
        arrays |= {
            variable: TrackedArray(array, ArrayState())
            for variable, array in zip(jaxpr.constvars, constants, strict=True)
        }

        def read(atom: Any, site: JaxPlace) -> TrackedArray:
            return literal(atom.val, site) if isinstance(atom, core.Literal) else arrays[atom]

        for equation, spent in zip(jaxpr.eqns, self._last_uses(jaxpr), strict=True):
            site = caller.inside(equation)
            with private.settings_of(equation):
                operands = [read(atom, site) for atom in equation.invars]
                results = self.apply(equation.primitive, equation.params, operands, site)
            arrays.update(zip(equation.outvars, results, strict=True))
            for variable in spent:
                del arrays[variable]
        return [read(atom, caller) for atom in jaxpr.outvars]

    def _scan(self, params: Params, operands: Sequence[TrackedArray], site: JaxPlace) -> list[TrackedArray]:
        fixed, carried = private.scan_layout(params)
        constants, carry, stacks = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
        body, order = params["jaxpr"], range(params["length"])[:: -1 if params["reverse"] else 1]
        rows: dict[int, list[TrackedArray]] = {}
        for index in order:
            with self._iteration(index):
                results = self._call(body, [*constants, *carry, *(self._layer(s, index, site) for s in stacks)], site)
            carry, rows[index] = results[:carried], results[carried:]
        if not rows:
            empty = (jax.numpy.zeros((0, *row.shape), row.dtype) for row in body.out_avals[carried:])
            return [*carry, *(TrackedArray(array, ArrayState()) for array in empty)]
        columns = zip(*(rows[index] for index in sorted(rows)), strict=True)
        return [*carry, *(self._stack(column, site) for column in columns)]

    def _layer(self, stack: TrackedArray, index: int, site: JaxPlace) -> TrackedArray:
        array = _layer_of(stack.array, index)
        if stack.state.layers:
            return TrackedArray(array, stack.state.layers[index])
        # The op lists the whole stack as its input, but its inspector has only this row to copy.
        self._recorder.value(stack, site)
        operand = TrackedArray(array, stack.state)
        return self._recorder.record("slice", {}, [operand], [array], site, lambda arrays, _: arrays, row=index)[0]

    def _stack(self, layers: Sequence[TrackedArray], site: JaxPlace) -> TrackedArray:
        array = jax.numpy.stack([tracked.array for tracked in layers])
        (stack,) = self._recorder.record("stack", {}, layers, [array], site, lambda arrays, _: [np.stack(arrays)])
        if stack.state.value and not stack.state.value.finite:
            stack.state.layers = [tracked.state for tracked in layers]
        return stack

    def _while(self, params: Params, operands: Sequence[TrackedArray], site: JaxPlace) -> list[TrackedArray]:
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, index = list(operands[fixed:]), 0
        while True:
            with self._iteration(index):
                (going,) = self._call(params["cond_jaxpr"], [*operands[:tested], *carry], site)
                if not self._decide(going, site).any():
                    return carry
                results = self._call(params["body_jaxpr"], [*operands[tested:fixed], *carry], site)
                # Under vmap the loop runs until every example is done, and those that are keep what they have.
                if np.ndim(going.array):
                    results = [self._pick(going, old, new, site) for old, new in zip(carry, results, strict=True)]
            carry = results
            index += 1

    def _pick(self, going: TrackedArray, old: TrackedArray, new: TrackedArray, site: JaxPlace) -> TrackedArray:
        array = jax.lax.broadcast_in_dim(going.array, old.array.shape, range(going.array.ndim))
        which = TrackedArray(array, ArrayState(going.state.value))
        return self.apply(core.primitives.select_n_p, {}, [which, old, new], site)[0]

    def _cond(self, params: Params, operands: Sequence[TrackedArray], site: JaxPlace) -> list[TrackedArray]:
        branch = int(self._decide(operands[0], site))
        return self._call(params["branches"][min(max(branch, 0), len(params["branches"]) - 1)], operands[1:], site)

    def _select(self, operands: Sequence[TrackedArray], result: Any, site: JaxPlace) -> bool:
        """A selection between whole arrays is a branch. Returns whether this one scrubs nothing."""
        which, *cases = operands
        is_branch = which.state.single and np.size(result) > 1
        chosen = int(_only_number(which.array)) if is_branch else 0
        if is_branch and site.is_own_choice:
            self._branch(which, site, bool(chosen))
        # An index that is out of range may take any case.
        falls_back = is_branch and cases[min(max(chosen, 0), len(cases) - 1)].state.constant is None
        # Logsumexp replaces only the maximum that it shifts by, and passes the bad values on.
        return falls_back or site.composite == "logsumexp"

    def _decide(self, condition: TrackedArray, site: JaxPlace) -> Any:
        answers = np.asarray(condition.array)
        self._branch(condition, site, bool(answers.any()) if answers.size == 1 or condition.state.single else None)
        return answers

    def _branch(self, condition: TrackedArray, site: JaxPlace, answer: bool | None) -> None:
        """The program takes one way or another, as Python's `if` does when it reads a boolean."""
        recorder = self._recorder
        value = recorder.value(condition, site)
        when = recorder.when(site)
        recorder.session.emit(BranchUse(UseKind.READ, [value], "in a condition", site, when, answer=answer))

    def _check(self, params: Params, operands: Sequence[TrackedArray], site: JaxPlace) -> list[TrackedArray]:
        check, value = params["check"], self._recorder.value(operands[0], site)
        defer = functools.partial(check.defer, operands[0].array)
        if check.fails and not value.finite:
            self._recorder.check_failed(value, check.path, site)
            self._on_failed_check(value, defer)
        else:
            defer()
        return []

    def _write(self, name: str, operands: Sequence[TrackedArray], site: JaxPlace) -> None:
        """A mutable array now holds what was written to it, too."""
        target = operands[0]
        (now,) = self._recorder.record(name, {}, operands, [target.array], site)
        target.state.value = now.state.value

    @contextlib.contextmanager
    def _iteration(self, index: int) -> Iterator[None]:
        self._recorder.iterations.append(index)
        try:
            yield
        finally:
            self._recorder.iterations.pop()


def _has_effects(params: Params) -> bool:
    return any(jaxpr.effects for jaxpr in core.jaxprs_in_params(params))


def _only_number(array: Any) -> Any:
    """For an array that holds one number throughout. Other processes may have some of its shards."""
    return np.asarray(array.addressable_data(0) if isinstance(array, jax.Array) else array).flat[0]


def _holds_nan(arrays: Sequence[TrackedArray]) -> bool:
    return any(tracked.state.value and tracked.state.value.kinds & NAN for tracked in arrays)


@jax.jit
def _layer_of(stack: Any, index: int) -> Any:
    return jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)


def _last_uses(jaxpr: Any) -> list[list[Any]]:
    """For each equation, the variables that are not needed after it."""
    last = {}
    for number, equation in enumerate(jaxpr.eqns):
        last.update({a: number for a in (*equation.invars, *equation.outvars) if not isinstance(a, core.Literal)})
    for atom in jaxpr.outvars:
        if not isinstance(atom, core.Literal):
            last.pop(atom, None)
    spent = collections.defaultdict(list)
    for variable, number in last.items():
        spent[number].append(variable)
    return [spent[number] for number in range(len(jaxpr.eqns))]
