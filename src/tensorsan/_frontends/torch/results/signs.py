"""Gives a factorization and its shadows the same signs. Each vector's sign, or phase, is free to differ."""

from __future__ import annotations

from typing import Any

from torch import Tensor

# The position of the result that has the vectors in its columns, and of the one whose rows make up for their signs.
_FACTORS = {"_linalg_svd": (0, 2), "_linalg_eigh": (1, None), "linalg_eig": (1, None), "linalg_qr": (0, 1)}


def align(op: str, results: list[Any], model: list[Any]) -> None:
    """Change `results` in place, to the signs that `model` has."""
    if op not in _FACTORS:
        return
    columns, rows = _FACTORS[op]
    vectors: Tensor = results[columns]
    if vectors.numel():
        signs = (vectors.conj() * model[columns].to(vectors)).sum(-2, keepdim=True).sgn()
        vectors *= (signs := signs + (signs == 0))
        if rows is not None:
            count = min(signs.shape[-1], results[rows].shape[-2])
            results[rows][..., :count, :] *= signs.mH[..., :count, :]
