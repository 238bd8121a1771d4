"""What a file's name says: whether it had to be a checkpoint, which shard it is, and whether it stays in its folder."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from tensorsan._files.errors import UnreadableError

# A reader is chosen by content. The name only helps to decide whether a file that no reader takes is worth an error.
_COMPRESSED = "gz|bz2|xz|lzma|zst|lz4|z"
_WEIGHTS = re.compile(
    r"\.(safetensors|sft|bin|pt|pt2|pth|ckpt|pkl|pickle|distcp|gguf|ggml|npy|npz|onnx|onnx_data|h5|hdf5|keras|index\.json"
    r"|msgpack|tflite|pb|ot|nemo|engine|plan|mlmodel|pdparams|pte|storage|joblib|ort|ptl|caffemodel|params|t7"
    r"|eqx|flax|weights|tar|tgz|tbz2?|txz|zip|data-\d+-of-\d+)"
    rf"(\.(data|{_COMPRESSED}|tmp|part|incomplete|crdownload|best|last|bak|\d+))*$"
)
_TEXT = re.compile(
    r"((^|/)(readme|licen[cs]e|notice|latest)[^/.]*|(?<!\.index)\.json"
    r"|\.(md|rst|txt|jsonl|ya?ml|toml|cfg|ini|py|ipynb|sh|log|out|err|csv|tsv|html|xml|jinja|tiktoken|bpe|svg|lock))"
    rf"(\.\d+)?(\.({_COMPRESSED}))?$"
)
# These have no signature that tells them from raw numbers.
_BINARY = re.compile(
    r"(^|/)(events\.out\.[^/]*|[^/]*(tokenizer|spiece|sentencepiece|vocab|merges)[^/]*\.(model(\.v\d+)?|bin|pb|pkl)"
    r"|(fingerprint|keras_metadata)\.pb|(printersettings|vbaproject|oleobject)\d*\.bin)$"
    r"|\.(arrow|tfrecords?(-\d+-of-\d+)?|spm|mp3|tga|ppm|pgm|xplane\.pb|prof|pstats|nsys-rep|ncu-rep|db-wal|db-shm)$"
)
_OTHERS = re.compile(r"(^|/)\.[^/]*$|\.(pyc|parquet|png|jpe?g|gif|webp|bmp|tiff?|pdf|wav|flac|ogg|mp4|webm|wandb)$")
_TOOLS_FOLDER = re.compile(
    r"__pycache__|node_modules"
    r"|\.(git|hg|svn|dvc|cache|\w+_cache|locks|no_exist|ipynb_checkpoints|v?env|conda|pixi|tox|nox|idea"
    r"|vscode[\w-]*|aim|neptune|snapshots?|zfs|Trash[\w-]*)"
)
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"
_SHARD = re.compile(r"(.*-)(\d{5,6})(-of-(\d{5,6})\.[a-z]+)")
_MOST_SHARDS = 100_000


def is_companion(path: str) -> bool:
    """A README, a tokenizer, or something else that often lies beside weights."""
    return is_text(path) or is_binary_companion(path) or bool(_OTHERS.search(path.lower()))


def is_text(path: str) -> bool:
    return bool(_TEXT.search(path.lower()))


def is_binary_companion(path: str) -> bool:
    return bool(_BINARY.search(path.lower()))


def is_tools_folder(name: str) -> bool:
    """Where git, a cache or a file system keeps its own data, and copies of the user's."""
    return bool(_TOOLS_FOLDER.fullmatch(name))


def is_installed(folder: str) -> bool:
    """Whether it is what Python put into a virtual environment, which may have any name and the user's files too."""
    parent, name = os.path.split(folder)
    return name in ("bin", "lib", "lib64", "include", "share") and os.path.isfile(os.path.join(parent, "pyvenv.cfg"))


def is_blob_store(folder: str) -> bool:
    """A hub's cache holds each file twice, and only its snapshots have the names."""
    parent, name = os.path.split(folder)
    signs = os.path.join(parent, "snapshots"), os.path.join(folder, _SHARED_BLOBS_MARKER)
    return name == "blobs" and any(map(os.path.exists, signs))


def promises_weights(path: str) -> bool:
    return bool(_WEIGHTS.search(path.lower())) and not is_companion(path)


def shard_set(path: str) -> str | None:
    """A key that is the same for all the shards of one checkpoint."""
    return match[1] + match[3] if (match := _SHARD.fullmatch(path)) else None


def sibling_shards(path: str, exists: Callable[[str], bool] = os.path.lexists) -> list[str]:
    """For `model-00002-of-00003.gguf`, all three. Some writers number from 0, so a set that has a 0th ends early."""
    match = _SHARD.fullmatch(path)
    if not match or int(match[4]) > _MOST_SHARDS:
        return []
    paths = [f"{match[1]}{number:0{len(match[2])}}{match[3]}" for number in range(int(match[4]) + 1)]
    return paths[:-1] if exists(paths[0]) else paths[1:]


def beside(owner: str, name: object, *, raw: bool = False) -> str:
    """Return the path of a file that `owner` names, which must be in its folder or below.

    The file itself may be a link, as in a hub's cache. If its bytes are taken `raw`, with no header to show that they
    are tensors, the link must stay in the folder or lead to where the owner's own link does.
    """
    if not isinstance(name, str) or not name or "\0" in name:
        raise UnreadableError("damaged: it names a file with something that is no file name")
    steps = re.split(r"[/\\]", name)
    folder = os.path.dirname(owner)
    path = os.path.normpath(os.path.join(folder, *steps))
    escapes = not steps[0] or ".." in steps or re.fullmatch("[A-Za-z]:", steps[0])
    real = os.path.realpath(path if raw else os.path.dirname(path))
    if escapes or not (is_below(real, os.path.realpath(folder)) or (raw and _is_cached_with(owner, real))):
        raise UnreadableError(f"it names {name[:300]!r}, which is outside its folder")
    return path


def _is_cached_with(owner: str, real: str) -> bool:
    """A snapshot links to its repository's blobs, which may link on to a store that all repositories share."""
    if not os.path.islink(owner):
        return False
    blobs = os.path.realpath(os.path.join(os.path.dirname(owner), os.path.dirname(os.readlink(owner))))
    shared = os.path.join(os.path.dirname(os.path.dirname(blobs)), "blobs")
    in_shared = os.path.isfile(os.path.join(shared, _SHARED_BLOBS_MARKER)) and is_below(real, os.path.realpath(shared))
    return in_shared or os.path.dirname(real) in (blobs, os.path.dirname(os.path.realpath(owner)))


def in_number_order(name: str) -> list[str | int]:
    """A key that sorts checkpoint-500 before checkpoint-1000."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", name))]


def is_below(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))
