"""Calling back when a module has been imported, without importing it.

`tensorsan run` loads this file by its path into every Python process of a program, before anything else. So it
imports nothing that the interpreter has not loaded already.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_waiting: dict[str, dict[object, Callable[[ModuleType], object]]] = {}


def when_imported(module_name: str, callback: Callable[[ModuleType], object]) -> Callable[[], None]:
    """Call `callback(module)` once: now if the module is loaded, else as soon as its import has finished.

    Returns a function that cancels the call, and does nothing if it was already made.
    """
    ticket = object()

    def cancel() -> None:
        _waiting.get(module_name, {}).pop(ticket, None)

    module = sys.modules.get(module_name)
    if module is not None:
        callback(module)
        return cancel
    _waiting.setdefault(module_name, {})[ticket] = callback
    # The finder is never taken out: another thread may be walking the list, and would skip a finder.
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return cancel


class _Finder:
    """Lets the other finders find an awaited module, and wraps its loader."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not _waiting.get(name) or name in self._searching:
            return None
        # Other import hooks delegate as this one does, and would come back here for ever.
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a loader until the module runs. A spec that is only probed never gets that far."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        name = self._spec.name
        callbacks = _waiting.get(name, {})
        while callbacks:
            # A module may put another object in its own place.
            callbacks.pop(next(iter(callbacks)))(sys.modules.get(name, module))


_finder = _Finder()
