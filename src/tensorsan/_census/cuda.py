"""The census of GPU memory, by the CUDA kernel: queued on the caller's stream, and read back later."""

from __future__ import annotations

import os
import sys
from functools import cache
from typing import TYPE_CHECKING

from tensorsan._census._native import GraphCensuses as GraphCensuses
from tensorsan._census._native import Queue as NativeQueue
from tensorsan._census._native import Watches as NativeWatches
from tensorsan._errors import TensorsanError
from tensorsan._imports import needs_extra

if TYPE_CHECKING:
    from tensorsan._census.codes import Counts, Request
    from tensorsan._census.driver import Device

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 0.05
# The null stream, the legacy one and the thread's own: every context has these.
_DEFAULT_STREAMS = (0, 1, 2)

_devices: dict[int, Device] = {}
# Freeing GPU memory waits for the device, so that of a dropped queue is kept for the next.
_spare: dict[int, list[NativeQueue]] = {}


@cache
def unavailable() -> str | None:
    """Say why the CUDA kernel cannot be used, or return None if it can."""
    if getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None):
        return "PyTorch is built for ROCm"
    try:
        from tensorsan._census import driver, nvrtc
    except ImportError:
        return f"cuda-bindings is not installed; {needs_extra('the CUDA kernel', 'cuda')}"
    try:
        nvrtc.version()
    except (RuntimeError, OSError):
        return f"NVRTC is not installed; {needs_extra('the CUDA kernel', 'cuda')}"
    try:
        return driver.why_unusable()
    except TensorsanError as error:
        return str(error)
    except (RuntimeError, OSError):
        return "there is no NVIDIA driver"


def device(index: int) -> Device:
    if index not in _devices:
        _require_kernel()
        from tensorsan._census.driver import Device

        _devices.setdefault(index, Device(index))
    return _devices[index]


def device_of(address: int) -> int | None:
    """Return the GPU that owns an address, or None. A context other than a GPU's primary one has its own number."""
    _require_kernel()
    from tensorsan._census import contexts

    return contexts.device_of(address)


def reader_of(address: int, owner: int, named: int, stream: int) -> int:
    """Choose where to count memory whose owner is not the GPU that its view names; -1 if that names none."""
    if unavailable():  # the launch will say why
        return owner
    from tensorsan._census import contexts

    gpu = contexts.gpu_of(owner)
    if named == -1 and gpu == owner:
        return owner
    if stream in _DEFAULT_STREAMS:
        if named not in (-1, gpu) and contexts.is_shared(address):
            return named
        # Where the primary context is current and can read another's memory, its default stream is the one meant.
        return gpu if gpu == owner or (contexts.current() == gpu and contexts.can_read(gpu, address)) else owner
    # Any other stream takes kernels only from its own context.
    reader = contexts.device_of_stream(stream)
    if reader != owner and not contexts.can_read(reader, address):
        raise ValueError(
            f"the memory at {address:#x} belongs to a context on cuda:{gpu}, and the stream "
            f"{stream:#x} to one on cuda:{contexts.gpu_of(reader)} that cannot read it; pass the stream that writes it"
        )
    return reader


def _require_kernel() -> None:
    if reason := unavailable():
        raise TensorsanError(f"the CUDA kernel cannot be used: {reason}")


class Queue:
    """Censuses in flight on one GPU, on any mix of streams and threads. Tickets count from zero.

    `put(address, code, shape, strides, stream, proof=None)` and `put_many(requests, stream)` return at once with
    the first ticket. With `proof=(ticket_a, ticket_b, c0, ca, cb, cab)`, where A and B are those tickets' largest
    magnitudes (0 for ticket -1) and both were finite, the tensor is not read if c0 + ca*A + cb*B + cab*A*B is under
    a quarter of the format's largest value; its result is then (0, 0, 0, -1, -1, -1, that bound, -1).

    `put_many` also takes `alarm`, the address of a float32 on the GPU that is set to 1 if any value is not finite,
    or has a magnitude above `limit`. Later kernels on the stream can act on that, with no wait.
    """

    capacity = NativeQueue.CAPACITY
    """The most tickets that can be outstanding."""

    def __init__(self, device_index: int) -> None:
        self._device = device(device_index)
        self._spare = _spare.setdefault(device_index, [])
        self._native = self._reuse() or NativeQueue(
            self._device.gpu, *self._device.allocate(NativeQueue.DEVICE_BYTES, NativeQueue.HOST_BYTES)
        )
        # The extension's own methods: a wrapper would cost a tenth of the launch.
        self.put = self._native.put
        self.put_many = self._native.put_many
        self.outstanding = self._native.outstanding
        self.is_capturing = self._device.gpu.is_capturing

    def take(self, wait: bool) -> list[Counts]:
        """Return the results not yet taken, in ticket order: all of them, or without waiting those that are ready."""
        if wait:
            self.wait()
        return self._native.take()

    def wait(self) -> None:
        while not self._native.wait(_SECONDS_BETWEEN_SIGNS_OF_LIFE):
            self._device.ensure_alive()

    def addresses(self) -> tuple[int, int, int]:
        """For native code: see `native/api.h`."""
        return self._native.addresses()

    def _reuse(self) -> NativeQueue | None:
        try:
            spare = self._spare.pop(0)
        except IndexError:
            return None
        spare.take()
        if spare.outstanding():
            self._spare.append(spare)
            return None
        spare.restart()
        return spare

    def __del__(self) -> None:
        if hasattr(self, "_native"):
            self._spare.append(self._native)


class Watches:
    """The censuses that were captured in one GPU's CUDA graphs, and run at every replay. They count from zero."""

    def __init__(self, device_index: int) -> None:
        self._device = device(device_index)
        self._blocks: list[NativeWatches] = []

    def put_many(self, requests: list[Request], stream: int, subnormal_too: bool) -> int:
        """Capture at most `Queue.capacity` censuses, and return the number of the first."""
        while not self._blocks or (first := self._blocks[-1].put_many(requests, stream, subnormal_too)) is None:
            memory = self._device.allocate(NativeWatches.DEVICE_BYTES, NativeWatches.HOST_BYTES)
            self._blocks.append(NativeWatches(self._device.gpu, *memory))
        self._device.follow_capture(stream)
        return (len(self._blocks) - 1) * NativeWatches.CAPACITY + first

    def news(self) -> dict[int, tuple[int, int, Counts]]:
        """Wait for the GPU, except during a capture. For each census that ran since the last call, return how often it
        did, how often it found a fault, and the counts of the first fault, or else of the latest replay."""
        # A graph may be replayed on any stream.
        self._device.synchronize()
        return {
            number * NativeWatches.CAPACITY + watch: (replays, faults, counts)
            for number, block in enumerate(self._blocks)
            for watch, replays, faults, counts in block.news()
        }


def _forget_devices() -> None:
    """A forked child can use neither its parent's context nor its pinned memory."""
    _devices.clear()
    _spare.clear()
    unavailable.cache_clear()


os.register_at_fork(after_in_child=_forget_devices)
