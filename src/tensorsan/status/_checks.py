"""Checking what a call returned."""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import index
from typing import Any, Literal, ParamSpec

from tensorsan._log import log
from tensorsan.status._errors import PluginError
from tensorsan.status._failing import fail, is_boolean
from tensorsan.status._libraries import LIBRARIES, library_named, library_of
from tensorsan.status._model import Status
from tensorsan.status._table import lookup, status_of

P = ParamSpec("P")
OnFault = Literal["raise", "log"]

_SUCCESS, _FAILURE, _NOT_SUPPORTED = 0, 1, 3
_ACTIONS = ("raise", "log")
_vetted: dict[type, set[str | None]] = {}
"""Kinds of integer, each with the libraries that it has been seen to be a status of. Their zeros take the short way."""


def check(result: Any, library: str | None = None, *, message: str | None = None, on_fault: OnFault = "raise") -> Any:
    """Raise the library's StatusError if `result` is a failure, or with on_fault="log" log it and go on.

    `result` is an enum, an integer with its `library`, or a tuple that starts with one. The rest of the tuple is
    returned: None, its one value, or its several.
    """
    try:
        if type(result) is not tuple:
            if library in _vetted[type(result)] and not index(result) and on_fault in _ACTIONS:
                return None
        elif library in _vetted[type(code := result[0])] and not index(code) and on_fault in _ACTIONS:
            return result[1] if len(result) == 2 else result[1:] or None
    except LookupError:
        pass
    code, *values = result if isinstance(result, tuple) and result else (result,)
    _judge(code, library, message, on_fault)
    return values[0] if len(values) == 1 else tuple(values) or None


def errcheck(library: str, *, on_fault: OnFault = "raise") -> Callable[[Any, Any, tuple[Any, ...]], tuple[Any, ...]]:
    """Return an `errcheck` for a ctypes function that returns one of the library's statuses."""
    library = library_named(library)
    _validate(on_fault)

    def check_call(result: Any, function: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if result != 0 or result is False:
            _judge(result, library, getattr(function, "__name__", None), on_fault)
        # This tells ctypes to return what it would have without us.
        return arguments

    return check_call


def expect(
    condition: object, message: str, status: Status | int | str = "bad_param", *, on_fault: OnFault = "raise"
) -> bool:
    """Raise PluginError unless `condition` holds, also under `python -O`. `status` may be any library's Status."""
    if isinstance(condition, str):
        raise TypeError(f"expect takes the condition first and the message second, but its condition is {condition!r}")
    _validate(on_fault)
    if condition:
        return True
    failure = status if isinstance(status, Status) else lookup("plugin", status)
    if not failure.failure:
        raise ValueError(f"{message}; and its status, {failure.name}, is not a failure")
    fail(failure, message, on_fault)
    return False


def returns_status(callback: Callable[P, object]) -> Callable[P, int]:
    """Make a function safe to call from C: it returns a plugin status, and its exception is logged, never raised."""

    @functools.wraps(callback)
    def call(*args: P.args, **kwargs: P.kwargs) -> int:
        try:
            result = callback(*args, **kwargs)
            if is_boolean(result):
                return _SUCCESS if result else _FAILURE
            return _SUCCESS if result is None else index(result)  # type: ignore[arg-type]
        # C can take no exception, not even Ctrl-C: ctypes would print it and return an arbitrary number.
        except BaseException as error:
            status = _plugin_status(error)
            log.exception("%s returns %s", getattr(callback, "__qualname__", callback), status.name)
            return status.code

    return call


def _plugin_status(error: BaseException) -> Status:
    if isinstance(error, PluginError) and error.status:
        return error.status
    return lookup("plugin", _NOT_SUPPORTED if isinstance(error, NotImplementedError) else _FAILURE)


def _validate(on_fault: str) -> None:
    if on_fault not in _ACTIONS:
        raise ValueError(f"on_fault is {on_fault!r}; it must be 'raise' or 'log'")


def _judge(code: Any, library: str | None, message: str | None, on_fault: str) -> None:
    _validate(on_fault)
    number, kind = _number(code), type(code)
    own, given = library_of(kind), None if library is None else library_named(library)
    if own and given and own != given:
        raise ValueError(f"{code!r} is a status of {own}, not of {given}")
    if hasattr(code, "__index__"):
        _vetted.setdefault(kind, set()).add(library)
    if not number:
        return
    if not (owner := own or given):
        raise ValueError(
            f"{message or 'the call'} returned {code!r}, which means something else in each library; "
            f"pass library=, one of {', '.join(LIBRARIES)}"
        )
    status = status_of(owner, number, getattr(code, "name", None))
    if status.failure:
        fail(status, message, on_fault)
    else:
        log.debug("%s returned %s, which is not a failure", message or "a call", status.name)


def _number(code: Any) -> int:
    if type(code).__module__ == "ctypes":
        code = getattr(code, "value", code)
    # False is how TensorRT fails, and must not pass for a zero.
    if code is None or is_boolean(code):
        raise TypeError(f"{code} is not a status; use require() for a call that fails by returning None or False")
    if not hasattr(code, "__index__"):
        raise TypeError(f"a status is an enum, an integer or a tuple that starts with one, not {code!r}")
    return index(code)
