"""Runs one call of the program again, primitive by primitive, and does not repeat its side effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tensorsan._frontends.jax import ops
from tensorsan._frontends.jax.arrays import TrackedArray
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.interpreter import JaxprInterpreter
from tensorsan._frontends.jax.program.calls import Call
from tensorsan._frontends.jax.recorder import PrimitiveRecorder

Track = Callable[[Any, JaxPlace], TrackedArray]


class NotRepeatableError(Exception):
    """Its message says why."""


class ReplayInterpreter(JaxprInterpreter):
    def __init__(self, recorder: PrimitiveRecorder, track: Track) -> None:
        super().__init__(recorder, lambda *_: None)
        self._track = track
        self._refs: dict[int, TrackedArray] = {}
        self._site: JaxPlace

    def replay(self, call: Call, site: JaxPlace) -> list[TrackedArray]:
        """Returns the results, and then what stood in for each `jax.Ref` that it wrote."""
        if call.primitive is None:
            raise NotRepeatableError("it was compiled before the trace began, or in another process")
        if not all(getattr(array, "is_fully_addressable", True) for array in (*call.args, *call.results)):
            raise NotRepeatableError("its arrays lie in several processes")
        self._site = site
        try:
            for ref in (each for each in (*call.args, *call.summary.constants) if id(each) in call.before):
                self._refs[id(ref)] = TrackedArray(jax.new_ref(call.before[id(ref)]), self._track(ref, site).state)
            results = self.apply(call.primitive, call.params, list(map(self._constant, call.args)), site)
            return [*results, *(self._refs.get(id(ref)) or results[0] for ref, _ in call.written)]
        finally:
            self._refs.clear()
            self._last_uses.cache_clear()

    def _constant(self, array: Any) -> TrackedArray:
        return self._refs.get(id(array)) or self._track(array, self._site)

    def _run(self, primitive: Any, params: Params, arrays: Sequence[Any], holds_code: bool) -> list[Any]:
        if primitive.name in ops.PRINTS or (primitive.name == "io_callback" and not params["result_avals"]):
            return []
        if primitive.name == "io_callback" or params.get("has_side_effect") or (holds_code and _acts(params)):
            raise NotRepeatableError(f"its {primitive.name} has side effects")
        return super()._run(primitive, params, arrays, holds_code)

    def _check(self, params: Params, operands: Sequence[TrackedArray], site: JaxPlace) -> list[TrackedArray]:
        """The compiled call has made the check itself."""
        check, value = params["check"], self._recorder.value(operands[0], site)
        if check.fails and not value.finite:
            self._recorder.check_failed(value, check.path, site)
        return []


def _acts(params: Params) -> bool:
    return any(
        equation.primitive.name in (*ops.PRINTS, "io_callback") or _acts(equation.params)
        for jaxpr in jax.extend.core.jaxprs_in_params(params)
        for equation in jaxpr.eqns
    )
