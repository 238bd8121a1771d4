"""An array and its census in a few words."""

from __future__ import annotations

from collections.abc import Iterable

from tensorsan._census import Census
from tensorsan._views import Array, Whole, pieces_of


def format_names(array: Array) -> str:
    return "/".join(dict.fromkeys(piece.format.name for piece in pieces_of(array))) or "empty"


def outline(array: Array) -> str:
    """Such as "float16 [4, 8] on cuda"."""
    devices = "/".join(dict.fromkeys(piece.device for piece in pieces_of(array)))
    kind = f" ({array.kind})" if isinstance(array, Whole) and array.kind else ""
    return f"{format_names(array)} {index(array.shape)}{kind}" + (f" on {devices}" if devices else "")


def index(places: Iterable[object]) -> str:
    return f"[{', '.join(map(str, places))}]"


def non_finite(census: Census) -> list[str]:
    return counted({"NaN": census.nan, "+Inf": census.posinf, "-Inf": census.neginf})


def counted(counts: dict[str, int]) -> list[str]:
    return [f"{count:,} {what}" for what, count in counts.items() if count]


def number(value: complex | None) -> str:
    """None stands for a place that is not part of the array, such as a masked one."""
    if value is None:
        return "--"
    return str(value) if isinstance(value, int) else f"{value:.5g}"
