"""Recognizes the ops of JAX's backward formulas, which have no mark, by the calls that they belong to."""

from __future__ import annotations

from tensorsan._frontends.jax import ops
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.private import Stack


class Derivatives:
    def __init__(self) -> None:
        self._forward: dict[Stack, str] = {}
        """The op of each call in the forward pass."""
        self._primitives: set[tuple[Stack, str]] = set()
        self._last: tuple[Stack, str, object] | None = None
        """The call, the primitive and the operand of an op that the factors of its backward formula may follow."""

    def forward_op(self, site: JaxPlace, primitive: str, operand: object, computes: bool) -> str | None:
        """The op whose derivative this primitive is a part of. Ask for every primitive, in their order."""
        call = site.call
        if site.transposed:
            self._last = None
            return next((op for end in range(len(call), 0, -1) if (op := self._forward.get(call[:end]))), None)
        if self._last and site.differentiated and primitive not in ops.FACTORIZATIONS:
            last_call, last_primitive, last_operand = self._last
            # A loop comes back to the same call with another operand.
            if call[: len(last_call)] == last_call and (primitive != last_primitive or operand is last_operand):
                return self._forward[last_call]
        # Remat leaves out an op whose result the backward pass does not need, but keeps its backward formula.
        if site.recomputed and call in self._forward and (call, primitive) not in self._primitives:
            return self._forward[call]
        self._primitives.add((call, primitive))
        self._last = (call, primitive, operand) if site.differentiated and primitive in ops.WITH_FORMULAS else None
        if site.differentiated and (computes or self._last or call not in self._forward):
            self._forward[call] = site.composite or primitive
        return None
