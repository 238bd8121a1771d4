"""Gets the arrays and the text out of a file that a program has written, with that format's own library."""

from __future__ import annotations

import contextlib
import gzip
import importlib
import io
import pickle
import re
import sqlite3
import warnings
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np

from tensorsan._trace.results import Array

MOST_BYTES = 1 << 30
_MOST_TEXT = 8 << 20
_FRACTION = re.compile(r"-?\d+\.\d+(e[-+]?\d+)?")


class Contents(NamedTuple):
    arrays: tuple[Array, ...] = ()
    text: str = ""
    rest: bytes = b""
    """What could be read as neither."""
    are_samples: bool = False
    """Whether its integers are rounded from real numbers, as pixels are."""


def contents_of(data: bytes) -> Contents:
    for start, read in _FORMATS.items():
        if re.match(start, data, re.DOTALL):
            # It may only start like that format, or the library may be missing.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                return read(data)
    if b"\0" in data[:_MOST_TEXT]:
        return Contents(rest=data)
    return Contents(text=data[:_MOST_TEXT].decode(errors="replace"), rest=data[_MOST_TEXT:])


class _Inert(list[Any]):
    """Stands for any class or function in a pickle, and keeps what it is given."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        made = super().__new__(cls)
        made.extend((args, kwargs))
        return made

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.append(value)


class _NumpyUnpickler(pickle.Unpickler):
    """Runs none of the program's code."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        is_numpys = package == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")
        if is_numpys or (package == "ml_dtypes" and name.startswith(("bfloat", "float"))):
            return super().find_class(module, name)
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 holds bytes
            return lambda text, _: text.encode("latin1")
        if package == "torch" and name.startswith(("_rebuild", "_load_from_bytes")):
            return self.persistent_load
        return _array_of_jax if (package, name) == ("jax", "_reconstruct_array") else _Inert

    def persistent_load(self, *_: object) -> None:
        """PyTorch's tensors were compared as they were saved."""


def _array_of_jax(reconstruct: Callable[..., Any], args: tuple[Any, ...], state: object, _: object) -> Any:
    array = reconstruct(*args)
    array.__setstate__(state)
    return array


def _of_tree(tree: object) -> Contents:
    arrays, numbers, rest, waiting = [], [], [], [tree]
    seen: dict[int, object] = {}
    while waiting:
        each = waiting.pop()
        if isinstance(each, int | float | np.number) or (isinstance(each, str) and _FRACTION.fullmatch(each)):
            numbers.append(each)
        elif isinstance(each, bytes):
            rest.append(each)
        elif id(each) in seen:
            continue
        elif isinstance(each, dict | list | tuple):
            waiting += reversed([each[key] for key in sorted(each, key=str)] if isinstance(each, dict) else each)
        elif isinstance(each, np.ndarray) and (each.dtype.names or each.dtype.hasobject):
            waiting += [each[name] for name in each.dtype.names] if each.dtype.names else each.ravel().tolist()
        elif isinstance(each, np.ndarray) and each.dtype.type is np.void:
            rest.append(each.tobytes())
        elif isinstance(each, np.ndarray) and each.dtype.kind in "biufcV":
            arrays.append(each)
        seen[id(each)] = each
    # As text, each number is judged by itself, so a large count does not hide a small loss.
    return Contents(tuple(arrays), "\n".join(map(str, numbers))[:_MOST_TEXT], b"".join(rest))


def _zip(data: bytes) -> Contents:
    """The other members of a zip file come as bytes, without the times in its headers."""
    return _of_tree(dict(np.load(io.BytesIO(data))))


def _all_in(data: bytes, load: Callable[[io.BytesIO], object]) -> Contents:
    """A loop may save one object after another to the same file."""
    file, objects = io.BytesIO(data), []
    while file.tell() < len(data):
        objects.append(load(file))
    return _of_tree(objects)


