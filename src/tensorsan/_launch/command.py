"""From the words after `tensorsan run` to the command to start."""

import os
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder

from tensorsan._errors import TensorsanError
from tensorsan._imports import is_installed

_SCRIPT_ENDINGS = (".py", ".pyc", ".pyw", ".pyz")


class LaunchError(TensorsanError):
    """The program cannot be started."""


def resolve_command(words: Sequence[str], *, module: bool) -> list[str]:
    if not words:
        raise LaunchError(
            "nothing to run: give a script, -m and a module, or a command, as in `tensorsan run train.py`"
        )
    target = words[0]
    if module:
        package = target.partition(".")[0]
        if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or is_installed(package)):
            raise LaunchError(f"cannot run -m {target}: {sys.executable} has no module named {package!r}")
        return [sys.executable, "-m", *words]
    if target.endswith(_SCRIPT_ENDINGS) and os.path.exists(target):
        return [sys.executable, *words]
    if shutil.which(target):
        return list(words)
    if os.path.isfile(os.path.join(target, "__main__.py")):
        return [sys.executable, *words]
    raise LaunchError(f"cannot run {target}: {_why_not(target)}")


def _why_not(target: str) -> str:
    if os.path.isdir(target):
        return "it is a folder with no __main__.py"
    if os.path.exists(target):
        return "it is neither a .py file nor a command; put its interpreter in front of it"
    if target.endswith(_SCRIPT_ENDINGS) or os.sep in target:
        return "no such file"
    if "=" in target:
        return "set variables in front of `tensorsan`, not after it"
    return "no such file or command"
