"""Shares a scan among the processes that torchrun started."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from tensorsan._errors import TensorsanError
from tensorsan._files import counting
from tensorsan._files.listing import Tensor

# A rank with a slow disk may finish long after the others. torchrun itself ends them all if one dies.
_PATIENCE = timedelta(days=1)


def is_worker() -> bool:
    """Whether every rank runs this command. One that a training script starts has the variables too, but is alone."""
    import psutil

    for parent in psutil.Process().parents():
        try:
            if "TORCHELASTIC_RUN_ID" not in parent.environ():
                break
            if "python" in os.path.basename(parent.exe()):
                return False
        except psutil.Error:
            break
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def count(tensors: Sequence[Tensor], progress: counting.Progress | None) -> counting.Results | None:
    """Return the results of all on rank 0, and None on the others."""
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=_PATIENCE)
    try:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        plans: list[Any] = [None] * ranks
        dist.all_gather_object(plans, _fingerprint(tensors))
        if odd := [number for number, plan in enumerate(plans) if plan != plans[0]]:
            if rank:
                return None
            raise TensorsanError(
                f"rank {odd[0]} sees other files than rank 0; every rank must see the whole checkpoint"
            )
        shares: list[Any] | None = None if rank else [None] * ranks
        dist.gather_object(counting.count(tensors, None if rank else progress, rank, ranks), shares)
    finally:
        dist.destroy_process_group()
    if shares is None:
        return None
    results = counting.Results({}, {})
    for share in shares:
        results.absorb(share)
    return results


def _fingerprint(tensors: Sequence[Tensor]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(ascii((tensor.name, tensor.shape, [part.bytes for part in tensor.parts])).encode())
    return digest.digest()
