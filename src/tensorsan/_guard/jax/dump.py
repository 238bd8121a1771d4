"""What JAX adds to a dump: the step's arguments, and their types. docs/jax-guard.md gives the format."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tensorsan._frontends.jax.leaves import is_deleted, leaves_in, named_arguments
from tensorsan._guard import dumps
from tensorsan._guard.arguments import without_secrets
from tensorsan._guard.jax.call import StepCall

_USER_DEFINED = 2
"""`isbuiltin` of ml_dtypes' types."""


def save_arguments(call: StepCall, folder: Path) -> set[str]:
    named = named_arguments(call.step.function, *call.arguments())
    leaves, secrets = without_secrets([leaf for name, argument in named.items() for leaf in leaves_in(argument, name)])
    types = {}
    # `np.savez` takes the names as keywords, and so none such as `file`.
    with dumps.create(folder / "arguments.npz") as file, zipfile.ZipFile(file, "w") as archive:
        for path, leaf in leaves.items():
            if not is_deleted(leaf) and not (array := _storable(leaf)).dtype.hasobject:
                types[path] = str(leaf.dtype) if hasattr(leaf, "dtype") else type(leaf).__name__
                with archive.open(f"{path}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    dumps.write_text(folder / "arguments.json", json.dumps(types, indent=2) + "\n")
    return secrets


def _storable(leaf: Any) -> np.ndarray[Any, Any]:
    leaf = leaf[...] if isinstance(leaf, jax.Ref) else leaf
    is_key = isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    # NumPy's files cannot name bfloat16 or a float8, and float32 holds each of their values.
    return array.astype(np.float32) if array.dtype.isbuiltin == _USER_DEFINED else array
