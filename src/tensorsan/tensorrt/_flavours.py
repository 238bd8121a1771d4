"""Finds the TensorRT in use. Each flavour has interfaces of its own, and refuses another's."""

import functools
import sys
from types import ModuleType
from typing import Any

from tensorsan._errors import TensorsanError

_FLAVOURS = ("tensorrt", "tensorrt_lean", "tensorrt_dispatch", "tensorrt_rtx")


def interface(trt: ModuleType | None, name: str) -> Any:
    """One of the module's classes. With no module, the one flavour that has been imported is meant."""
    if trt is not None:
        if not hasattr(trt, name):
            raise TypeError(f"{trt!r} has no {name}; pass the tensorrt module, of version 10 or later")
        return getattr(trt, name)
    modules = [sys.modules.get(flavour + ending) for flavour in _FLAVOURS for ending in ("_bindings", "")]
    found = {getattr(module, name): module.__name__ for module in modules if module and hasattr(module, name)}
    if not found:
        raise TensorsanError("TensorRT is not imported; import it first (pip install tensorrt, or another flavour)")
    if len(found) > 1:
        raise TensorsanError(f"{' and '.join(found.values())} are imported; pass the module that you mean")
    return next(iter(found))


@functools.cache
def implementation(behaviour: type, base: Any) -> Any:
    """A class that implements a flavour's interface with the methods of a plain class."""

    def start(self: Any, *args: Any) -> None:
        base.__init__(self)
        behaviour.__init__(self, *args)  # type: ignore[misc]

    return type(base)(behaviour.__name__, (behaviour, base), {"__init__": start, "__module__": behaviour.__module__})
