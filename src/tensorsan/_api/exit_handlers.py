"""Runs a function at the end of a process that skips Python's exit handlers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import NoReturn

from tensorsan._patching import wrap


def call_before_exit(finish: Callable[[], object]) -> None:
    """Every forked worker ends by `os._exit`, which runs no exit handler."""
    wrap(os, "_exit", functools.partial(_finishing_first, finish))


def _finishing_first(finish: Callable[[], object], leave: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
    @functools.wraps(leave)
    def finish_and_leave(status: int) -> NoReturn:
        try:
            finish()
        finally:
            leave(status)

    # Pickle finds a function by its module and name, and `posix` still has the original.
    finish_and_leave.__module__ = "os"
    return finish_and_leave
