"""Which files an output may replace: none but an empty one, or an earlier output of its own kind."""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tensorsan._report.atomic import is_stream, write_atomically

_HEAD_BYTES = 1 << 16
_LARGEST_PARSED = 1 << 26
_JSON_START = re.compile(rb'\{\s*"schema": ?\d+,\s*("verdict": ?"\w+",\s*"program_status":|"statuses": ?\[)')
_PAGE_START = re.compile(
    r'<!doctype html>\s.*?http-equiv="Content-Security-Policy".*? · tensorsan</title>'.encode(), re.DOTALL
)


class Kind(NamedTuple):
    name: str
    recognises: Callable[[Path], bool]
    """Whether tensorsan wrote this file. It goes by the content, never by the name."""


def write_output(path: Path, text: str, kind: Kind) -> None:
    ensure_replaceable(path, kind)
    write_atomically(path, text)


def ensure_replaceable(path: Path, kind: Kind) -> None:
    """Raise FileExistsError if writing to `path` would cost the user something."""
    if path.is_block_device() or (has_content(path) and not kind.recognises(path)):
        raise FileExistsError(errno.EEXIST, f"it exists, and is not {kind.name}; name another file, or remove it")


def has_content(path: Path) -> bool:
    return path.is_file() and not is_stream(path) and path.stat().st_size > 0


def is_same_file(one: str | Path, other: str | Path) -> bool:
    """Also through links, and for a file that is yet to be made."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _is_json_output(path: Path) -> bool:
    if _JSON_START.match(head := _head(path)):
        return True
    # Another tool may have sorted its keys or changed its encoding.
    if b"{" not in head[:8] or path.stat().st_size > _LARGEST_PARSED:
        return False
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    keys = set(data) if isinstance(data, dict) else set()
    return keys == {"schema", "statuses"} or keys >= {"schema", "verdict", "findings", "unchecked"}


JSON = Kind("a JSON report of tensorsan's", _is_json_output)
PAGE = Kind("a page of tensorsan's", lambda path: bool(_PAGE_START.match(_head(path))))
