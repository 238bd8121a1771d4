"""Reads the numbers in the files that a run has written, before the next run overwrites them."""

from __future__ import annotations

import io
import os
import pickle
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensorsan._census.sketch import Sketcher
from tensorsan._trace.results import Array, Written, WrittenArray
from tensorsan._views.pytrees import flatten

_HEAD, _MOST_TEXT, _MOST_BYTES = 4096, 8 << 20, 1 << 30
_NO_RESULT = re.compile(
    r"(^|/)(\.?cache|__pycache__|\.triton|torchinductor[^/]*|tensorsan-[^/]*)/"
    r"|\.(pyc?|cpp|so|lock|distcp|safetensors|onnx)$"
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
                data = head + file.read(_MOST_BYTES)
        except OSError:  # the run has removed it
            continue
        arrays = tuple(_sketched(_arrays_in(data)))
        is_text = not arrays and b"\0" not in data[:_MOST_TEXT]
        text = data[:_MOST_TEXT].decode(errors="replace") if is_text else ""
        rest = data[_MOST_TEXT:] if is_text else b"" if arrays else data
        found.append(Written(name, text, arrays, zlib.crc32(rest)))
    return found


class _NumpyUnpickler(pickle.Unpickler):
    """Runs none of the program's code."""

    def find_class(self, module: str, name: str) -> Any:
        is_numpys = module.partition(".")[0] == "numpy"
        if not (is_numpys and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")):
            raise pickle.UnpicklingError(name)
        return super().find_class(module, name)


def _arrays_in(data: bytes) -> list[Array]:
    try:
        if data.startswith((b"\x93NUMPY", b"PK")):
            loaded = np.load(io.BytesIO(data))
            leaves = [loaded] if isinstance(loaded, np.ndarray) else [loaded[name] for name in sorted(loaded)]
        else:
            leaves = flatten([_NumpyUnpickler(io.BytesIO(data)).load()]) if data.startswith(b"\x80") else []
    except Exception:  # it only starts like one of these
        return []
    numbers = np.array([each for each in leaves if isinstance(each, int | float | np.number)])
    return [each for each in (*leaves, numbers) if isinstance(each, np.ndarray) and each.dtype.kind in "biufc"]


def _sketched(arrays: Iterable[Array]) -> Iterator[WrittenArray]:
    sketcher = Sketcher()
    for array in (each for each in arrays if each.size):
        epsilon = float(np.finfo(array.dtype).eps) if array.dtype.kind in "fc" else 0.0
        dtype = np.complex128 if array.dtype.kind == "c" else np.float32 if array.dtype == np.float32 else np.float64
        values = np.ascontiguousarray(array, dtype).view(np.finfo(dtype).dtype)
        sketch = sketcher.get(sketcher.add(values))
        yield WrittenArray((array.size, int(sketch["skipped"])), epsilon, sketch["sums"].copy())
