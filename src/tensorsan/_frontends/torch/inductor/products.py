"""Proves a large matrix product finite from its operands' censuses, so that a GPU need not read it."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsan._frontends.torch.counter import FAR_BELOW_THE_LIMIT
from tensorsan._frontends.torch.dtypes import PROVABLE
from tensorsan._frontends.torch.pending import resolved
from tensorsan._frontends.torch.tensor_values import TensorValue
from tensorsan._trace.bounds import ROUNDING
from tensorsan._trace.values import NAN, NEGINF, POSINF, UNCOUNTED, finite_up_to

KERNELS = "aten.mm", "aten.bmm"
_MOST_TERMS = 2.0**31
"""cuBLAS takes no longer rows."""


def is_provable(product: TensorValue, operands: Sequence[TensorValue]) -> bool:
    """Whether each operand has a census, or one to come, and all have float32's range."""
    for value in (product, *operands):
        known = value.source or value
        if not value.format or value.format.name not in PROVABLE or (known.counted and known.counts == UNCOUNTED):
            return False
    return len(operands) == 2


def settle(product: TensorValue, operands: Sequence[TensorValue]) -> bool:
    """Returns whether the proof holds. If an operand is not finite, the product is taken to be like it."""
    a, b = resolved(operands)
    if a.bad or b.bad:
        kinds, size = a.kinds | b.kinds, product.size
        nan, posinf = size * bool(kinds & NAN), size * (kinds & (NAN | POSINF) == POSINF)
        product.settle(UNCOUNTED._replace(nan=nan, posinf=posinf, neginf=size * (kinds == NEGINF)))
        return False
    most = _MOST_TERMS * a.max_abs * b.max_abs * ROUNDING
    product.settle(finite_up_to(min(most, FAR_BELOW_THE_LIMIT)))
    return most < FAR_BELOW_THE_LIMIT
