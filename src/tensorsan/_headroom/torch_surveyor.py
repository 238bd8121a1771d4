"""Shows each op of a PyTorch run to a survey."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorsan._analyses.ranges import Mark, Operand, Survey
from tensorsan._frontends.torch.private import Mode
from tensorsan._headroom.subject import Keep
from tensorsan._headroom.torch_mixed import Mixed
from tensorsan._trace.ops import Role, rule_for
from tensorsan._views.pytrees import flatten


class Large(NamedTuple):
    """A narrow value near the limit, or beyond it."""

    module: str
    maker: str | None
    """For a sum: the module that made its largest term. If that term is float32, so is the sum."""
    mark: Mark


class NoMargin(Exception):
    """Ends a run that has shown what it was to show."""


class Surveyor(Mode):
    def __init__(self, survey: Survey, mixed: Mixed, keep: Keep | None = None) -> None:
        """Given what is kept, it raises NoMargin at the first large value outside that, unless it may be a mask."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._survey, self._mixed, self._keep = survey, mixed, keep
        self._notes: weakref.WeakKeyDictionary[Any, tuple[Mark, str | None]] = weakref.WeakKeyDictionary()
        """By storage, which views share: its mark, and the module that wrote it."""
        self.large: list[Large] = []
        for _, name, tensor in mixed.constants():
            if _is_plain(tensor):
                self._notes[tensor.untyped_storage()] = (
                    survey.constant(name, _wide(tensor), "weight", tensor.dtype),
                    None,
                )

    def mark_of(self, tensor: Tensor) -> Mark:
        return self._note_of(tensor)[0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        op = str(func).rpartition(".")[0] or str(func)
        rule = rule_for(op.rpartition(".")[2].removesuffix("_"))
        if rule.name == "lift_fresh" and _is_plain(result):
            self._notes[result.untyped_storage()] = self._constant(op, _wide(result)), None
        if getattr(func, "is_view", False) or rule.role is Role.EMPTY:
            return result
        module = self._mixed.innermost
        given = flatten([args[rule.overwrites :], kwargs or {}])
        operands = [self._operand(op, each) for each in given if isinstance(each, Tensor | float | int)]
        makers = [self._note_of(each) for each in given if isinstance(each, Tensor)]
        outputs = [each for each in flatten(result)[: rule.results] if isinstance(each, Tensor) and _is_plain(each)]
        marks = self._survey.op(module, op, rule, operands, list(map(_wide, outputs)))
        for tensor, mark in zip(outputs, marks, strict=True):
            self._notes[tensor.untyped_storage()] = mark, module
            # A cast to float8 saturates, so what it was given counts too.
            largest = max([mark, *(each.mark for each in operands if rule.casts)], key=lambda mark: mark.max_abs)
            if tensor.dtype is self._mixed.dtype and largest.max_abs > self._survey.near:
                maker = max(makers, key=lambda note: note[0].max_abs)[1] if rule.name in ("add", "sub") else None
                self.large.append(Large(module, maker, largest))
                if self._keep is not None and not largest.seeds and not self._mixed.is_kept(module, self._keep):
                    raise NoMargin
        return result

    def _note_of(self, tensor: Tensor) -> tuple[Mark, str | None]:
        return self._notes.get(tensor.untyped_storage(), (Mark(), None)) if _is_plain(tensor) else (Mark(), None)

    def _operand(self, op: str, given: Tensor | float) -> Operand:
        if isinstance(given, Tensor):
            return Operand(given, self.mark_of(given))
        # Kernels compute with a Python number in float32, so only a large one matters. A large integer is an index.
        if not isinstance(given, float) or abs(given) <= self._survey.near:
            return Operand(given, Mark())
        return Operand(given, self._constant(op, given, given) if math.isfinite(given) else Mark(finite=False))

    def _constant(self, op: str, values: Any, identity: float | None = None) -> Mark:
        return self._survey.constant(
            self._mixed.innermost, values, f"constant of {op}", identity or float(abs(values).sum())
        )


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_nested


def _wide(tensor: Tensor) -> Tensor:
    """PyTorch has no arithmetic in float8."""
    return tensor.detach().float() if tensor.element_size() == 1 else tensor.detach()
