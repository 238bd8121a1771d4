"""Reads `[tool.tensorsan]` from the project's pyproject.toml."""

from __future__ import annotations

import functools
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path

from tensorsan._errors import TensorsanError

FILE = "pyproject.toml"
_EXAMPLE = 'ignore = ["train.py:21", "encoder.block.*"]'


class SettingsError(TensorsanError):
    """The project's settings are malformed, or cannot be read."""


@dataclass(frozen=True)
class Project:
    folder: str
    """Where its pyproject.toml is, or would be."""
    ignore: tuple[str, ...] = ()

    @property
    def file(self) -> str:
        return os.path.join(self.folder, FILE)


def find(start: Path | None = None) -> Project | None:
    """Search from `start`, or the working folder, upwards. None if the working folder has been deleted.

    The nearest pyproject.toml with the table wins. If none has it, the nearest one marks the project's folder.
    """
    try:
        start = start or Path.cwd()
    except FileNotFoundError:
        return None
    files = [file for folder in (start, *start.parents) if os.path.isfile(file := os.path.join(folder, FILE))]
    for file in files:
        try:
            ignore = _ignore_list(Path(file).read_bytes())
        except OSError as error:
            raise SettingsError(f"cannot read {file}: {error.strerror}") from error
        except ValueError as error:
            raise SettingsError(f"{file}: {error}") from None
        if ignore is not None:
            return Project(os.path.dirname(file), ignore)
    return Project(os.path.dirname(files[0]) if files else str(start))


@functools.lru_cache(maxsize=16)
def _ignore_list(content: bytes) -> tuple[str, ...] | None:
    """None if the file has no table for tensorsan."""
    # A file that never names tensorsan may be as broken as it likes. The zeros are those of UTF-16.
    if b"tensorsan" not in content.replace(b"\0", b"").lower():
        return None
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not valid TOML: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid TOML: {error}") from None
    tools = document.get("tool")
    for prefix, parent in (("", document), ("tool.", tools), ("tools.", document.get("tools"))):
        for name in parent if isinstance(parent, dict) else ():
            if name.lower() == "tensorsan" and prefix + name != "tool.tensorsan":
                raise ValueError(f"[{prefix}{name}] is not read; name the table [tool.tensorsan]")
    if not isinstance(tools, dict) or (table := tools.get("tensorsan")) is None:
        return None
    if not isinstance(table, dict):
        raise ValueError(f"tool.tensorsan is {table!r}; write a table [tool.tensorsan] with {_EXAMPLE}")
    if unknown := [key for key in table if key != "ignore"]:
        raise ValueError(f"[tool.tensorsan] has the unknown key {unknown[0]!r}; its only key is 'ignore'")
    ignore = table.get("ignore", [])
    if not isinstance(ignore, list) or not all(isinstance(entry, str) for entry in ignore):
        raise ValueError(f"[tool.tensorsan] ignore is {ignore!r}; write a list of strings, such as {_EXAMPLE}")
    return tuple(ignore)
