"""Keeps a shadow of each tensor: the values that it would have in a wider format, or on the CPU.

The program sees only its real tensors, so `x.dtype` tells it the truth.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.private import sparse_with_values
from tensorsan._frontends.torch.results.formats import epsilon_of, is_inexact
from tensorsan._frontends.torch.results.memory import Memories, Memory, is_plain, parts_of
from tensorsan._trace.free_memory import free_host_bytes
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import DoesNotFitError

_CHECK_EVERY = 32 << 20
_LEAST_SPARE = 256 << 20
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}


class Shadows:
    """Lane 0 is the shadow in which no line rounds."""

    def __init__(self, writer: ResultWriter, memories: Memories) -> None:
        recording = writer.recording
        self._tape, self._memories = writer.tape, memories
        self.lanes = 1 + len(recording.lanes)
        self.on_cpu = recording.shadow == "cpu"
        self._wide: torch.dtype | None = None if self.on_cpu else getattr(torch, str(recording.shadow))
        self._checked_at = -_CHECK_EVERY

    def dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        if self._wide is None or not epsilon_of(dtype) > epsilon_of(self._wide):
            return dtype
        return _COMPLEX[self._wide] if dtype.is_complex else self._wide

    def differs(self, tensor: Tensor) -> bool:
        """Whether its shadow is of another format or device."""
        return not tensor.is_cpu if self.on_cpu else self.dtype_for(tensor.dtype) is not tensor.dtype

    def converted(self, tensor: Tensor, *, copy: bool = False) -> Tensor:
        return tensor.to("cpu" if self.on_cpu else tensor.device, self.dtype_for(tensor.dtype), copy=copy)

    def stored(self, tensor: Tensor, *, updating: bool = False) -> list[Tensor] | None:
        """Its view of each lane, if it has shadows."""
        if tensor.is_sparse:
            values = next((self.stored(part) for part in parts_of([tensor])), None)
            return values and [sparse_with_values(tensor, each) for each in values]
        if not (is_plain(tensor) or tensor.is_quantized):
            return None
        memory = self._memories.of(tensor)
        if not self._holds(memory, tensor) or (memory.trained and not updating):
            return None
        return [_view(flat, tensor) for flat in memory.shadows or ()]

    def is_trained(self, tensor: Tensor) -> bool:
        return self._memories.of(tensor).trained

    def wide_of(self, tensor: Tensor) -> Tensor | None:
        return found[0] if (found := self.stored(tensor, updating=True)) else None

    def writable(self, tensor: Tensor, dtype: torch.dtype | None = None) -> list[Tensor]:
        """Its view of each lane. If the storage has no shadows, they start from its real values."""
        if not self._holds(self._memories.of(tensor), tensor):
            self._make_room(tensor)
            flat = tensor.new_empty(0).set_(tensor.untyped_storage())
            self._memories.set_shadows(tensor, [self.converted(flat, copy=True) for _ in range(self.lanes)])
        if dtype and (flats := self._memories.of(tensor).shadows) and flats[0].dtype is not dtype:
            self._memories.set_shadows(tensor, [flat.to(dtype) for flat in flats])
        return self.stored(tensor, updating=True) or []

    def give(self, tensor: Tensor, values: list[Tensor], dtype: torch.dtype | None = None) -> None:
        """These are the shadows of a new result."""
        self._make_room(tensor)
        size = tensor.untyped_storage().nbytes() // tensor.itemsize
        dtype, flats = dtype or self.dtype_for(tensor.dtype), list[Tensor]()
        for value in values:
            flats.append(torch.empty(size, dtype=dtype, device="cpu" if self.on_cpu else tensor.device))
            _view(flats[-1], tensor).copy_(value)
        self._memories.set_shadows(tensor, flats)

    def give_sparse(self, tensor: Tensor, lanes: list[Tensor]) -> bool:
        """Only its values have shadows, so each lane must have as many."""
        real, *values = (next(iter(parts_of([each])), None) for each in (tensor, *lanes))
        if fits := real is not None and all(each is not None and each.shape == real.shape for each in values):
            self.give(real, values)  # type: ignore[arg-type]
        return fits

    def drop(self, tensor: Tensor, *, whole: bool = False) -> None:
        """Its real values now stand for it in every lane."""
        memory = self._memories.of(tensor)
        if whole or tensor.nbytes >= tensor.untyped_storage().nbytes() or not self._holds(memory, tensor):
            self._memories.drop_shadows(memory)
        else:
            for view in self.stored(tensor, updating=True) or ():
                view.copy_(tensor)

    def argument(self, item: Any) -> Any:
        """What an op is given in place of an argument that is no tensor."""
        if isinstance(item, torch.dtype):
            return self.dtype_for(item)
        return torch.device("cpu") if self.on_cpu and isinstance(item, torch.device) else item

    def _holds(self, memory: Memory, tensor: Tensor) -> bool:
        """Shadows mean nothing to a view of the storage's bits in another dtype."""
        if not memory.shadows or memory.shadow_dtype is None or memory.nbytes != tensor.untyped_storage().nbytes():
            return False
        dtypes = memory.shadow_dtype, tensor.dtype
        return dtypes[0] is dtypes[1] or (all(map(is_inexact, dtypes)) and dtypes[0].to_real() is dtypes[1].to_real())

    def _make_room(self, tensor: Tensor) -> None:
        more = tensor.untyped_storage().nbytes() // tensor.itemsize * self.dtype_for(tensor.dtype).itemsize
        held = self._memories.shadow_bytes + more
        tape = self._tape
        tape.shadow_bytes = max(tape.shadow_bytes, held)
        if held - self._checked_at < _CHECK_EVERY:
            return
        self._checked_at = held
        free = free_host_bytes() if self.on_cpu or not tensor.is_cuda else _free_gpu_bytes(tensor.device)
        tape.spare_bytes = min(tape.spare_bytes or free, free)
        # An op also needs room for its wide operands and results.
        if free < (2 + self.lanes) * more + self.lanes * _CHECK_EVERY + _LEAST_SPARE:
            raise DoesNotFitError(f"it has taken {self.lanes * held / 2**30:.1f} GiB, and {free / 2**30:.1f} are left")


def _view(flat: Tensor, tensor: Tensor) -> Tensor:
    if flat.is_complex() != tensor.is_complex():
        flat = torch.view_as_real(flat).flatten() if flat.is_complex() else torch.view_as_complex(flat.view(-1, 2))
    view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return view.conj().resolve_conj() if tensor.is_conj() else -view if tensor.is_neg() else view


def _free_gpu_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
