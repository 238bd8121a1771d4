"""Runs one call of the program again, primitive by primitive, and does not repeat its side effects."""

from __future__ import annotations

import cmath
import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tensorsan._frontends.jax import ops
from tensorsan._frontends.jax.arrays import TrackedArray, value_of
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.interpreter import JaxprInterpreter
from tensorsan._frontends.jax.program.callbacks import Answers, Path
from tensorsan._frontends.jax.program.calls import Call
from tensorsan._frontends.jax.program.codes import Hit, Reading, code_of_operands
from tensorsan._frontends.jax.program.exits import Probe
from tensorsan._frontends.jax.recorder import PrimitiveRecorder
from tensorsan._trace.values import Value

_OPS_OF_A_LONG_REPLAY = 4000

Track = Callable[[Any, JaxPlace], TrackedArray]


class NotRepeatableError(Exception):
    """Its message says why."""


class ExplainedError(Exception):
    """Ends a long replay that has met all that the probes reported, and had no other reason."""


class ReplayInterpreter(JaxprInterpreter):
    def __init__(self, recorder: PrimitiveRecorder, track: Track, is_wrong_choice: Callable[[Value], bool]) -> None:
        super().__init__(recorder, lambda *_: None)
        self._track, self._is_wrong_choice = track, is_wrong_choice
        self._refs: dict[int, TrackedArray] = {}
        self._site: JaxPlace
        self._path: list[int] = []
        self._answers: Answers | None = None
        self._awaited: dict[tuple[Path, Any], Hit] | None = None
        self._births: dict[Path, list[tuple[Probe, int]]] = {}
        """The awaited probes that test an op by its operands, with their codes, by the path of that op."""
        self.seen: dict[tuple[Path, Any], int] = {}
        """The kinds of bad values in each variable of the latest replay."""
        self.has_bad_layers = False
        self._ops = 0
        self._returns_wrong_choice = False
        """Of the jaxpr that ended last."""

    def replay(self, call: Call, site: JaxPlace, reading: Reading, *, may_end_early: bool) -> list[TrackedArray]:
        """Returns the results, and then what stood in for each `jax.Ref` that it wrote."""
        if call.primitive is None:
            raise NotRepeatableError("it was compiled before the trace began, or in another process")
        if not all(getattr(array, "is_fully_addressable", True) for array in (*call.args, *call.results)):
            raise NotRepeatableError("its arrays lie in several processes")
        self._site = site
        self._answers = (
            {(): collections.deque([call.results])} if call.primitive.name in ops.CALLBACKS else reading.answers
        )
        self._ops, self.seen, self.has_bad_layers = 0, {}, False
        self._await(reading, reading.hits if may_end_early else None)
        try:
            for ref in (each for each in (*call.args, *call.summary.constants) if id(each) in call.before):
                self._refs[id(ref)] = TrackedArray(jax.new_ref(call.before[id(ref)]), self._track(ref, site).state)
            results = self.apply(call.primitive, call.params, list(map(self._constant, call.args)), site)
            return [*results, *(self._refs.get(id(ref)) or results[0] for ref, _ in call.written)]
        finally:
            self._refs.clear()
            self._answers = None
            self._last_uses.cache_clear()

    def apply(
        self, primitive: Any, params: Params, operands: Sequence[TrackedArray], site: JaxPlace
    ) -> list[TrackedArray]:
        self._path.append(id(params))
        self._ops += 1
        try:
            if self._births:
                self._meet_births(tuple(self._path[1:]), operands)
            results = super().apply(primitive, params, operands, site)
        finally:
            self._path.pop()
        if primitive.name in ops.LAYERS and (value := results[0].state.value):
            self.has_bad_layers |= not value.finite
        return results

    def _call(self, function: Any, operands: Sequence[TrackedArray], caller: JaxPlace) -> list[TrackedArray]:
        results = super()._call(function, operands, caller)
        if self._awaited is not None:
            values = (each.state.value for each in results)
            self._returns_wrong_choice = any(
                each and not each.format and self._is_wrong_choice(each) for each in values
            )
        return results

    def _await(self, reading: Reading, hits: frozenset[Hit] | None) -> None:
        self._awaited = None if hits is None else {(hit.path, hit.variable): hit for hit in hits if not hit.cleaned}
        self._births, reported = {}, {hit[:3]: hit.code for hit in hits or () if hit.cleaned}
        for path, probe in reading.probes:
            if code := reported.get((path, probe.variable, probe.cleaned)):
                self._births.setdefault((*path, id(probe.equation.params)), []).append((probe, code))

    def _meet_births(self, path: Path, operands: Sequence[TrackedArray]) -> None:
        arrays = [each.array for each in operands]
        awaited = self._births.pop(path, ())
        if left := [(probe, code) for probe, code in awaited if code_of_operands(probe, arrays) < code]:
            self._births[path] = left

    def _release(self, variable: Any, tracked: TrackedArray) -> None:
        value, constant = tracked.state.value, tracked.state.constant
        if value is None and constant is not None and not cmath.isfinite(constant):
            value = value_of(tracked.array)
        if value and not value.finite:
            key = tuple(self._path[1:]), variable
            self.seen[key] = self.seen.get(key, 0) | value.kinds
            if self._awaited and key in self._awaited and self._awaited[key].is_in(value):
                del self._awaited[key]

    @contextlib.contextmanager
    def _iteration(self, index: int) -> Iterator[None]:
        """A sampler may turn down a NaN in each of a million iterations."""
        with super()._iteration(index):
            yield
        # Only the end of the call tells whether the program gets it.
        if self._returns_wrong_choice:
            self._awaited = None
        if self._awaited == {} and not self._births and self._ops > _OPS_OF_A_LONG_REPLAY:
            raise ExplainedError

    def _constant(self, array: Any) -> TrackedArray:
        return self._refs.get(id(array)) or self._track(array, self._site)

    def _run(self, primitive: Any, params: Params, arrays: Sequence[Any], holds_code: bool) -> list[Any]:
        if primitive.name in ops.PRINTS or (primitive.name in ops.CALLBACKS and not params["result_avals"]):
            return []
        if primitive.name in ops.CALLBACKS and self._answers is not None:
            return self._answer(self._answers, params["result_avals"])
        if _acts(primitive, params):
            raise NotRepeatableError(f"its {primitive.name} may have side effects")
        return super()._run(primitive, params, arrays, holds_code)

    def _answer(self, answers: Answers, types: Sequence[Any]) -> list[Any]:
        """XLA may have dropped a pure callback whose results nothing needs, or moved one out of its loop."""
        given = answers.get(tuple(self._path[1:])) or collections.deque([[np.ones(each.shape) for each in types]])
        arrays = given.popleft() if len(given) > 1 else given[0]
        return [jax.numpy.asarray(array, each.dtype) for array, each in zip(arrays, types, strict=True)]

    def _check(self, params: Params, operands: Sequence[TrackedArray], site: JaxPlace) -> list[TrackedArray]:
        """The compiled call has made the check itself."""
        check, value = params["check"], self._recorder.value(operands[0], site)
        if check.fails and not value.finite:
            self._recorder.check_failed(value, check.path, site)
        return []


def _acts(primitive: Any, params: Params) -> bool:
    """Whether it, or any equation in it, calls back into Python or declares a side effect."""
    if "callback" in primitive.name or primitive.name in ops.PRINTS or params.get("has_side_effect"):
        return True
    jaxprs: list[Any] = list(jax.extend.core.jaxprs_in_params(params))
    if primitive.name == "custom_linear_solve":
        jaxprs = [getattr(each, "jaxpr", each) for each in params["jaxprs"] if each]
    return any(_acts(equation.primitive, equation.params) for jaxpr in jaxprs for equation in jaxpr.eqns)
