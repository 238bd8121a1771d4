"""Whether a PyTorch tensor still has its memory. Sharding and offloading resize a storage, and keep its tensors."""

from operator import mul

import torch


def has_memory(tensor: torch.Tensor, address: int) -> bool:
    """Whether every value of a strided tensor at this address lies inside its storage."""
    size = tensor.nbytes
    if not size:
        return True
    if not tensor.is_contiguous():
        strides = tensor.stride()
        size = (sum(map(mul, tensor.shape, strides)) - sum(strides) + 1) * tensor.itemsize
    if start := tensor.storage_offset():
        start *= tensor.itemsize
    # A wrapper's storage has a size, but begins at null.
    return address not in (0, start) and start + size <= tensor.untyped_storage().nbytes()


def is_freed(tensor: torch.Tensor) -> bool:
    """For any tensor: whether it ought to have memory of its own, and lacks some or all of it."""
    # Other devices' tensors may have data and no address.
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not (tensor.is_cpu or tensor.is_cuda):
        return False
    try:
        return not (tensor.is_quantized or tensor.is_nested or has_memory(tensor, tensor.data_ptr()))
    except RuntimeError:  # it has no address, as a sparse one has none
        return False
