"""Gives a factorization and its shadows the same signs, phases and order, in which they are free to differ."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# The position of the result that has the vectors in its columns, and of the one whose rows make up for their signs.
_FACTORS = {"_linalg_svd": (0, 2), "_linalg_eigh": (1, None), "linalg_eig": (1, None), "linalg_qr": (0, 1)}
_UNORDERED = "linalg_eig", "linalg_eigvals", "_linalg_eigvals"


def align(op: str, results: list[Any], model: list[Any]) -> None:
    """Change `results` in place, to the signs and the order that `model` has."""
    if op in _UNORDERED and results[0].numel():
        order = _order_of(results[0], model[0].to(results[0]))
        results[0].copy_(results[0].gather(-1, order))
        for each in (each for each in results[1:] if each.numel()):
            each.copy_(each.gather(-1, order.unsqueeze(-2).expand_as(each)))
    if op not in _FACTORS:
        return
    columns, rows = _FACTORS[op]
    vectors: Tensor = results[columns]
    if vectors.numel():
        # Ops that run beneath a dispatch mode ignore the flag that `conj` sets.
        signs = (vectors.conj_physical() * model[columns].to(vectors)).sum(-2, keepdim=True).sgn()
        vectors *= (signs := signs + (signs == 0))
        if rows is not None:
            count = min(signs.shape[-1], results[rows].shape[-2])
            results[rows][..., :count, :] *= signs.conj_physical().mT[..., :count, :]


def _order_of(eigenvalues: Tensor, model: Tensor) -> Tensor:
    """For each of the model's eigenvalues, the position of the nearest that is not taken yet."""
    distances = (model.unsqueeze(-1) - eigenvalues.unsqueeze(-2)).abs().nan_to_num()
    taken, order = torch.zeros_like(distances[..., 0, :]), list[Tensor]()
    for row in distances.unbind(-2):
        order.append((row + taken).argmin(-1, keepdim=True))
        taken.scatter_(-1, order[-1], torch.inf)
    return torch.cat(order, -1)
