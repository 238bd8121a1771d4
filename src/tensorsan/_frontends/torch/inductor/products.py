"""Proves a large matrix product finite from its operands' censuses, so that a GPU need not read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tensorsan._frontends.torch.counter import FAR_BELOW_THE_LIMIT
from tensorsan._frontends.torch.dtypes import PROVABLE
from tensorsan._frontends.torch.pending import resolved
from tensorsan._frontends.torch.tensor_values import TensorValue
from tensorsan._trace.bounds import ROUNDING
from tensorsan._trace.values import NAN, NEGINF, POSINF, UNCOUNTED, finite_up_to

KERNELS = "aten.mm", "aten.bmm"


class Product(NamedTuple):
    value: TensorValue
    operands: Sequence[TensorValue]
    terms: int
    """At most this many are summed for one element."""

    @classmethod
    def of(cls, value: TensorValue, operands: Sequence[TensorValue], tensors: Sequence[Tensor]) -> Product | None:
        """None if an operand has no census to come."""
        if len(operands) != 2 or not all(each.format and each.format.name in PROVABLE for each in (value, *operands)):
            return None
        if any(each.counted and each.counts == UNCOUNTED for each in resolved(operands)):
            return None
        return cls(value, operands, max(each.untyped_storage().nbytes() // each.itemsize for each in tensors))

    def settle(self) -> bool:
        """Returns whether the proof holds. If an operand is not finite, the result is taken to be like it."""
        a, b = resolved(self.operands)
        if kinds := a.kinds | b.kinds:
            size = self.value.size
            nan, posinf = size * bool(kinds & NAN), size * (kinds & (NAN | POSINF) == POSINF)
            self.value.settle(UNCOUNTED._replace(nan=nan, posinf=posinf, neginf=size * (kinds == NEGINF)))
            return False
        most = self.terms * a.max_abs * b.max_abs * ROUNDING
        self.value.settle(finite_up_to(min(most, FAR_BELOW_THE_LIMIT)))
        return most < FAR_BELOW_THE_LIMIT
