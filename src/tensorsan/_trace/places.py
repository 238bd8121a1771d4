"""Where and when in a program something happened."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorsan._report import Frame

Line = tuple[str | None, int | None]
Spot = tuple[str | None, int | None, str | None]


class Place:
    """A call site. A frontend makes one for each distinct stack and reuses it, so the object is its id."""

    deliberate = False
    """Whether it lies inside `ts.ignore`."""
    derives: str | None = None
    """For the place of a derivative: the forward op."""
    node: str | None = None
    """For a place in a graph, which may have no stack at all: the node's name."""

    @property
    def callee(self) -> str | None:
        """The function that is called here, if it runs several ops and has no frame of its own."""
        return None

    @functools.cached_property
    def frames(self) -> tuple[Frame, ...]:
        """The stack, outermost first."""
        return self.read_frames()

    @functools.cached_property
    def line(self) -> Frame | None:
        """The innermost frame of the user's own code, or else the innermost of all."""
        return next((frame for frame in reversed(self.frames) if frame.user), self.frames[-1] if self.frames else None)

    def read_frames(self) -> tuple[Frame, ...]:
        return ()

    def module(self) -> str | None:
        """The dotted path of the innermost module. It may be slow to find."""
        return None

    def bad_weights(self) -> Sequence[tuple[str, Any]]:
        """The name and the Value of each parameter of that module which is not finite now."""
        return ()

    def __reduce__(self) -> tuple[type[Place], tuple[object, ...]]:
        return SavedPlace, (self.frames, self.module(), self.deliberate, self.derives, self.node, self.callee)


class SavedPlace(Place):
    """A place in another process, or on a saved tape."""

    def __init__(
        self,
        frames: tuple[Frame, ...],
        module: str | None = None,
        deliberate: bool = False,
        derives: str | None = None,
        node: str | None = None,
        callee: str | None = None,
    ) -> None:
        self.frames, self._module, self.deliberate, self.derives, self.node = frames, module, deliberate, derives, node
        self._callee = callee
        self.weights: Sequence[tuple[str, Any]] = ()

    @property
    def callee(self) -> str | None:
        return self._callee

    def module(self) -> str | None:
        return self._module

    def bad_weights(self) -> Sequence[tuple[str, Any]]:
        return self.weights


class When(NamedTuple):
    phase: str
    step: int
    """Optimizer steps attempted so far."""
    derivative: bool = False
    """Whether the framework's own backward formula is running."""
    replayed: bool = False
    """Whether it runs in a CUDA graph, whose shapes are fixed, so that the last rows of a batch may be padding."""


def line_of(place: Place) -> Line:
    return (place.line.file, place.line.line) if place.line else (None, None)


def spot_of(place: Place) -> Spot:
    """The line, and in a graph also the node."""
    return (*line_of(place), place.node)
