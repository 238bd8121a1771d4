"""Takes the census of tensors: at once on the CPU, and without waiting on a GPU."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tensorsan import _census
from tensorsan._census import Counts, cpu, cuda
from tensorsan._census.result import as_counts
from tensorsan._frontends.torch.dtypes import CODES, FORMATS, PROVABLE
from tensorsan._frontends.torch.private import raw_stream, unobserved
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._trace.bounds import ROUNDING, bound_of
from tensorsan._trace.values import UNCOUNTED, finite_up_to

EMPTY = Counts()
# Proving that a result is finite takes the host a microsecond, in which a GPU reads this many elements.
WORTH_A_PROOF = 1 << 20
FAR_BELOW_THE_LIMIT = FORMATS[torch.bfloat16].max / 4


class _Device:
    """The censuses that are under way on one GPU."""

    def __init__(self, index: int, queue: Any) -> None:
        self.index = index
        self.queue = queue
        self.put = queue.put
        self.waiting: collections.deque[TensorValue] = collections.deque()
        self.room: int = queue.capacity // 2

    def take(self, *, wait: bool) -> None:
        next_waiting = self.waiting.popleft
        for counts in self.queue.take(wait):
            next_waiting().settle(counts)


_Batch = dict[_Device, tuple[list[TensorValue], list[tuple[Any, ...]], list[torch.Tensor]]]
"""For each GPU: the values to count, their requests, and the tensors, which must outlive the launch."""


class Counter:
    def __init__(self) -> None:
        self.devices: dict[int, _Device | None] = {}
        self.busy = False
        """Whether any census may still be under way."""
        self._batch: _Batch | None = None

    def count(self, value: TensorValue, tensor: torch.Tensor, maker: PendingOp | None = None) -> None:
        """Start the census of a plain, strided tensor. Given an op with a bound, a GPU may not have to read it."""
        index = tensor.get_device()
        device = self.devices.get(index) or (tensor.is_cuda and self._open(index))
        name = value.format.name  # type: ignore[union-attr]
        if not value.size:
            value.settle(EMPTY)
            return
        if not device:
            if tensor.is_cpu:
                value.settle(cpu.count(tensor.data_ptr(), CODES[name], tensor.shape, tensor.stride()))
            else:
                value.settle(_portable(tensor))
            return
        proof = prove(value, maker, device) if maker is not None and name in PROVABLE else None
        if value.counted:
            return
        if self._batch is not None:
            values, requests, tensors = self._batch.get(device) or self._batch.setdefault(device, ([], [], []))
            values.append(value)
            requests.append((tensor.data_ptr(), CODES[name], value.shape, tensor.stride()))
            tensors.append(tensor)
            value.device = None
        else:
            if len(device.waiting) >= device.room:
                device.take(wait=True)
            stream, code = raw_stream(index), CODES[name]
            value.ticket = device.put(tensor.data_ptr(), code, value.shape, tensor.stride(), stream, proof)
            value.device, value.stream = index, stream
            device.waiting.append(value)
        value.waiting = self.busy = True

    @property
    def batching(self) -> bool:
        return self._batch is not None

    @contextlib.contextmanager
    def batch(self, *, wanted: bool = True) -> Iterator[None]:
        """Count all that the block asks for in as few launches as fit. No op may be emitted until it ends."""
        self._batch = {} if wanted else None
        try:
            yield
        finally:
            batch, self._batch = self._batch or {}, None
            self._launch(batch)

    def _launch(self, batch: _Batch) -> None:
        for device, (values, requests, _) in batch.items():
            for start in range(0, len(values), device.room):
                if len(device.waiting) >= device.room:
                    device.take(wait=True)
                device.queue.put_many(requests[start : start + device.room], raw_stream(device.index))
                device.waiting.extend(values[start : start + device.room])
                self.busy = True

    def collect(self, *, wait: bool) -> None:
        busy = False
        for device in self.devices.values():
            if device and device.waiting:
                device.take(wait=wait)
                busy |= bool(device.waiting)
        self.busy = busy

    def is_late(self, tensor: torch.Tensor) -> bool:
        """Whether its census would come later."""
        return tensor.is_cuda or tensor.get_device() in self.devices

    def new_queue(self, index: int) -> Any:
        """None for the CPU, which is -1, and for a GPU that the kernel cannot run on."""
        return None if index < 0 or cuda.unavailable() else cuda.Queue(index)

    def _open(self, index: int) -> _Device | None:
        if index not in self.devices:
            queue = self.new_queue(index)
            self.devices[index] = queue and _Device(index, queue)
        return self.devices[index]


def prove(value: TensorValue, maker: PendingOp, device: _Device) -> tuple[Any, ...] | None:
    """Settle the value if its operands' censuses are in and bound it. Else say how the GPU can do the same."""
    inputs = maker.inputs
    # A lone number is read as quickly, and may be a loss or its scale, whose exact size matters.
    if not 0 < len(inputs) <= 2 or value.size == 1:
        return None
    a, b = inputs[0], inputs[-1]
    a, b = a.source or a, b.source or b
    if a.waiting or b.waiting:
        # A GPU that waits for the host has them by now, and a launch costs the host more than asking does.
        device.take(wait=False)
    known = a.finite and b.finite
    if not (a.format and b.format and (known or value.size >= WORTH_A_PROOF)):
        return None
    # A kernel's scratch is taken as finite without a census, and so has no known size.
    if (a.finite and a.counts is UNCOUNTED) or (b.finite and b.counts is UNCOUNTED):
        return None
    bound = bound_of(maker.rule.name, len(inputs), maker.scalars)
    if bound is None:
        return None
    if known:
        if (most := bound.at(a.max_abs, b.max_abs)) < FAR_BELOW_THE_LIMIT:
            value.settle(finite_up_to(most * ROUNDING))
        return None
    constant, first, second, product = bound
    ticket_a = ticket_b = -1
    stream = raw_stream(device.index)
    if a.finite:
        constant, first, second, product = constant + first * a.max_abs, 0.0, second + product * a.max_abs, 0.0
    elif (ticket_a := _ticket_of(a, device.index, stream)) < 0:
        return None
    if b.finite:
        constant, first, second, product = constant + second * b.max_abs, first + product * b.max_abs, 0.0, 0.0
    elif (ticket_b := _ticket_of(b, device.index, stream)) < 0:
        return None
    return ticket_a, ticket_b, constant * ROUNDING, first * ROUNDING, second * ROUNDING, product * ROUNDING


def _ticket_of(value: TensorValue, device: int, stream: int) -> int:
    return value.ticket if value.waiting and value.device == device and value.stream == stream else -1


def _portable(tensor: torch.Tensor) -> Counts:
    with unobserved():
        return as_counts(_census.census(tensor), tensor.shape)
