"""Makes a model draw the same random numbers in every run and format. Other draws would look like lost precision."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.private import Mode

aten = torch.ops.aten

_UNIFORM = {aten.rand, aten.rand_like, aten.uniform_}
_DRAWS = _UNIFORM | {aten.randn, aten.randn_like, aten.normal, aten.normal_}
_NARROW = torch.float16, torch.bfloat16


@contextlib.contextmanager
def same_draws(devices: set[torch.device]) -> Iterator[None]:
    """Every run starts from the caller's random state, and leaves it so."""
    accelerators = [device for device in devices if device.type != "cpu"]
    device_type = accelerators[0].type if accelerators else "cpu"
    with torch.random.fork_rng(accelerators, device_type=device_type), _DrawInFloat32():  # type: ignore[no-untyped-call]
        yield


class _DrawInFloat32(Mode):  # type: ignore[no-untyped-call]
    """From one seed, PyTorch's CPU kernels for 16-bit formats draw other numbers than those for float32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, getattr(func, "overloadpacket", None)
        if op not in _DRAWS or "out" in kwargs:
            return func(*args, **kwargs)
        like = next((each for each in args if isinstance(each, Tensor)), None)
        dtype = kwargs.get("dtype") or getattr(like, "dtype", None)
        device = torch.device(kwargs.get("device") or getattr(like, "device", "cpu"))
        if dtype not in _NARROW or device.type != "cpu":
            return func(*args, **kwargs)
        in_place = op in (aten.uniform_, aten.normal_)
        if in_place:
            wide = func(torch.empty_like(args[0], dtype=torch.float32), *args[1:], **kwargs)
        elif op is aten.normal and like is not None:
            wide = func(*(each.float() if isinstance(each, Tensor) else each for each in args), **kwargs)
        else:
            wide = func(*args, **{**kwargs, "dtype": torch.float32})
        drawn = wide.to(dtype)
        if op in _UNIFORM:
            # Rounding may reach the upper bound, which is excluded. PyTorch then gives the lower one.
            given: tuple[float, ...] = args[1:] if in_place else ()
            low, high = (*given, *(0.0, 1.0)[len(given) :])
            drawn.masked_fill_(drawn == high, low)
        return args[0].copy_(drawn) if in_place else drawn
