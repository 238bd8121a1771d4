"""The records that only the run of an ONNX graph has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorsan._trace.places import Place, When
from tensorsan._trace.records import End, Op, Program, Record
from tensorsan._trace.values import Value


@dataclass(frozen=True)
class NodeOp(Op[Value]):
    """A node that has run. It always has an inspector, which gives integers and strings too."""

    other_inputs: Sequence[Value] = ()
    """Operands that act as settings, such as a quantizer's scale. For the inspector they come after `inputs`."""
    largest_attribute: float = 0.0
    """The largest finite magnitude among the node's attributes."""
    takes_missing: bool = False
    """Whether the node takes a NaN in the data for a missing value, as a decision tree does."""
    for_loop: bool = False
    """Whether it is the slicing or stacking that a loop does round its body."""


@dataclass(frozen=True)
class Branch(Record):
    """An If or a Loop is about to follow a condition, or a Loop its number of turns."""

    op: str
    condition: Value
    place: Place
    when: When
    repeats: bool
    """Whether it is a Loop that the condition tells to go on."""


@dataclass(frozen=True)
class SkippedSubgraph(Record):
    """An If or a Loop ran, and never entered this subgraph."""

    name: str
    place: Place


@dataclass(frozen=True)
class EarlyEnd(End):
    """The run has stopped before the model's outputs."""

    alive: Sequence[Value] = ()
    """The values that later nodes might have read."""


@dataclass(frozen=True)
class ConvertedModel(Program):
    """The model is a conversion that `headroom` is trying out."""
