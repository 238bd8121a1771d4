"""A sanitizer for tensor programs: finds where a NaN was born, why, and what to change."""

import sys
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tensorsan import blas as blas
    from tensorsan import formats as formats
    from tensorsan import integrations as integrations
    from tensorsan import layout as layout
    from tensorsan import status as status
    from tensorsan import tensorrt as tensorrt
    from tensorsan._api.compare import compare as compare
    from tensorsan._api.guard import guard as guard
    from tensorsan._api.headroom import headroom as headroom
    from tensorsan._api.headroom import keep_in_float32 as keep_in_float32
    from tensorsan._api.locate import locate as locate
    from tensorsan._api.scan import scan as scan
    from tensorsan._api.trace import trace as trace
    from tensorsan._census import Census as Census
    from tensorsan._census import census as census
    from tensorsan._checks.check import check as check
    from tensorsan._checks.checked import checked as checked
    from tensorsan._checks.deferred import flush as flush
    from tensorsan._checks.describe import describe as describe
    from tensorsan._checks.mode import Mode as Mode
    from tensorsan._errors import TensorsanError as TensorsanError
    from tensorsan._guard.options import GuardEvent as GuardEvent
    from tensorsan._report import Finding as Finding
    from tensorsan._report import NumericsError as NumericsError
    from tensorsan._report import Report as Report
    from tensorsan._trace.patterns import ignore as ignore
    from tensorsan._views import View as View

# Each public name, and the module that defines it. Nothing is loaded until it is used.
_HOMES = {
    "Census": "_census",
    "Finding": "_report",
    "GuardEvent": "_guard.options",
    "Mode": "_checks.mode",
    "NumericsError": "_report",
    "Report": "_render",
    "TensorsanError": "_errors",
    "View": "_views",
    "blas": "blas",
    "census": "_census",
    "check": "_checks.check",
    "checked": "_checks.checked",
    "compare": "_api.compare",
    "describe": "_checks.describe",
    "flush": "_checks.deferred",
    "formats": "formats",
    "guard": "_api.guard",
    "headroom": "_api.headroom",
    "ignore": "_trace.patterns",
    "integrations": "integrations",
    "keep_in_float32": "_api.headroom",
    "layout": "layout",
    "locate": "_api.locate",
    "scan": "_api.scan",
    "status": "status",
    "tensorrt": "tensorrt",
    "trace": "_api.trace",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorsan' has no attribute {name!r}")
    home = import_module(f"tensorsan.{_HOMES[name]}")
    value = globals()[name] = home if _HOMES[name] == name else getattr(home, name)
    return value


def load_ipython_extension(shell: object) -> None:
    """Add the cell magic `%%tensorsan`."""
    import_module("tensorsan._api.magic").register(shell)


def __dir__() -> list[str]:
    return __all__


if (_ipython := sys.modules.get("IPython")) and (_shell := getattr(_ipython, "get_ipython", lambda: None)()):
    load_ipython_extension(_shell)
