"""Runs the primitives of a jaxpr, and records them for the blame."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tensorsan._checks.jitted import CHECK
from tensorsan._frontends.jax import compiling, kernels, ops
from tensorsan._frontends.jax.arrays import TrackedArray, value_of
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.control import JaxprWalker, Params, holds_code, layer_of, stacked
from tensorsan._frontends.jax.recorder import PrimitiveRecorder
from tensorsan._trace.jax_records import BranchUse
from tensorsan._trace.records import Use, UseKind
from tensorsan._trace.values import NAN, Value

OnFailedCheck = Callable[[Value, Callable[[], None]], None]
"""Takes the value that failed a check in compiled code, and a function that makes the next flush raise for it."""


class JaxprInterpreter(JaxprWalker):
    def __init__(self, recorder: PrimitiveRecorder, on_failed_check: OnFailedCheck) -> None:
        super().__init__()
        self._recorder, self._on_failed_check = recorder, on_failed_check
        self._control[CHECK.name] = self._check

    def _primitive(
        self, primitive: Any, params: Params, operands: Sequence[TrackedArray], site: JaxPlace
    ) -> list[TrackedArray]:
        name, recorder = primitive.name, self._recorder
        closed = holds_code(primitive, params)
        compiling.count_op()
        results = self._run(primitive, params, [tracked.array for tracked in operands], closed)
        # A bad value that a callback gives back is followed further.
        if name in ops.PRINTS or (name in ops.CALLBACKS and all(value_of(each).finite for each in results)):
            how = "printed" if name in ops.PRINTS else "passed to a callback"
            for tracked in operands:
                value = recorder.value(tracked, site)
                recorder.session.emit(Use(UseKind.READ, [value], how, site, recorder.when(site)))
        if (opaque := closed or name in ops.KERNELS) and (results or name not in ops.CALLBACKS):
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

    def _run(self, primitive: Any, params: Params, arrays: Sequence[Any], holds_code: bool) -> list[Any]:
        return kernels.run(primitive, params, arrays, holds_code)

    def leave_unchecked(self, name: str, site: JaxPlace, why: str = "only its results were counted") -> None:
        where = f" at {site.line.file}:{site.line.line}" if site.line else ""
        self._recorder.session.leave_unchecked(f"the inside of {name}{where}", why)

    def _layer(self, stack: TrackedArray, index: int, site: JaxPlace) -> TrackedArray:
        array = layer_of(stack.array, index)
        if stack.state.layers:
            return TrackedArray(array, stack.state.layers[index])
        # The op lists the whole stack as its input, but its inspector has only this row to copy.
        self._recorder.value(stack, site)
        operand = TrackedArray(array, stack.state)
        return self._recorder.record("slice", {}, [operand], [array], site, lambda arrays, _: arrays, row=index)[0]

    def _stack(self, layers: Sequence[TrackedArray], site: JaxPlace) -> TrackedArray:
        array = stacked([tracked.array for tracked in layers])
        (stack,) = self._recorder.record("stack", {}, layers, [array], site, lambda arrays, _: [np.stack(arrays)])
        if stack.state.value and not stack.state.value.finite:
            stack.state.layers = [tracked.state for tracked in layers]
        return stack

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
