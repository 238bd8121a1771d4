"""Where in the program a primitive was written: its stack, its name scopes, and its part in a derivative."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

import jax

from tensorsan._frontends.jax import ops, private
from tensorsan._frontends.jax.private import Stack
from tensorsan._report import Frame
from tensorsan._trace.frames import OWN_CODE, frame_at
from tensorsan._trace.places import Place

IGNORED = "tensorsan.ignore"
"""The name scope that stands for `ts.ignore` in a jaxpr."""
OVERFLOWED = "tensorsan.overflowed"
"""The name scope that marks a constant which was too large for its format."""

JAX = os.path.join(os.path.dirname(jax.__file__), "")
_RECOMPUTED = "rematted_computation"
_JAXS_OWN_SCOPES = re.compile(f"checkpoint|{_RECOMPUTED}|{IGNORED}|{OVERFLOWED}|.*->.*")
_OPTIMIZERS = re.compile(
    r"[/\\](optax[/\\](?!losses|assignment|projections)|example_libraries[/\\]optimizers\.py|keras[/\\]src[/\\]optimizers)"
)


def is_optimizers(stack: Stack) -> bool:
    """Whether an op with this stack is a part of an optimizer's update."""
    return any(_is_optimizers_file(code.co_filename) for code, _ in stack)


@functools.lru_cache(4096)
def _is_optimizers_file(file: str) -> bool:
    return bool(_OPTIMIZERS.search(file))


class JaxPlace(Place):
    """One equation in one chain of calls, or one op that was bound outside of any jaxpr."""

    def __init__(self, source: Any, caller: JaxPlace | None = None) -> None:
        self._source, self._caller = source, caller
        own = private.stack_of(source)
        self.in_library = bool(own) and all(code.co_filename.startswith(JAX) for code, _ in own)
        """Whether it is an equation of one of JAX's own functions, whose literals are none of the user's."""
        self.stack: Stack = own + caller.stack if caller else own
        self.scopes: tuple[str, ...] = (*(caller.scopes if caller else ()), *private.scopes_of(source))
        self.deliberate = IGNORED in self.scopes
        transformations = private.transformations_of(source)
        self.differentiated: bool = "jvp" in transformations or bool(caller and caller.differentiated)
        self.transposed: bool = "transpose" in transformations or bool(caller and caller.transposed)
        # What remat computes again is the forward pass, though it runs inside the backward one.
        self.recomputed: bool = _RECOMPUTED in self.scopes
        if _RECOMPUTED in private.scopes_of(source):
            self.transposed = False
        self._inner: dict[int, tuple[Any, JaxPlace]] = {}
        self._derivatives: dict[str, JaxPlace] = {}

    def inside(self, equation: Any) -> JaxPlace:
        """The place of an equation of the jaxpr that is called here."""
        if id(equation) not in self._inner:
            self._inner[id(equation)] = equation, JaxPlace(private.source_of(equation), self)
        return self._inner[id(equation)][1]

    def twin(self) -> JaxPlace:
        return JaxPlace(self._source, self._caller)

    def derivative(self, op: str) -> JaxPlace:
        """The same place, for the derivative of its op."""
        if op not in self._derivatives:
            self._derivatives[op] = self.twin()
            self._derivatives[op].derives = op
        return self._derivatives[op]

    @functools.cached_property
    def call(self) -> Stack:
        """The innermost frame outside JAX, and then those of JAX's library: the same for an op and its derivative."""
        frames = []
        for code, offset in self.stack:
            outside = not code.co_filename.startswith((JAX, OWN_CODE))
            if outside or code.co_filename.startswith(private.LIBRARY):
                frames.append((code, offset))
            if outside:
                break
        return tuple(reversed(frames))

    @functools.cached_property
    def composite(self) -> str | None:
        """The library function that the program called, if it has a meaning beyond that of its primitives."""
        return next((code.co_name for code, _ in self.call[1:] if code.co_name in ops.COMPOSITES), None)

    @functools.cached_property
    def is_own_choice(self) -> bool:
        """For a selection: whether the program asked for it, and not for a library function that makes one."""
        return len(self.call) < 2 or self.call[1][0].co_name == "where"

    @functools.cached_property
    def phase(self) -> str:
        if self.transposed:
            return "backward"
        return "optimizer" if not self.differentiated and is_optimizers(self.stack) else "forward"

    def read_frames(self) -> tuple[Frame, ...]:
        frames = (entry for entry in reversed(self.stack) if not entry[0].co_filename.startswith((JAX, OWN_CODE)))
        return tuple(frame_at(code, offset, JAX) for code, offset in frames)

    def module(self) -> str | None:
        return ".".join(scope for scope in self.scopes if not _JAXS_OWN_SCOPES.fullmatch(scope)) or None
