"""How tensorsan is being used: by its command, by its API or in a notebook. Advice is worded to suit."""

from __future__ import annotations

import contextlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# The launcher sets it for each process of a program (`VARIABLE` in _launch/mailbox.py).
_LAUNCHED = "_TENSORSAN_RUN_FOLDER"
_CELL = "Cell In["
_is_command = False


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    global _is_command
    _is_command = True
    try:
        yield
    finally:
        _is_command = False


def has_flags() -> bool:
    """Whether the user typed a tensorsan command, and so can add a flag to it."""
    return _is_command or _LAUNCHED in os.environ


def shell() -> Any:
    """The running IPython, if there is one."""
    get = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get and get()


def option(name: str, value: str | None = None) -> str:
    """Such as `--sync` or `sync=True`, and `--against eager` or `against="eager"`."""
    if has_flags():
        return f"--{name} {value}" if value else f"--{name}"
    if name == "eager":
        return 'torch.compiler.set_stance("force_eager")'
    return f'{name}="{value}"' if value else f"{name}=True"


def tracer(switch: str = "") -> str:
    """What traces unchanged code, in backticks: `tensorsan run --sync`, or `%%tensorsan sync=True` in a notebook."""
    if shell():
        return f"`%%tensorsan {switch}=True`" if switch else "`%%tensorsan`"
    return f"`tensorsan run --{switch}`" if switch else "`tensorsan run`"


def under_tracer() -> str:
    """What follows "run"."""
    return f"the {'cell' if shell() else 'program'} under {tracer()}"


def source_name(file: str) -> str:
    """A code object's file, or its cell, as in `Cell In[3]`. IPython names a cell's code after a temporary file."""
    running = shell()
    return " ".join((running and running.compile.format_code_name(file)) or (file,))


def is_cell(name: str) -> bool:
    return name.startswith(_CELL)
