"""Reads the numbers in the files that a run has written, before the next run overwrites them."""

from __future__ import annotations

import os
import re
import zlib

import ml_dtypes
import numpy as np

from tensorsan._census.sketch import Sketcher
from tensorsan._compare.file_contents import MOST_BYTES, Contents, beside_tensors, contents_of
from tensorsan._trace.results import Array, Written, WrittenArray

_HEAD = 4096
_NO_RESULT = re.compile(
    r"^/(dev|proc|sys)/|(^|/)(\.?cache|__pycache__|\.triton|\.nv|\.cupy|torchinductor[^/]*|tensorsan-[^/]*)/"
    r"|(^|/)d/[0-9a-f]{32}$|\.(pyc?|cpp|so|lock|ocdbt|distcp|onnx|onnx.data|pt2)$"
)
"""Caches and code, and the files of tensors, such as Orbax's, which were compared as they were saved."""
_OF_TORCH_SAVE = re.compile(rb"\APK.*/data\.pkl|\A.{,64}protocol_version", re.DOTALL)
"""In its files, old and new, whatever their names."""


def read_written(starts: dict[str, int], *, has_saved_tensors: bool = True) -> list[Written]:
    """`starts` has the path of each file, and where the run's own part of it begins.

    If the run saved no tensor, a file of safetensors holds NumPy's arrays.
    """
    found, here = [], os.path.join(os.getcwd(), "")
    for path, start in starts.items():
        if _NO_RESULT.search(name := path.removeprefix(here)) or (has_saved_tensors and name.endswith(".safetensors")):
            continue
        try:
            contents, sketcher = _contents(path, start), Sketcher()
        except OSError:  # the run has removed it
            continue
        arrays = tuple(_sketched(each, sketcher, contents.are_samples) for each in contents.arrays if each.size)
        found.append(Written(name, contents.text, arrays, zlib.crc32(contents.rest)))
    return found


def _contents(path: str, start: int) -> Contents:
    with open(path, "rb") as file:
        file.seek(start)
        head = file.read(_HEAD)
        is_torchs = b"\0" in head and _OF_TORCH_SAVE.search(head)
        return beside_tensors(path) if is_torchs else contents_of(head + file.read(MOST_BYTES))


def _sketched(array: Array, sketcher: Sketcher, are_samples: bool) -> WrittenArray:
    dtype = np.complex128 if array.dtype.kind == "c" else np.float32 if array.dtype == np.float32 else np.float64
    values = np.ascontiguousarray(array, dtype).view(np.finfo(dtype).dtype)
    if re.search("float|complex", array.dtype.name):
        epsilon = float(ml_dtypes.finfo(array.dtype).eps)  # type: ignore[no-untyped-call]
    else:  # a sample may round the other way
        epsilon = 1 / max(8 * float(np.sqrt(np.square(values).mean())), 1) if are_samples else 0.0
    sketch = sketcher.get(sketcher.add(values))
    return WrittenArray((array.size, int(sketch["skipped"])), epsilon, sketch["sums"].copy())
