"""Optional modules: calling back when one has been imported, and naming the extra when one is missing.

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

# The install command names these and never tensorsan itself, which is not on PyPI: that name could fetch anything.
EXTRAS = {
    "cuda": "cuda-bindings nvidia-cuda-nvrtc",
    "hdf5": "h5py",
    "html": "jinja2 pygments",
    "hub": "huggingface_hub",
    "jax": "jax",
    "onnx": "onnx onnxruntime",
    "orbax": "tensorstore zstandard",
    "torch": "torch",
    "zstd": "zstandard",
}

_waiting: dict[str, dict[object, Callable[[ModuleType], object]]] = {}


def needs_extra(purpose: str, extra: str) -> str:
    """The one line for a missing extra, such as "tracing needs the torch extra: pip install torch"."""
    return f"{purpose} needs the {extra} extra: pip install {EXTRAS[extra]}"


def require(module_name: str, extra: str, purpose: str, error: type[Exception] | None = None) -> Any:
    """Import a module of an extra. If it is missing, raise `error`, or else `TensorsanError`, with the one line."""
    from importlib import import_module

    from tensorsan._errors import TensorsanError

    try:
        return import_module(module_name)
    except ImportError as failure:
        kind = error or TensorsanError
        if isinstance(failure, ModuleNotFoundError) and failure.name == module_name:
            raise kind(needs_extra(purpose, extra)) from None
        raise kind(f"{purpose} needs {module_name}, which is installed but cannot be imported: {failure}") from failure


def is_installed(module_name: str) -> bool:
    from importlib.util import find_spec

    return sys.modules.get(module_name) is not None or find_spec(module_name) is not None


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
