"""Which values an op's record lists as inputs: the primitive's operands, and what JAX's own functions stand in for."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorsan._frontends.jax.arrays import TrackedArray
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.external_inputs import ExternalInputs
from tensorsan._trace.ops import Role, Rule
from tensorsan._trace.values import NAN, NEGINF, POSINF, Value


class OpInput(NamedTuple):
    value: Value
    operand: int | None
    """Its index among the primitive's operands. None for the argument of the library function around it."""


class OpInputs:
    def __init__(self, external_inputs: ExternalInputs) -> None:
        self._external_inputs = external_inputs
        self._arguments: dict[object, Value] = {}
        """For each call of logsumexp or nan_to_num, its argument, if a later op of that call needs it."""

    def of(
        self, primitive: str, rule: Rule, operands: Sequence[TrackedArray], outputs: Sequence[Value], site: JaxPlace
    ) -> list[OpInput]:
        kinds = 0
        for output in outputs:
            kinds |= output.kinds
        external = self._external_inputs
        arrays = {at: external.value(each, site, rule) for at, each in enumerate(operands) if not _written_kind(each)}
        inputs = []
        for at, tracked in enumerate(operands):
            if at in arrays:
                inputs.append(OpInput(arrays[at], at))
            elif _leaves_trace(primitive, rule, tracked, kinds):
                if rule.name == "where":
                    value = external.selected_constant(tracked, rule, site.composite or primitive, [*arrays.values()])
                else:
                    value = external.value(tracked, site, rule)
                inputs.append(OpInput(value, at))
        return self._with_argument(primitive, inputs, kinds, site)

    def _with_argument(self, primitive: str, inputs: list[OpInput], kinds: int, site: JaxPlace) -> list[OpInput]:
        if site.composite == "logsumexp":
            # For a fully masked row logsumexp takes log(0). That -Inf comes from the mask, and is no new birth.
            if primitive == "sub" and inputs[0].value.kinds & NEGINF:
                self._arguments[site.call[0]] = inputs[0].value
            elif primitive in ("log", "div") and kinds and site.call[0] in self._arguments:
                return [OpInput(self._arguments[site.call[0]], None), *inputs]
        elif site.composite == "nan_to_num":
            # nan_to_num replaces one kind at a time, so no single op shows that it wiped out a whole array.
            if primitive == "ne" and inputs[0].value.bad == inputs[0].value.size:
                self._arguments[site.call[0]] = inputs[0].value
            elif primitive == "select_n" and not kinds and site.call[0] in self._arguments:
                return [*inputs, OpInput(self._arguments.pop(site.call[0]), None)]
        return inputs


def _written_kind(tracked: TrackedArray) -> int:
    """For a constant that the program wrote: NAN, POSINF or NEGINF. Else 0."""
    number = tracked.state.constant
    if number is None or cmath.isfinite(number):
        return 0
    return NAN if cmath.isnan(number) else NEGINF if -math.inf in (number.real, number.imag) else POSINF


def _leaves_trace(primitive: str, rule: Rule, constant: TrackedArray, kinds: int) -> bool:
    """A constant that does not show in the result, such as the start of a maximum, is no birth worth listing."""
    if constant.state.constant == {"max": -math.inf, "min": math.inf}.get(primitive):
        return False
    return bool(kinds & _written_kind(constant) if rule.role is Role.MOVE else kinds)
