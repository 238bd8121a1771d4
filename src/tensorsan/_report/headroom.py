"""What `headroom` adds to a report."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Layer:
    """One node's or module's values before the conversion, over all batches."""

    name: str
    op: str
    max_abs: float
    flushed: float = 0.0
    """The share of its non-zero values that the format would turn into zero."""
    mask: bool = False
    """Whether it passes the limit only as a mask does, harmlessly."""


@dataclass(frozen=True)
class Headroom:
    """How a model fares in a narrower format."""

    dtype: str
    conversion: str
    limit: float
    layers: tuple[Layer, ...] = ()
    """In the order in which they ran."""
    keep: tuple[str, ...] = ()
    """The nodes or modules to keep in float32."""
    error: float | None = None
    """The relative L2 error against float32, with those kept."""
