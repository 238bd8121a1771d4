"""Runs one call of the program again, primitive by primitive, and does not repeat its side effects."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tensorsan._frontends.jax import ops
from tensorsan._frontends.jax.arrays import TrackedArray
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.interpreter import JaxprInterpreter
from tensorsan._frontends.jax.program.callbacks import Answers, Path
from tensorsan._frontends.jax.program.calls import Call
from tensorsan._frontends.jax.program.probes import Reading, gives_code
from tensorsan._frontends.jax.recorder import PrimitiveRecorder

_OPS_OF_A_LONG_REPLAY = 4000

Track = Callable[[Any, JaxPlace], TrackedArray]


class NotRepeatableError(Exception):
    """Its message says why."""


class ExplainedError(Exception):
    """Ends a long replay that has met all that the probes reported, and had no other reason."""


class ReplayInterpreter(JaxprInterpreter):
    def __init__(self, recorder: PrimitiveRecorder, track: Track) -> None:
        super().__init__(recorder, lambda *_: None)
        self._track = track
        self._refs: dict[int, TrackedArray] = {}
        self._site: JaxPlace
        self._path: list[int] = []
        self._answers: Answers | None = None
        self._awaited: dict[tuple[Path, Any], int] | None = None
        self._ops = 0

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
        reported = {probe: code for probe, code in zip(call.rewriting.probes, reading.codes, strict=False) if code}
        self._awaited, self._ops = reported if may_end_early else None, 0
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
            return super().apply(primitive, params, operands, site)
        finally:
            self._path.pop()

    def _release(self, variable: Any, tracked: TrackedArray) -> None:
        if self._awaited and (value := tracked.state.value) and not value.finite:
            probe = tuple(self._path[1:]), variable
            if probe in self._awaited and gives_code(value, self._awaited[probe]):
                del self._awaited[probe]

    @contextlib.contextmanager
    def _iteration(self, index: int) -> Iterator[None]:
        """A sampler may turn down a NaN in each of a million iterations."""
        with super()._iteration(index):
            yield
        if self._awaited == {} and self._ops > _OPS_OF_A_LONG_REPLAY:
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
