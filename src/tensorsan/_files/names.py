"""What a file's name says: whether it had to be a checkpoint, which shard it is, and whether it stays in its folder."""

from __future__ import annotations

import os
import re

from tensorsan._files.errors import UnreadableError

# A reader is chosen by content. The name only decides whether a file that no reader takes is worth an error.
_WEIGHTS = re.compile(
    r"\.(safetensors|sft|bin|pt|pt2|pth|ckpt|pkl|pickle|distcp|gguf|ggml|npy|npz|onnx|onnx_data|h5|hdf5|keras|index\.json"
    r"|msgpack|tflite|pb|ot|nemo|engine|plan|mlmodel|pdparams|pte|storage|joblib|ort|ptl|caffemodel|params|t7"
    r"|data-\d+-of-\d+)"
    r"(\.(data|tar|gz|bz2|xz|zst|tmp|part|incomplete|crdownload|best|last|bak|\d+))*$"
)
_COMPANIONS = re.compile(
    r"(^|/)(\.[^/]*|(readme|licen[cs]e|notice|latest|events\.out\.tfevents)[^/.]*|events\.out\.[^/]*"
    r"|[^/]*(tokenizer|spiece|sentencepiece|vocab|merges)[^/]*\.(model(\.v\d+)?|bin|pb|pkl)|(fingerprint|keras_metadata)\.pb)$"
    r"|(?<!\.index)\.json$"
    r"|\.(md|rst|txt|jsonl|ya?ml|toml|cfg|ini|py|pyc|ipynb|sh|log|csv|tsv|parquet|arrow|html|xml|jinja|tiktoken|spm|bpe"
    r"|png|jpe?g|gif|svg|webp|pdf|wav|flac|mp3|mp4|lock)$"
)
_SHARD = re.compile(r"(.*-)(\d{5,6})(-of-(\d{5,6})\.[a-z]+)")
_MOST_SHARDS = 100_000


def is_companion(path: str) -> bool:
    """A README, a tokenizer, or something else that often lies beside weights."""
    return bool(_COMPANIONS.search(path.lower()))


def promises_weights(path: str) -> bool:
    return bool(_WEIGHTS.search(path.lower())) and not is_companion(path)


def sibling_shards(path: str) -> list[str]:
    """For `model-00002-of-00003.gguf`, all three. Some writers number from 0, so a set that has a 0th ends early."""
    match = _SHARD.fullmatch(path)
    if not match or int(match[4]) > _MOST_SHARDS:
        return []
    paths = [f"{match[1]}{number:0{len(match[2])}}{match[3]}" for number in range(int(match[4]) + 1)]
    return paths[:-1] if os.path.lexists(paths[0]) else paths[1:]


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
    in_cache = raw and os.path.islink(owner) and os.path.dirname(real) == os.path.dirname(os.path.realpath(owner))
    if escapes or not (in_cache or is_below(real, os.path.realpath(folder))):
        raise UnreadableError(f"it names {name[:300]!r}, which is outside its folder")
    return path


def in_number_order(name: str) -> list[str | int]:
    """A key that sorts checkpoint-500 before checkpoint-1000."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", name))]


def is_below(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))
