"""Brings the results of a CUDA graph's censuses to the host after each replay, without waiting for it."""

from __future__ import annotations

import collections
import ctypes
import threading
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorsan._census.driver import Device

# Enough for the host to run 250 replays of 1,000 censuses ahead.
_RING_BYTES = 16 << 20


class Download:
    def __init__(self, ring: Ring, start: int, size: int, event: int) -> None:
        self.ring, self.start, self.size, self.event = ring, start, size, event
        self.data: bytes | None = None

    def take(self, *, wait: bool) -> bytes | None:
        """The bytes, or None if they are still on their way."""
        if self.data is None:
            self.ring.receive(self, wait=wait)
        return self.data


class Ring:
    """Pinned memory that all of a GPU's graphs share. The host waits only when it is full."""

    def __init__(self, device: Device) -> None:
        self._device = weakref.proxy(device)
        self._lock = threading.RLock()
        self._under_way: collections.deque[Download] = collections.deque()
        self._begin = self._next = self._end = 0

    def reserve(self, size: int) -> None:
        """Make room for downloads of this size."""
        with self._lock:
            if size > self._end - self._begin:
                size = max(_RING_BYTES, 4 * size)
                self._begin = self._next = self._device.allocate(1, size)[1]
                self._end = self._begin + size

    def download(self, address: int, size: int, stream: int) -> Download:
        with self._lock:
            self.reserve(size)
            start = self._next if self._next + size <= self._end else self._begin
            queue = self._under_way
            while queue and (queue[0].data is not None or self._is_passed(queue[0], start, size)):
                queue.popleft().take(wait=True)
            self._next = start + size
            queue.append(Download(self, start, size, self._device.start_copy(start, address, size, stream)))
            return queue[-1]

    def receive(self, download: Download, *, wait: bool) -> None:
        with self._lock:
            if download.data is None and self._device.has_finished(download.event, wait=wait):
                download.data = ctypes.string_at(download.start, download.size)

    def _is_passed(self, oldest: Download, start: int, size: int) -> bool:
        """Whether the next download overwrites the oldest, or skips it at the end of the ring."""
        skipped = start != self._next and oldest.start >= self._next
        return skipped or start <= oldest.start < start + size or not self._begin <= oldest.start < self._end


_rings: weakref.WeakKeyDictionary[Device, Ring] = weakref.WeakKeyDictionary()


def ring_of(device: Device) -> Ring:
    return _rings.get(device) or _rings.setdefault(device, Ring(device))
