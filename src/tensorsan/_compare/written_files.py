"""Reads the numbers in the files that a run has written, before the next run overwrites them."""

from __future__ import annotations

import os
import re
import zlib

import ml_dtypes
import numpy as np

from tensorsan._census.sketch import Sketcher
from tensorsan._compare.file_contents import MOST_BYTES, contents_of
from tensorsan._trace.results import Array, Written, WrittenArray

_HEAD = 4096
_NO_RESULT = re.compile(
    r"^/(dev|proc|sys)/|(^|/)(\.?cache|__pycache__|\.triton|\.nv|\.cupy|torchinductor[^/]*|tensorsan-[^/]*)/"
    r"|\.(pyc?|cpp|so|lock|distcp|safetensors|onnx|onnx.data|pt2)$"
)
"""Caches and code, and the files of tensors, which were compared as they were saved."""
_OF_TENSORS = re.compile(rb"/data\.pkl|torch\._utils|protocol_version")
"""In PyTorch's files and pickles, whatever their names."""


def read_written(starts: dict[str, int]) -> list[Written]:
    """`starts` has the path of each file, and where the run's own part of it begins."""
    found, here = [], os.path.join(os.getcwd(), "")
    for path, start in starts.items():
        if _NO_RESULT.search(name := path.removeprefix(here)):
            continue
        try:
            with open(path, "rb") as file:
                file.seek(start)
                head = file.read(_HEAD)
                if b"\0" in head and _OF_TENSORS.search(head):
                    continue
                data = head + file.read(MOST_BYTES)
        except OSError:  # the run has removed it
            continue
        contents, sketcher = contents_of(data), Sketcher()
        arrays = tuple(_sketched(each, sketcher, contents.are_samples) for each in contents.arrays if each.size)
        found.append(Written(name, contents.text, arrays, zlib.crc32(contents.rest)))
    return found


def _sketched(array: Array, sketcher: Sketcher, are_samples: bool) -> WrittenArray:
    dtype = np.complex128 if array.dtype.kind == "c" else np.float32 if array.dtype == np.float32 else np.float64
    values = np.ascontiguousarray(array, dtype).view(np.finfo(dtype).dtype)
    if re.search("float|complex", array.dtype.name):
        epsilon = float(ml_dtypes.finfo(array.dtype).eps)  # type: ignore[no-untyped-call]
    else:  # a sample may round the other way
        epsilon = 1 / max(8 * float(np.sqrt(np.square(values).mean())), 1) if are_samples else 0.0
    sketch = sketcher.get(sketcher.add(values))
    return WrittenArray((array.size, int(sketch["skipped"])), epsilon, sketch["sums"].copy())
