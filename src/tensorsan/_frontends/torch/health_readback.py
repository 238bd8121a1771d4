"""Brings many small tensors to the host in one copy, which a GPU is not waited for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._trace.health_records import Floats


class Readback:
    """Call `add` and `send` under `private.unobserved`."""

    def __init__(self) -> None:
        self._slots: list[Tensor] = []
        self._arrays: dict[int, Floats] = {}
        self._events: list[Any] = []

    def add(self, parts: Sequence[Tensor]) -> int:
        """Copies these vectors of one device, end to end, as they are now. Returns the slot of the copy."""
        self._slots.append(torch.cat(list(parts)))
        return len(self._slots) - 1

    def add_numbers(self, numbers: Sequence[Tensor]) -> int:
        return self.add([torch.stack(list(numbers)).reshape(-1)])

    def send(self) -> None:
        slots, self._slots = self._slots, []
        for device in dict.fromkeys(each.device for each in slots):
            own = {slot: each for slot, each in enumerate(slots) if each.device == device}
            dtype = torch.float64 if any(each.dtype is torch.float64 for each in own.values()) else torch.float32
            whole, start = private.to_numpy(self._to_host(torch.cat([each.to(dtype) for each in own.values()]))), 0
            for slot, each in own.items():
                self._arrays[slot] = whole[start : (start := start + len(each))]

    def has_arrived(self, *, wait: bool = False) -> bool:
        for event in self._events if wait else ():
            event.synchronize()
        return all(event.query() for event in self._events)

    def __getitem__(self, slot: int) -> Floats:
        return self._arrays[slot]

    def _to_host(self, values: Tensor) -> Tensor:
        if not values.is_cuda:
            return values.cpu()
        host = torch.empty(len(values), dtype=values.dtype, device="cpu", pin_memory=True)
        host.copy_(values, non_blocking=True)
        # Not `torch.cuda.Event`, whose `record` a trace watches.
        self._events.append(event := torch.Event(values.device))
        event.record(torch.cuda.current_stream(values.device))
        return host
