"""How a report shows itself in a notebook. The renderers lie a layer above, and register here when they are loaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

renderers: dict[Literal["html", "text"], Callable[[Any], str]] = {}


class Displayed:
    """IPython's display protocol, which Colab, VS Code and marimo follow too."""

    def _repr_html_(self) -> str | None:
        return renderers["html"](self) if "html" in renderers else None

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        # A notebook saves this beside the page, and `repr` would spell out every tensor of a scan.
        printer.text(renderers.get("text", repr)(self))
