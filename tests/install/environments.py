"""New virtual environments outside the checkout, as a user makes them."""

import os
import sys
import tomllib
from pathlib import Path

from commands import call

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def succeed(*command, cwd):
    done = call(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr


def oldest(requirement):
    """`rich>=13` becomes `rich==13.0.*`."""
    name, bound = requirement.split(">=")
    return f"{name}=={bound if '.' in bound else f'{bound}.0'}.*"


class Environment:
    def __init__(self, folder, python, requirements):
        self._bin = folder / "bin"
        succeed(python, "-m", "venv", "--without-pip", folder, cwd=folder)
        pip = sys.executable, "-m", "pip", "--python", self._bin / "python"
        succeed(*pip, "install", "--no-compile", *requirements, cwd=folder)

    def call(self, program, *arguments, cwd):
        path = f"{self._bin}{os.pathsep}{os.environ['PATH']}"
        return call(self._bin / program, *arguments, cwd=cwd, PATH=path, PYTHONPATH="", PYTHONDONTWRITEBYTECODE="")
