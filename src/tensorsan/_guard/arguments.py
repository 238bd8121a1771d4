"""A step's arguments as a dump saves them: with every number, and with no secret."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsan._report.redaction import Redactor
from tensorsan._report.secrets import REDACTED, is_secret, meaning_of


def without_secrets(leaves: Sequence[tuple[str, Any]]) -> tuple[dict[str, Any], set[str]]:
    """The leaves by their paths, and the texts that were left out because a name marks them as secret."""
    named: set[str] = set()
    before = None
    for path, leaf in leaves:
        names = _names_in(path)
        # A list of words, such as sys.argv, has the name in the leaf before.
        if _is_option(before) and not _is_option(leaf):
            names.append(str(before))
        if names:
            _with_texts(leaf, functools.partial(_note_if_secret, names, named))
        before = leaf
    redactor = Redactor(named)
    redact = functools.cache(lambda text: REDACTED if text in named else redactor.text(text))
    by_path: dict[str, Any] = {}
    for path, leaf in leaves:
        # Two paths may differ only in their secrets.
        shown = redactor.name(path)
        by_path[f"{shown}#{len(by_path)}" if shown in by_path else shown] = _with_texts(leaf, redact)
    return by_path, named


def _is_option(leaf: object) -> bool:
    return isinstance(leaf, str) and bool(re.fullmatch(r"--?[\w.-]+", leaf))


def _names_in(path: str) -> list[str]:
    """The names that speak for the leaf at a path such as config['auth'][0]: its own, and those of its containers."""
    *outer, own = re.findall(r"[A-Za-z_][\w -]*", path) or [""]
    # A list named `token` is a batch of words, so there the value has to look like a key.
    if re.search(r"\btoken'?\]?\[\d+\]$", path):
        own = "key"
    return [name for name in outer if meaning_of(name) == "password"] + ([own] if meaning_of(own) else [])


def _note_if_secret(names: list[str], found: set[str], text: str) -> str:
    if any(is_secret(name, text) for name in names):
        found.add(text)
    return text


def _with_texts(leaf: Any, change: Callable[[str], str]) -> Any:
    """The leaf with each text in it changed."""
    if isinstance(leaf, np.ndarray | np.generic):
        if leaf.dtype.kind not in "US":
            return leaf
        return np.array(_with_texts(leaf.tolist(), change), leaf.dtype.kind).reshape(leaf.shape)
    if isinstance(leaf, str):
        return change(leaf)
    if isinstance(leaf, bytes):
        # Bytes that are no text, such as an encoded image, are data.
        return leaf if b"\0" in leaf else os.fsencode(change(os.fsdecode(leaf)))
    return [_with_texts(each, change) for each in leaf] if isinstance(leaf, list) else leaf
