"""Shows an analysis the tensors of one op, and runs that op again on others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorsan._census import Counts, census
from tensorsan._census.result import as_counts
from tensorsan._frontends.torch import operand_sources
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.plans import Plan, values_of
from tensorsan._frontends.torch.private import call_with_lazy_values, running_node, to_numpy, unobserved
from tensorsan._report import Damage
from tensorsan._trace.damage import damage_of
from tensorsan._trace.evidence import number_text, phrase
from tensorsan._trace.inspector import Array, Inspector, Layout, SavedCall
from tensorsan._trace.ops import RECOUNT, Role, Rule
from tensorsan._trace.thresholds import MOST_ELEMENTS
from tensorsan._views.pytrees import tree_map


class Call(NamedTuple):
    plan: Plan
    args: Sequence[Any]
    kwargs: dict[str, Any]


class TensorInspector(Inspector):
    def __init__(
        self,
        rule: Rule,
        operands: Sequence[Any],
        results: Sequence[Tensor | None],
        overwritten: Mapping[int, Tensor | None],
        call: Call | None = None,
    ) -> None:
        """`operands` has the numbers too. `overwritten` has, by id, a copy or None for each written tensor."""
        self._rule, self._arguments, self._results = rule, operands, results
        self._overwritten, self._call = overwritten, call
        self._operands = [operand for operand in operands if isinstance(operand, Tensor)]

    def operand(self, position: int) -> Array | None:
        return values_in_numpy(self._before(self._operands[position]))

    def result(self, position: int) -> Array | None:
        return values_in_numpy(self._results[position])

    def operand_layout(self, position: int) -> Layout | None:
        return _layout(self._operands[position])

    def result_layout(self, position: int) -> Layout | None:
        return _layout(self._results[position])

    def rerun(self, replaced: Mapping[int, Array], *, wide: bool = False) -> Sequence[Array | None] | None:
        call = self._call
        # Code that the tracer cannot enter may have effects of its own.
        if call is None or self._rule.role is Role.OPAQUE or self._rule.random or self._rule.validates:
            return None
        # These warn of too few terms, and the program would see the warning twice.
        if call.plan.name.startswith(("aten.std", "aten.var")):
            return None
        if not all(_is_plain(self._before(operand)) for operand in self._operands):
            return None
        arrays = {id(self._operands[position]): array for position, array in replaced.items()}
        try:
            with unobserved(), torch.no_grad(), self._same_randomness(call):
                args, kwargs = self._copied(call.args, arrays, wide), self._copied(call.kwargs, arrays, wide)
                returned = call_with_lazy_values(call.plan.call, args, kwargs)
        except Exception:  # it has no kernel for float64, or refuses these values
            return None
        results = [each for group in call.plan.outputs(args, kwargs, returned) for each in group]
        found = [values_in_numpy(each) for each in results if isinstance(each, Tensor) and each.dtype in FORMATS]
        floats = [result is not None for result in self._results]
        return [found.pop(0) if is_float else None for is_float in floats] if len(found) == sum(floats) else None

    def result_counts(self, position: int) -> Counts | None:
        result = self._results[position]
        if result is None or not _is_plain(result):
            return None
        with unobserved():
            return as_counts(census(result), result.shape)

    def count_up_to(self, position: int, magnitude: float) -> int | None:
        result = self._results[position]
        if result is None or not _is_plain(result):
            return None
        with unobserved(), torch.no_grad():
            return int((_computable(result).abs() <= magnitude).count_nonzero())

    def operand_is_among(self, position: int, numbers: Sequence[float]) -> bool | None:
        operand = self._before(self._operands[position])
        if operand is None or not _is_plain(operand):
            return None
        with unobserved(), torch.no_grad():
            values = _computable(operand)
            return sum(int((values == number).count_nonzero()) for number in set(numbers)) == values.numel()

    def call(self) -> SavedCall | None:
        call = self._call
        if call is None or any(self._before(operand) is None for operand in self._operands):
            return None

        def copy(item: Any) -> Any:
            before = self._before(item) if isinstance(item, Tensor) else None
            return item if before is None else call_with_lazy_values(before.detach().clone, (), {})

        with contextlib.suppress(torch.OutOfMemoryError), unobserved(), torch.no_grad():
            return SavedCall(str(call.plan.func), *tree_map(copy, (list(call.args), call.kwargs)))
        return None

    def earlier_ops(self, position: int | None) -> Sequence[str] | None:
        # Autograd refuses to show the history of some views whose base was overwritten.
        with contextlib.suppress(RuntimeError), unobserved():
            if position is None:
                return operand_sources.ops_before_operand(running_node())
            return operand_sources.ops_that_made(self._operands[position])
        return None

    def largest_input(self, position: int) -> float | None:
        with contextlib.suppress(RuntimeError), unobserved(), torch.no_grad():
            return operand_sources.largest_input(self._operands[position])
        return None

    def parameter_name(self, position: int) -> str | None:
        with contextlib.suppress(RuntimeError), unobserved():
            return operand_sources.parameter_name(self._operands[position])
        return None

    def weight_with_zero_rows(self, rows: Array) -> str | None:
        with contextlib.suppress(RuntimeError), unobserved(), torch.no_grad():
            return operand_sources.weight_with_zero_rows(rows)
        return None

    def evidence(self, position: int, index: tuple[int, ...]) -> str | None:
        result, numbers = self._results[position], []
        if not self._rule.elementwise or result is None:
            return None
        for operand in self._arguments:
            if not isinstance(operand, Tensor):
                numbers += [number_text(operand)] if isinstance(operand, int | float | complex) else []
            elif (tensor := self._before(operand)) is None:
                numbers.append("(overwritten)")
            elif (number := _element(tensor, index, result.shape)) is None:
                return None
            else:
                numbers.append(number)
        return phrase(self._rule, numbers, index) if numbers not in ([], ["(overwritten)"]) else None

    def damage(self, position: int) -> Damage | None:
        result = self._results[position]
        return None if result is None else damage_of_tensor(result)

    def _before(self, operand: Tensor) -> Tensor | None:
        return self._overwritten.get(id(operand), operand)

    def _copied(self, item: Any, arrays: Mapping[int, Array], wide: bool) -> Any:
        """An argument for a second run, which must write to nothing of the program's."""
        if isinstance(item, dict):
            return {name: self._copied(each, arrays, wide) for name, each in item.items()}
        if isinstance(item, list | tuple):
            return [self._copied(each, arrays, wide) for each in item]
        if isinstance(item, torch.dtype):
            return _widened(item) if wide else item
        if isinstance(item, torch.Generator):
            return item.clone_state()
        if not isinstance(item, Tensor):
            return item
        dtype = _widened(item.dtype) if wide else item.dtype
        # CUDA's kernel for weight norm takes its root in float32, whatever the dtype.
        device = "cpu" if wide and self._rule.normalises else item.device
        if id(item) in arrays:
            return torch.from_numpy(np.array(arrays[id(item)], order="C")).to(device, dtype)
        before = self._before(item)
        return (item if before is None else before).to(device, dtype, copy=id(item) in self._overwritten)

    @contextlib.contextmanager
    def _same_randomness(self, call: Call) -> Iterator[None]:
        """Attention may draw for its dropout."""
        gpus = {operand.device for operand in self._operands if operand.is_cuda}
        with torch.random.fork_rng(list(gpus), enabled=torch.Tag.nondeterministic_seeded in call.plan.func.tags):
            yield


