"""Views of SciPy's sparse arrays and matrices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorsan._views.numpy_arrays import adapt_array
from tensorsan._views.piece import HasKernel, Index, Part, Whole, pieces_of


def adapt(sparse: Any, has_kernel: HasKernel) -> Whole:
    if not (sparse.format in ("csr", "csc", "coo") and sparse.has_canonical_format):
        # Entries at one index are not values until they are summed, and their sum may overflow.
        sparse = sparse.tocoo(copy=True)
        with np.errstate(all="ignore"):
            sparse.sum_duplicates()
    values = sparse.data[: sparse.nnz]

    def place(first_stored: Index) -> Index:
        # Storage by columns is not in row-major order, so every bad value is a candidate.
        stored = np.append(np.flatnonzero(~np.isfinite(values)), first_stored)
        entries = sparse.tocoo()
        axes = entries.coords if hasattr(entries, "coords") else (entries.row, entries.col)
        places = np.array([axis[stored] for axis in axes])
        return tuple(places[:, np.lexsort(places[::-1])[0]].tolist())

    (piece,) = pieces_of(adapt_array(values))
    shape = tuple(map(int, sparse.shape))
    return Whole((Part(piece, place),), shape, "sparse", math.prod(shape) - len(values))