def beside_tensors(path: str) -> Contents:
    """The arrays and fractions in a file of `torch.save`. Its integers are mostly sizes and settings."""
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        name = next(each for each in archive.namelist() if each.endswith("/data.pkl"))
        contents = _pickle(archive.read(name))
        fractions = (each for each in contents.text.splitlines() if not each.lstrip("-").isalnum())
        return Contents(contents.arrays, "\n".join(fractions))
    return Contents()


def _msgpack(data: bytes) -> Contents:
    def array_of_flax(code: int, packed: bytes) -> Array:
        shape, dtype, values = msgpack.unpackb(packed)
        return np.frombuffer(values, dtype).reshape(shape)

    return _of_tree(msgpack.unpackb(data, ext_hook=array_of_flax, strict_map_key=False))


def _pickle(data: bytes) -> Contents:
    return _all_in(data, lambda file: _NumpyUnpickler(file).load())


def _gzip(data: bytes) -> Contents:
    return contents_of(gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_BYTES))


def _hdf5(data: bytes) -> Contents:
    h5py = importlib.import_module("h5py")
    with h5py.File(io.BytesIO(data)) as file:
        items = [file]
        file.visititems(lambda _, item: items.append(item))
        leaves = [each[()] for each in items if isinstance(each, h5py.Dataset)]
        return _of_tree(leaves + [value for each in items for value in each.attrs.values()])


def _arrow(data: bytes) -> Contents:
    reader = importlib.import_module("pyarrow.parquet" if data.startswith(b"PAR1") else "pyarrow.feather")
    columns = [each.combine_chunks() for each in reader.read_table(io.BytesIO(data)).columns]
    leaves = []
    while columns:
        column = columns.pop(0)
        if not column.type.num_fields:
            leaves.append(column.to_numpy(zero_copy_only=False))
        else:  # a struct gives its fields, and a list its items
            columns += inner if isinstance(inner := column.flatten(), list) else [inner]
    return _of_tree(leaves)


def _sqlite(data: bytes) -> Contents:
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        # These two bytes mark a write-ahead log, which a database in memory cannot have.
        database.deserialize(data[:18] + b"\1\1" + data[20:])
        dump = "\n".join(database.iterdump()).replace(",", ", ")
    return contents_of(dump.encode())._replace(rest="".join(re.findall(r"X'\w+'", dump)).encode())


def _image(data: bytes) -> Contents:
    image = importlib.import_module("PIL.Image").open(io.BytesIO(data))
    frames = importlib.import_module("PIL.ImageSequence").Iterator(image)
    pixels = (each.convert("RGBA") if each.mode == "P" else each for each in frames)
    return Contents(tuple(map(np.asarray, pixels)), are_samples=True)


def _safetensors(data: bytes) -> Contents:
    return _of_tree(importlib.import_module("safetensors.numpy").load(data))


def _sound(data: bytes) -> Contents:
    return Contents((importlib.import_module("scipy.io.wavfile").read(io.BytesIO(data))[1],), are_samples=True)


def _matlab(data: bytes) -> Contents:
    return _of_tree(importlib.import_module("scipy.io").loadmat(io.BytesIO(data)) | {"__header__": None})  # a date


_FORMATS: dict[bytes, Callable[[bytes], Contents]] = {
    rb'....\x00{4}\{"': _safetensors,
    rb"\x93NUMPY": lambda data: _all_in(data, np.load),
    rb"PK": _zip,
    rb"\x80": _pickle,
    rb"[\x81-\x8f\xde]": _msgpack,
    rb"\x1f\x8b": _gzip,
    rb"\x89HDF": _hdf5,
    rb"PAR1|ARROW1": _arrow,
    rb"SQLite format 3": _sqlite,
    rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\x00|MM\x00\*|RIFF....WEBP|BM": _image,
    rb"RIFF....WAVE": _sound,
    rb"MATLAB 5": _matlab,
}
"""By the bytes that each starts with."""
