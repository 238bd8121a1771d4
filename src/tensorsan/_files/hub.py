"""Brings a Hugging Face repository into the hub's own cache."""

from __future__ import annotations

import glob
import os
import re

from tensorsan._files.errors import UnreadableError, require

_ADDRESS = re.compile(r"(hf://([^/@]+/[^/@]+)(?:@([^/]+))?)(?:/(.*?))?/?")


def download(address: str) -> tuple[str, str, list[str]]:
    """Return the snapshot's folder, the address of that folder, and the paths that were asked for."""
    match = _ADDRESS.fullmatch(address)
    if not match or ".." in address.split("/"):
        raise UnreadableError("a hub address is hf://owner/name, with an optional @revision and then a /path")
    root, repository, revision, inner = match.groups()
    hub = require("huggingface_hub", "hub")
    # What a file names lies in its folder, but only a download can tell which files those are.
    patterns = [inner, f"{inner}/*", *_needed_by(inner)] if inner else None
    try:
        folder = str(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        raise UnreadableError(f"it could not be downloaded ({type(error).__name__}: {reason})") from None
    paths = sorted(glob.glob(os.path.join(glob.escape(folder), inner))) if inner else [folder]
    if not paths:
        raise UnreadableError(f"{root} has no {inner}")
    return folder, root, paths


def _needed_by(path: str) -> list[str]:
    """Patterns for the usual names of a file's shards and external data."""
    if path.endswith(".index.json"):
        stem, ending = os.path.splitext(path.removesuffix(".index.json"))
        return [f"{stem}*{ending}"]
    if path.endswith(".gguf"):
        return [re.sub(r"-\d+(-of-\d+\.gguf)$", r"-*\1", path)]
    return [f"{path}?data*"]
