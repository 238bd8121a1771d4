"""The patterns of `include`, `exclude` and `allow`."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable


class Patterns:
    """Shell patterns for tensors' names. One also matches whatever lies below the name that it matches."""

    def __init__(self, patterns: str | Iterable[str]) -> None:
        self._each = {
            text: re.compile("|".join(map(fnmatch.translate, (text, f"{text}[./]*"))) + rf"|{re.escape(text)}\Z")
            for text in ([patterns] if isinstance(patterns, str) else patterns)
        }

    def __bool__(self) -> bool:
        return bool(self._each)

    def match(self, name: str) -> bool:
        return any(pattern.match(name) for pattern in self._each.values())

    def unused(self, names: list[str]) -> list[str]:
        return [text for text, pattern in self._each.items() if not any(map(pattern.match, names))]
