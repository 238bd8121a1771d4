"""The private API of PyTorch that training health uses. tests/health/test_sampling.py fails when PyTorch moves one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def gradient_dtype(node: Any, slot: int) -> Any:
    """That of the gradient which a node of the backward pass takes."""
    return node._input_metadata[slot].dtype


def is_compiling_backward() -> bool:
    """A hook would then become part of the compiled graph."""
    compiled = vars(torch).get("_dynamo") and getattr(torch._dynamo, "compiled_autograd", None)
    return bool(compiled and compiled.compiled_autograd_enabled)


def largest_magnitudes(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), math.inf)


def sparse_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of the rows, which may repeat, and their values."""
    return gradient._indices()[0], gradient._values()


def no_autocast() -> Any:
    return torch._C._DisableAutocast()
