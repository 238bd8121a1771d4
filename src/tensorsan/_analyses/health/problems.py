"""What a check of training health concludes, and the words for each cause."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorsan._render.phrases import count

CAUSES = "update_lost", "gradient_underflow", "moment_underflow", "moment_overflow", "clip_overflow", "oversized_step"

_MOST_NAMES = 4


class Level(enum.IntEnum):
    WARNING = enum.auto()
    FINDING = enum.auto()
    HARM = enum.auto()


@dataclass(frozen=True)
class Problem:
    cause: str
    level: Level
    what: str
    """It opens the headline."""
    why: str
    """It has the field {names}."""
    fix: str
    names: Sequence[str]
    """The parameters, the worst first."""
    part: str = ""
    """What of a parameter is wrong, such as its "grad", if not the weight itself."""
    confirmations: int = 1
    """The samples in a row that must show it."""

    @property
    def explanation(self) -> str:
        return self.why.replace("{names}", listed(self.names))


def worst_first(scores: Iterable[tuple[str, float]]) -> list[str]:
    """The names whose score is above 0."""
    return [name for name, score in sorted(scores, key=lambda pair: -pair[1]) if score > 0]


def listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMES:
        return f"{', '.join(names[: _MOST_NAMES - 1])} and {count(len(names) - _MOST_NAMES + 1, 'more parameter')}"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]])) or "the parameters"


def keep_in_float32(framework: str, format: str) -> str:
    if framework == "jax":
        return f"Keep the parameters in float32, and cast them to {format} only for the forward pass"
    return f"Keep the trained weights in float32, and compute in {format} with torch.autocast"
