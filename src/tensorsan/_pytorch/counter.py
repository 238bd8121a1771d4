"""Takes the census of tensors: at once on the CPU, and without waiting on a GPU."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tensorsan import _census, formats
from tensorsan._census import cpu, cuda, kernel_code
from tensorsan._origin.bounds import BOUNDS, ROUNDING
from tensorsan._origin.tape import UNKNOWN, Counts, Event, Value
from tensorsan._pytorch.private import raw_stream, unobserved

_NAMES = """float64 float32 float16 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    complex32 complex64 complex128"""
FORMATS = {getattr(torch, name): formats.get(name) for name in _NAMES.split()}
"""The dtypes that can hold a non-finite value."""

_CODES = {format.name: kernel_code(format) for format in FORMATS.values()}
_EMPTY: Counts = (0, 0, 0, 0, 0, 0, 0.0, -1)
# Proving that a result is finite takes the host a microsecond, in which a GPU reads this many elements.
_WORTH_A_PROOF = 1 << 20
_WIDE = {"float32", "bfloat16"}
_FAR_BELOW_THE_LIMIT = FORMATS[torch.bfloat16].max / 4


class _Device:
    """The censuses that are under way on one GPU."""

    def __init__(self, queue: Any) -> None:
        self.queue = queue
        self.waiting: collections.deque[Value] = collections.deque()
        self.room: int = queue.capacity // 2

    def take(self, *, wait: bool) -> None:
        next_waiting = self.waiting.popleft
        for counts in self.queue.take(wait):
            next_waiting().settle(counts)


class Counter:
    def __init__(self) -> None:
        self.devices: dict[int, _Device | None] = {}
        self.busy = False
        """Whether any census may still be under way."""
        self._batch: dict[tuple[_Device, int], list[tuple[Value, torch.Tensor]]] | None = None

    def count(self, value: Value, tensor: torch.Tensor, maker: Event | None = None) -> None:
        """Start the census of a plain, strided tensor. Given an op with a bound, a GPU may not have to read it."""
        index = tensor.get_device()
        device = self.devices.get(index) or (tensor.is_cuda and self._open(index))
        if not value.size:
            value.settle(_EMPTY)
        elif device:
            self.enqueue(device, index, value, tensor, maker)
        elif tensor.is_cpu:
            value.settle(cpu.count(tensor.data_ptr(), _CODES[value.format.name], value.shape, tensor.stride()))  # type: ignore[union-attr]
        else:
            value.settle(_portable(tensor))

    def enqueue(self, device: _Device, index: int, value: Value, tensor: torch.Tensor, maker: Event | None) -> None:
        proof, stream = None, raw_stream(index)
        if maker is not None and value.format.name in _WIDE:  # type: ignore[union-attr]
            proof = _prove(value, maker, (device, stream))
            if value.counted:
                return
        if self._batch is not None:
            self._batch.setdefault((device, stream), []).append((value, tensor))
        else:
            if len(device.waiting) >= device.room:
                device.take(wait=True)
            code = _CODES[value.format.name]  # type: ignore[union-attr]
            value.ticket = device.queue.put(tensor.data_ptr(), code, value.shape, tensor.stride(), stream, proof)
            value.line = device, stream
            device.waiting.append(value)
        value.waiting = self.busy = True

    @property
    def batching(self) -> bool:
        return self._batch is not None

    @contextlib.contextmanager
    def batch(self, *, wanted: bool = True) -> Iterator[None]:
        """Count all that the block asks for in as few launches as fit. Nothing may be judged until it ends."""
        self._batch = {} if wanted else None
        try:
            yield
        finally:
            batch, self._batch = self._batch or {}, None
            self._launch(batch)

    def _launch(self, batch: dict[tuple[_Device, int], list[tuple[Value, torch.Tensor]]]) -> None:
        for (device, stream), items in batch.items():
            for start in range(0, len(items), device.room):
                if len(device.waiting) >= device.room:
                    device.take(wait=True)
                part = items[start : start + device.room]
                views = [(t.data_ptr(), _CODES[v.format.name], v.shape, t.stride()) for v, t in part]  # type: ignore[union-attr]
                device.queue.put_many(views, stream)
                device.waiting.extend(value for value, _ in part)

    def collect(self, *, wait: bool) -> None:
        busy = False
        for device in self.devices.values():
            if device and device.waiting:
                device.take(wait=wait)
                busy |= bool(device.waiting)
        self.busy = busy

    def _open(self, index: int) -> _Device | None:
        if index not in self.devices:
            self.devices[index] = None if torch.version.hip or cuda.unavailable() else _Device(cuda.Queue(index))
        return self.devices[index]


def _prove(value: Value, maker: Event, line: tuple[_Device, int]) -> tuple[Any, ...] | None:
    """Settle the value if its operands' censuses are in and bound it. Else say how the GPU can do the same."""
    inputs = maker.inputs
    if not 0 < len(inputs) <= 2 or (value.size < _WORTH_A_PROOF and not (inputs[0].finite and inputs[-1].finite)):
        return None
    bound = BOUNDS[maker.rule.name](len(inputs), maker.scalars)
    if bound is None:
        return None
    constant, first, second, product = bound
    tickets = [-1, -1]
    for position, operand in enumerate(inputs):
        if operand.finite and operand.format:
            if position:
                constant, first = constant + second * operand.max_abs, first + product * operand.max_abs
                second = product = 0.0
            else:
                constant, second = constant + first * operand.max_abs, second + product * operand.max_abs
                first = product = 0.0
        elif (source := operand.source or operand).waiting and source.line == line:
            tickets[position] = source.ticket
        else:
            return None
    if tickets != [-1, -1]:
        return *tickets, constant * ROUNDING, first * ROUNDING, second * ROUNDING, product * ROUNDING
    if constant < _FAR_BELOW_THE_LIMIT:
        value.settle((0, 0, 0, UNKNOWN, UNKNOWN, UNKNOWN, constant * ROUNDING, UNKNOWN))
    return None


def _portable(tensor: torch.Tensor) -> Counts:
    with unobserved():
        found = _census.census(tensor)
    first = -1 if found.first_bad is None else int(np.ravel_multi_index(found.first_bad or (0,), tensor.shape or (1,)))
    return found.nan, found.posinf, found.neginf, found.zero, found.subnormal, found.at_max, found.max_abs, first
