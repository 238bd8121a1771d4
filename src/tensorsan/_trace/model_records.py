"""The records of a model that is run by itself, so that its inputs, weights and outputs are known as such."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tensorsan._trace.inspector import Inspector
from tensorsan._trace.places import Place
from tensorsan._trace.records import Record, Use
from tensorsan._trace.values import Value


@dataclass(frozen=True)
class ModelTensor(Record):
    """A tensor that no op of the model makes, before its first use."""

    name: str
    kind: Literal["input", "weight", "constant"]
    value: Value
    place: Place
    """The place of the op that uses it first, if that is known."""
    inspector: Inspector
    """Its result is the value."""


@dataclass(frozen=True)
class ModelOutput(Use):
    """The model returns this one value."""

    name: str = ""
