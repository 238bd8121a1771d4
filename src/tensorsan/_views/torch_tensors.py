"""Views of PyTorch tensors. A dense one is read without dispatching any op."""

from __future__ import annotations

import contextlib
from functools import cache
from typing import Any

import torch

from tensorsan import formats
from tensorsan._views.foreign import Foreign, Library, Region
from tensorsan._views.piece import Array, HasKernel, Index, NoDataError, Part, Whole, pieces_of, placed
from tensorsan._views.stored import Storage, storage
from tensorsan._views.strided import OnGpu, StridedView, with_lanes
from tensorsan._views.torch_memory import has_memory
from tensorsan._views.torch_private import current_stream, inner_tensors, is_fake
from tensorsan.formats import Format

PLAIN = (torch.Tensor, torch.nn.Parameter)
_ROCM = bool(torch.version.hip)
_PAIRS = getattr(torch, "float4_e2m1fn_x2", None)


class _Torch(Library):
    def working_on(self, array: Any) -> contextlib.AbstractContextManager[Any]:
        return torch.no_grad()

    def is_capturing(self, array: Any) -> bool:
        return bool(array.is_cuda and torch.cuda.is_current_stream_capturing())

    def patterns(self, array: Any, region: Region, format: Format) -> list[Any]:
        if array.dtype is _PAIRS:
            *leading, last = region
            pairs = array.view(torch.int8).view(array.shape or (1,))[
                (*leading, slice(last.start // 2, (last.stop + 1) // 2))
            ]
            values = torch.stack([pairs, pairs >> 4], -1).flatten(-2)
            return [values.narrow(-1, last.start % 2, last.stop - last.start)]
        values = array.detach()[region].resolve_conj().resolve_neg()
        parts = torch.view_as_real(values).unbind(-1) if format.is_complex else [values]
        return [part.view(getattr(torch, f"int{max(format._part_bits, 8)}")) for part in parts]

    def cast(self, array: Any, name: str) -> Any:
        return array.to(getattr(torch, name))

    def upload(self, values: Any, beside: Any) -> Any:
        return torch.tensor(values, device=beside.device)

    def download(self, array: Any) -> Any:
        return array.numpy(force=True)

    def flatten(self, array: Any) -> Any | None:
        array = array.permute(sorted(range(array.ndim), key=array.stride, reverse=True))
        return array.view(-1) if array.is_contiguous() else None


_LIBRARY = _Torch(torch)


def adapt(tensor: torch.Tensor, has_kernel: HasKernel) -> Array:
    if type(tensor) not in PLAIN and (unwrapped := _subclass(tensor, has_kernel)) is not None:
        return unwrapped
    try:
        address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
    except RuntimeError as error:
        return _without_strides(tensor, has_kernel, error)
    dtype = tensor.dtype
    stored = _storage(dtype, tensor.is_neg(), tensor.is_conj())
    if stored is None:
        if not tensor.is_quantized:
            raise TypeError(f"{dtype} is not a number format that tensorsan knows")
        return adapt(tensor.dequantize(), has_kernel)
    on_cpu = tensor.is_cpu
    # Other devices' tensors may have data and no address.
    if (on_cpu or tensor.is_cuda) and not has_memory(tensor, address):
        if type(tensor) not in PLAIN:
            raise NoDataError(f"this {type(tensor).__name__} holds no data of its own; pass the tensors inside it")
        if torch.func.debug_unwrap(tensor) is not tensor:
            raise NoDataError("under functionalize a tensor holds no data; check the function's result")
        raise NoDataError("this tensor holds no data: its storage was freed, or shrunk below what its shape needs")
    if on_cpu and has_kernel("cpu"):
        view = StridedView(address, stored, shape, strides, tensor)
    elif tensor.is_cuda and has_kernel("cuda") and not _ROCM:
        gpu = tensor.get_device()
        view = StridedView(address, stored, shape, strides, tensor, gpu, current_stream(gpu))
    elif tensor.is_meta:
        raise NoDataError("a meta tensor holds no data")
    else:
        values = (*shape[:-1], 2 * (shape[-1] if shape else 1)) if dtype is _PAIRS else shape
        return Foreign(tensor, _LIBRARY, stored.format, values, tensor.device.type)
    if dtype is not _PAIRS:
        return view
    view.strides = tuple(8 * stride for stride in strides)
    return with_lanes(view, 2)


def plain_on_gpu(tensor: torch.Tensor) -> OnGpu | None:
    """Return what `adapt` would find, or None for any tensor that is at all unusual."""
    try:
        address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
    except RuntimeError:
        return None
    dtype = tensor.dtype
    stored = _storage(dtype, tensor.is_neg(), dtype.is_complex and tensor.is_conj())
    if stored is None or stored.packed or _ROCM or not tensor.is_cuda or not has_memory(tensor, address):
        return None
    gpu = tensor.get_device()
    return address, stored, shape, strides, gpu, current_stream(gpu)


@cache
def _storage(dtype: torch.dtype, negated: bool, conjugated: bool) -> Storage | None:
    try:
        format = formats.get(dtype)
    except ValueError:
        return None
    if dtype is _PAIRS:
        return storage(format, 1, packed=True)
    return storage(format, max(format.bits, 8), negated=(negated, format.is_complex and negated != conjugated))


def _subclass(tensor: Any, has_kernel: HasKernel) -> Array | None:
    """Return None for a subclass that holds its own data."""
    if torch.nn.parameter.is_lazy(tensor):
        raise NoDataError("a lazy module's tensor holds no data until the module has run")
    if is_fake(tensor):
        raise NoDataError("a fake tensor holds no data")
    if tensor.is_nested:
        return _nested(tensor, has_kernel)
    if hasattr(tensor, "device_mesh") and hasattr(tensor, "to_local"):
        local = adapt(tensor.to_local(), has_kernel)
        return Whole(tuple(placed(local)), local.shape, "this rank's shard")
    if hasattr(tensor, "trigger_wait"):  # the result of a collective that may still be running
        return adapt(tensor.trigger_wait(), has_kernel)
    if inner := inner_tensors(tensor):
        parts = (part for name, each in inner.items() for part in placed(adapt(each, has_kernel), label=f".{name}"))
        return Whole(tuple(parts), tuple(tensor.shape), type(tensor).__name__)
    return None


def _without_strides(tensor: torch.Tensor, has_kernel: HasKernel, error: RuntimeError) -> Array:
    if tensor.is_nested:
        return _nested(tensor, has_kernel)
    if tensor.is_mkldnn:
        return adapt(tensor.to_dense(), has_kernel)
    if tensor.layout is not torch.strided:
        return _sparse(tensor.detach(), has_kernel)
    # Under vmap and grad, this is the whole batch.
    if (inner := torch.func.debug_unwrap(tensor)) is not tensor:
        return adapt(inner, has_kernel)
    raise NoDataError(f"this tensor holds no data that can be read: {error}")


def _nested(tensor: torch.Tensor, has_kernel: HasKernel) -> Whole:
    items = tensor.detach().unbind()
    parts = (part for i, item in enumerate(items) for part in placed(adapt(item, has_kernel), prefix=(i,)))
    lengths = [set(axis) for axis in zip(*(item.shape for item in items), strict=True)]
    return Whole(tuple(parts), (len(items), *(axis.pop() if len(axis) == 1 else "*" for axis in lengths)), "nested")


def _sparse(tensor: torch.Tensor, has_kernel: HasKernel) -> Whole:
    # Entries at one index are not values until they are summed, and their sum may overflow.
    tensor = tensor.coalesce() if tensor.is_sparse else tensor
    values = tensor.values()
    (piece,) = pieces_of(adapt(values, has_kernel))

    def place(first_stored: Index) -> Index:
        # Storage by columns or by blocks is not in row-major order, so every bad value is a candidate.
        widened = values if values.dtype.itemsize > 1 else values.float()
        bad = torch.cat([(~widened.isfinite()).nonzero(), torch.tensor([first_stored], device=values.device)])
        places = _dense_indices(tensor, bad.T)
        for axis in range(len(places)):
            places = places[:, places[axis] == places[axis].min()]
        return tuple(places[:, 0].tolist())

    return Whole((Part(piece, place),), tuple(tensor.shape), "sparse", tensor.numel() - values.numel())


def _dense_indices(tensor: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    """Turn indices of `tensor.values()` into indices of the tensor. Each is a column."""
    if tensor.is_sparse:
        return torch.cat([tensor.indices()[:, stored[0]], stored[1:]])
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    starts = tensor.crow_indices() if by_rows else tensor.ccol_indices()
    others = tensor.col_indices() if by_rows else tensor.row_indices()
    batch_axes = starts.ndim - 1
    entry, rest = tuple(stored[: batch_axes + 1]), stored[batch_axes + 1 :]
    entries = torch.arange(others.shape[-1], device=others.device).expand(others.shape).contiguous()
    compressed = torch.searchsorted(starts.long().contiguous(), entries, right=True)[entry] - 1
    row, column = (compressed, others[entry].long())[:: 1 if by_rows else -1]
    if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
        height, width = tensor.values().shape[batch_axes + 1 : batch_axes + 3]
        row, column, rest = row * height + rest[0], column * width + rest[1], rest[2:]
    return torch.cat([stored[:batch_axes], torch.stack([row, column]), rest])
