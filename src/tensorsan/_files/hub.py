"""Brings a Hugging Face repository into the hub's own cache."""

from __future__ import annotations

import glob
import os
import re
from typing import Any, NamedTuple

from tensorsan._files.errors import UnreadableError, require

# The first release that tells which files a cached repository should have.
_LOWEST_VERSION = "1.23"
_FORM = "a hub address is hf://owner/name, with an optional @revision and then a /path"
_UNLISTED = "the hub is out of reach, and the cache may hold only some of the files; scan it again when online"


class Snapshot(NamedTuple):
    folder: str
    address: str
    """That of the folder."""
    paths: list[str]
    """What was asked for."""
    gap: str | None
    """Why the paths may lack files that the repository has."""


def download(address: str) -> Snapshot:
    hub = require("huggingface_hub", "hub")
    if not hasattr(hub, "get_cached_repo_tree"):
        raise UnreadableError(
            f"reading it needs huggingface_hub {_LOWEST_VERSION} or later, not {hub.__version__}: "
            "pip install --upgrade huggingface_hub"
        )
    address = address.rstrip("/")
    uri = _parse(hub, address)
    inner = uri.path_in_repo
    root = address.removesuffix(f"/{inner}") if inner else address
    repository = {"repo_id": uri.id, "repo_type": uri.type, "revision": uri.revision}
    # What a file names lies in its folder, but only a download can tell which files those are.
    patterns = [inner, f"{inner}/*", *_needed_by(inner)] if inner else None
    try:
        folder = str(hub.snapshot_download(**repository, allow_patterns=patterns))
        # A file's reader finds out by itself if a shard or its external data is missing.
        is_whole = os.path.isfile(os.path.join(folder, inner)) or _is_listed(hub, repository)
        gap = None if is_whole else _UNLISTED
    except hub.errors.IncompleteSnapshotError as error:
        folder, gap = str(error.snapshot_path), f"the hub is out of reach, and the cache lacks files ({_text(error)})"
    except Exception as error:
        raise UnreadableError(f"it could not be downloaded ({type(error).__name__}: {_text(error)})") from None
    paths = sorted(glob.glob(os.path.join(glob.escape(folder), inner))) if inner else [folder]
    if not paths:
        raise UnreadableError(gap or f"{root} has no {inner}")
    return Snapshot(folder, root, paths, gap)


def _parse(hub: Any, address: str) -> Any:
    try:
        uri = hub.parse_hf_uri(address)
    except ValueError as error:
        raise UnreadableError(f"{_FORM} ({_text(error)})") from None
    if ".." in f"{uri.revision}/{uri.path_in_repo}".split("/"):
        raise UnreadableError(_FORM)
    if uri.is_bucket:
        raise UnreadableError(
            "a bucket has no place in the hub's cache; fetch it with `hf buckets sync`, and scan that"
        )
    return uri


def _is_listed(hub: Any, repository: dict[str, Any]) -> bool:
    """Offline, snapshot_download checks the cache against its list of files. With no list, it returns what is there."""
    try:
        hub.get_cached_repo_tree(**repository)
    except hub.errors.CachedRepoTreeNotFoundError:
        return False
    return True


def _text(error: Exception) -> str:
    return " ".join(str(error).split())[:400]


def _needed_by(path: str) -> list[str]:
    """Patterns for the usual names of a file's shards and external data."""
    if path.endswith(".index.json"):
        stem, ending = os.path.splitext(path.removesuffix(".index.json"))
        return [f"{stem}*{ending}"]
    if path.endswith(".gguf"):
        return [re.sub(r"-\d+(-of-\d+\.gguf)$", r"-*\1", path)]
    return [f"{path}?data*"]
