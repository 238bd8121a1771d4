"""What `headroom` adds to a report."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Layer:
    """The values of one node, of one kind of op in one module, or of one constant: in float32, over all batches."""

    name: str
    op: str
    max_abs: float
    flushed: float = 0.0
    """The share of its non-zero values that the format would turn into zero."""
    mask: bool = False
    """Whether it nears or passes the limit only as a mask does, harmlessly."""
    kept: bool = False
    """Whether it lies in one of `Headroom.keep`."""
    module: str | None = None
    """For a node: the module that it was exported from."""
    wide: bool = False
    """Whether its results are float32 even with everything converted, so that the limit does not bind them."""


@dataclass(frozen=True)
class Headroom:
    """How a model fares in a narrower format. An error is the relative L2 distance from float32, at its worst."""

    dtype: str
    conversion: str
    limit: float
    layers: tuple[Layer, ...] = ()
    """In the order in which they ran."""
    keep: tuple[str, ...] = ()
    """The nodes or modules to keep in float32."""
    error: float | None = None
    """With those kept. None if the model fails in float32 already."""
    constants: tuple[Layer, ...] = ()
    """The weights and constants that do not fit: too large, or mostly flushed to zero."""
    plain_error: float | None = None
    """With nothing kept. Infinite if an output was not finite."""
    tolerance: float = 0.01
    """The largest error that counts as right."""
    batches: int = 0
    held_out: int = 0
    """How many batches had no part in choosing `keep`. `error` is theirs, or that of all if there are none."""
    converted: float | None = None
    """The share of the weights of matrix products and convolutions that end in the narrower format."""
    written: str | None = None
    """The file that holds the model with those kept."""
    unit: str = "node"
    """What `keep` names: "node" or "module"."""
