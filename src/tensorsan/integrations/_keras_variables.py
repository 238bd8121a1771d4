"""Finds what a Keras optimizer keeps, by the names of its variables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def counters(optimizer: Any) -> list[int]:
    """The places of the counts of steps among its variables. A loss scaler has one, and so has the optimizer in it."""
    return [index for index, variable in enumerate(optimizer.variables) if variable.name == "iteration"]


def moments(optimizer: Any, weights: list[Any]) -> Iterator[tuple[int, int, int]]:
    """For Adam and its kin: the place of each weight, and those of its two moments among the optimizer's variables."""
    places = {variable.name: index for index, variable in enumerate(optimizer.variables)}
    for index, weight in enumerate(weights):
        first, second = (places.get(f"{weight.path.replace('/', '_')}_{kind}") for kind in ("momentum", "velocity"))
        if first is not None and second is not None:
            yield index, first, second