class RecountInspector(TensorInspector):
    """The operands of a recount are earlier writes to the memory, of which only the places are known."""

    def __init__(self, tensor: Tensor, written: Sequence[Layout | None]) -> None:
        super().__init__(RECOUNT, (), [tensor], {})
        self._written = written

    def operand_layout(self, position: int) -> Layout | None:
        return self._written[position] if position < len(self._written) else None


def copies_before(plan: Plan, args: Any, kwargs: Any, *, any_size: bool = False) -> dict[int, Tensor]:
    """Copies of the operands that an op is about to overwrite."""
    read = set(map(id, values_of(plan.operands, args, kwargs)))
    written = [each for each in values_of(plan.writes, args, kwargs) if id(each) in read and _is_plain(each)]
    with unobserved(), torch.no_grad():
        return {id(tensor): tensor.clone() for tensor in written if any_size or tensor.numel() <= MOST_ELEMENTS}


def damage_of_tensor(tensor: Tensor) -> Damage | None:
    if not _is_plain(tensor):
        return None
    with unobserved(), torch.no_grad():
        return damage_of(tensor, _is_finite)


def _is_finite(block: Tensor) -> Any:
    # NumPy's test is several times quicker than PyTorch's on the CPU.
    values = values_in_numpy(block) if block.is_cpu else None
    return _computable(block).isfinite().cpu().numpy() if values is None else np.isfinite(values)


def _computable(tensor: Tensor) -> Tensor:
    """PyTorch has no arithmetic in float8, and compares a byte with -1 as with 255."""
    return tensor.float() if tensor.element_size() == 1 else tensor


def _is_plain(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype not in FORMATS else torch.complex128 if dtype.is_complex else torch.float64


def values_in_numpy(tensor: Tensor | None) -> Array | None:
    if tensor is None or not _is_plain(tensor) or tensor.dtype not in FORMATS:
        return None
    dtype = _widened(tensor.dtype) if tensor.is_complex() or tensor.element_size() == 8 else torch.float32
    # Always a copy: NumPy would keep the program's own storage from ever being resized.
    with unobserved(), torch.no_grad():
        copy = call_with_lazy_values(lambda: tensor.detach().to("cpu", dtype, copy=True), (), {})
        return np.asarray(to_numpy(copy))


def _layout(tensor: Tensor | None) -> Layout | None:
    if tensor is None or not _is_plain(tensor):
        return None
    return Layout(int(tensor.storage_offset()), tuple(tensor.shape), tuple(tensor.stride()))


def _element(tensor: Tensor, index: tuple[int, ...], shape: Sequence[int]) -> str | None:
    if not _is_plain(tensor) or tensor.dim() > len(index):
        return None
    ends = zip(index[len(index) - tensor.dim() :], shape[len(index) - tensor.dim() :], tensor.shape, strict=True)
    own = [position if length == full else 0 if length == 1 else None for position, full, length in ends]
    if None in own:
        return None
    with unobserved(), torch.no_grad():
        return number_text(tensor[tuple(own)].item())
