"""Which values an event lists as its inputs: the primitive's operands, and what JAX's own functions stand in for."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorsan._analyses.blame.taints import Taint
from tensorsan._frontends.jax.arrays import Held, value_of
from tensorsan._frontends.jax.call_sites import Site
from tensorsan._trace.ops import Role, Rule
from tensorsan._trace.values import NAN, NEGINF, POSINF, Value


class Input(NamedTuple):
    value: Value
    operand: int | None
    """Its index among the primitive's operands. None for the argument of the library function around it."""


class Inputs:
    def __init__(self, value: Callable[[Held, Site, Rule], Value]) -> None:
        self._value = value
        self._arguments: dict[object, Value] = {}
        """For each call of logsumexp or nan_to_num, its argument, if a later op of that call needs it."""

    def of(
        self, primitive: str, rule: Rule, operands: Sequence[Held], outputs: Sequence[Value], site: Site
    ) -> list[Input]:
        kinds = 0
        for output in outputs:
            kinds |= output.kinds
        arrays = {at: self._value(held, site, rule) for at, held in enumerate(operands) if not _written_kind(held)}
        inputs = []
        for at, held in enumerate(operands):
            if at in arrays:
                inputs.append(Input(arrays[at], at))
            elif _leaves_trace(primitive, rule, held, kinds):
                restated = _restated(_written_kind(held), list(arrays.values()), site) if rule.name == "where" else ()
                value = value_of(held.array) if restated else self._value(held, site, rule)
                value.taints = restated or value.taints
                inputs.append(Input(value, at))
        return self._with_argument(primitive, inputs, kinds, site)

    def _with_argument(self, primitive: str, inputs: list[Input], kinds: int, site: Site) -> list[Input]:
        if site.composite == "logsumexp":
            # It takes log(0) for a row that is all masked, where the mask is what it passes on.
            if primitive == "sub" and inputs[0].value.kinds & NEGINF:
                self._arguments[site.call[0]] = inputs[0].value
            elif primitive in ("log", "div") and kinds and site.call[0] in self._arguments:
                return [Input(self._arguments[site.call[0]], None), *inputs]
        elif site.composite == "nan_to_num":
            # It replaces one kind at a time, so no single op shows that nothing is left of a mix of them.
            if primitive == "ne" and inputs[0].value.bad == inputs[0].value.size:
                self._arguments[site.call[0]] = inputs[0].value
            elif primitive == "select_n" and not kinds and site.call[0] in self._arguments:
                return [*inputs, Input(self._arguments.pop(site.call[0]), None)]
        return inputs


def _written_kind(held: Held) -> int:
    """For a constant that the program wrote: NAN, POSINF or NEGINF. Else 0."""
    number = held.record.constant
    if number is None or cmath.isfinite(number):
        return 0
    return NAN if cmath.isnan(number) else NEGINF if -math.inf in (number.real, number.imag) else POSINF


def _leaves_trace(primitive: str, rule: Rule, constant: Held, kinds: int) -> bool:
    """A constant that does not show in the result, such as the start of a maximum, is no birth worth listing."""
    if constant.record.constant == {"max": -math.inf, "min": math.inf}.get(primitive):
        return False
    return bool(kinds & _written_kind(constant) if rule.role is Role.MOVE else kinds)


def _restated(kind: int, others: Sequence[Value], site: Site) -> tuple[Taint, ...]:
    """The taints of a value that was found and then written anew, as a median does with NaN and slogdet with -Inf."""
    found = [flag.taint for value in others for flag in value.flags if flag.alarm]
    if site.composite == "slogdet":
        found += [taint for value in others for taint in value.taints]
    return tuple(taint for taint in found if taint.kinds & kind)
