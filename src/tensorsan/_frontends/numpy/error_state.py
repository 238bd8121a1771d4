"""Hears of NumPy's floating-point errors, while the program sees and gets the error state that it has set.

Where the program's state is "warn" or "ignore", NumPy's real one is "log", with a log that warns as NumPy would have.
This file holds all that is used of NumPy's private API.
"""

from __future__ import annotations

import sys
from _warnings import warn
from collections.abc import Callable
from types import FrameType
from typing import Any

from tensorsan._frontends.numpy.entry_points import entry_point
from tensorsan._patching import replace
from tensorsan._trace.frames import hide_own_frames

Listener = Callable[[FrameType, str, str], None]
"""Takes the frame that called NumPy, the error ("divide", "over" or "invalid") and the name of the ufunc."""

_ERRORS = {"divide by zero": "divide", "overflow": "over", "invalid value": "invalid"}
_MOST_CACHED = 256

_config: Any = sys.modules.get("numpy._core._ufunc_config")
SUPPORTED = all(hasattr(_config, name) for name in ("_extobj_contextvar", "_make_extobj", "_get_extobj_dict"))
"""It is from NumPy 2 on."""

if SUPPORTED:
    _state, _make, _read = _config._extobj_contextvar, _config._make_extobj, _config._get_extobj_dict

_listener: Listener | None = None
_is_patched = False
_made: dict[tuple[object, ...], object] = {}
"""By a state and the changes to it: the new state. pandas asks for the same few at each operation."""
_by_settings: dict[tuple[object, ...], object] = {}


class _Log:
    def __init__(self, state: object, settings: dict[str, Any]) -> None:
        self.state, self.settings = state, settings
        """The program's own state, and what it reads of it."""

    @entry_point
    def write(self, line: str) -> None:
        message = line.removeprefix("Warning: ").rstrip("\n")
        words, _, op = message.partition(" encountered in ")
        error = _ERRORS[words]
        if self.settings[error] == "warn":
            try:
                warn(message, RuntimeWarning, 2)
            except BaseException as raised:
                hide_own_frames(raised)
                raise
        if _listener is not None and (frame := sys._getframe().f_back) is not None:
            _listener(frame, error, op)


def listen(listener: Listener | None) -> None:
    """Begin in this thread, or with None end. Another thread's state may outlive the watch, so the patches stay."""
    global _listener, _is_patched
    if not SUPPORTED:
        return
    if not _is_patched:
        _is_patched = True
        replace(_config, "_make_extobj", _changed_state)
        replace(_config, "_get_extobj_dict", _programs_settings)
    _listener = listener
    _made.clear()
    enter_thread()


def enter_thread() -> None:
    """Each thread starts with NumPy's default state."""
    if SUPPORTED:
        _state.set(_changed_state())


@entry_point
def _programs_settings() -> dict[str, Any]:
    settings: dict[str, Any] = _read()
    return dict(log.settings) if type(log := settings["call"]) is _Log else settings


@entry_point
def _changed_state(**changes: Any) -> object:
    key = _state.get(), *changes.items()
    try:
        return _made[key]
    except (KeyError, TypeError):
        pass
    log = _read()["call"]
    token = _state.set(log.state if type(log) is _Log else _state.get())
    try:
        _state.set(state := _make(**changes))
        settings = _read()
        # The cache must not keep an object of the program's alive.
        if settings["call"] is not None:
            return _watched(state, settings)
        if len(_made) > _MOST_CACHED:
            _made.clear()
            _by_settings.clear()
        watched = _by_settings.setdefault((_listener is None, *settings.items()), _watched(state, settings))
        return _made.setdefault(key, watched)
    except BaseException as error:
        hide_own_frames(error)
        raise
    finally:
        _state.reset(token)


def _watched(state: object, settings: dict[str, Any]) -> object:
    """A state has one callback, so one that uses the program's own is left as it is."""
    if _listener is None or any(settings[error] in ("call", "log") for error in (*_ERRORS.values(), "under")):
        return state
    heard = {error: "log" for error in _ERRORS.values() if settings[error] in ("warn", "ignore")}
    return _make(call=_Log(state, settings), **heard)
