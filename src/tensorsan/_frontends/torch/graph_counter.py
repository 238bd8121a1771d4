"""Adds censuses to a CUDA graph that is being captured, many to a launch."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tensorsan._census import cuda
from tensorsan._census.cuda import GraphCensuses
from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.counter import EMPTY, Counter
from tensorsan._frontends.torch.dtypes import CODES
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue

SMALL = 1 << 18
"""Bytes that are quicker to count than to reason about."""
_BATCH, _PAGE = 256, 4096
_SLOTS_BYTES = _BATCH * GraphCensuses.SLOT_BYTES


class _Request(NamedTuple):
    value: TensorValue
    view: tuple[Any, ...]
    storage: Any
    """Held, so that no later op of the graph is given its memory."""
    base: int


class Page:
    """Censuses on one stream, whose results lie side by side.

    They lie in the graph's own pool, as a temporary does. So the graphs of a pool share that memory, and it goes with
    them. It is good only until the next replay.
    """

    def __init__(self, index: int, memory: torch.Tensor) -> None:
        self.censuses = GraphCensuses(cuda.device(index).gpu)
        self.slots = memory.data_ptr()
        self.address = self.slots + _SLOTS_BYTES
        self.count = 0

    @property
    def size(self) -> int:
        return self.count * GraphCensuses.RESULT_BYTES


class GraphCounter(Counter):
    """No value is ever settled here. One that gets no row takes its counts from its op's operands."""

    def __init__(self, outer: Counter, index: int, most_held: int) -> None:
        super().__init__()
        self.devices, self.index = outer.devices, index
        self.obstacle = _obstacle()
        """Why no census can be captured, if none can."""
        self.works = self.obstacle is None and self._open(index) is not None
        self.pages: list[Page] = []
        self.rows: dict[TensorValue, tuple[int, int]] = {}
        """The page of each value's census, and its number there."""
        self.outside: weakref.WeakSet[Any] = weakref.WeakSet()
        """Storages that are older than the graph, and so cost nothing to hold."""
        self.spared: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those of them, such as weights and caches, of which only small parts are counted."""
        self._most_held = most_held
        self._waiting: dict[int, list[_Request]] = {}
        self._held: dict[int, int] = {}
        self._open_pages: dict[int, int] = {}
        self._memory: list[torch.Tensor] = []
        self._in_block = False

    def count(self, value: TensorValue, tensor: torch.Tensor, maker: PendingOp | None = None) -> None:
        if not value.size:
            value.settle(EMPTY)
            return
        storage = tensor.untyped_storage()
        if not self.works or tensor.get_device() != self.index or (tensor.nbytes > SMALL and storage in self.spared):
            return
        assert value.format is not None
        view = tensor.data_ptr(), CODES[value.format.name], tuple(tensor.shape), tensor.stride()
        self._waiting.setdefault(private.raw_stream(self.index), []).append(
            _Request(value, view, storage, storage.data_ptr())
        )
        self._held[id(storage)] = 0 if storage in self.outside else storage.nbytes()
        self._launch_if_full()

    @contextlib.contextmanager
    def batch(self, *, wanted: bool = True) -> Iterator[None]:
        """The tensors of one op are all alive anyway."""
        self._in_block = True
        try:
            yield
        finally:
            self._in_block = False
            self._launch_if_full()

    def launch_before_writing(self, storages: set[int]) -> None:
        """Takes the ids of the storages that the next kernel on this stream writes."""
        if not storages.isdisjoint(self._held):
            self._launch_now(storages)

    def close(self) -> None:
        """Every stream has joined this one by now."""
        try:
            self._launch_now(set(self._held))
        finally:
            self._waiting.clear()
            self._memory.clear()

    def _launch_if_full(self) -> None:
        waiting = self._waiting.get(private.raw_stream(self.index), ())
        if not self._in_block and (len(waiting) >= _BATCH or sum(self._held.values()) > self._most_held):
            self._launch_now(set())

    def _launch_now(self, from_any_stream: set[int]) -> None:
        """Only this stream gets work: another may have joined it for good."""
        stream = private.raw_stream(self.index)
        requests = self._waiting.pop(stream, [])
        for others in self._waiting.values():
            requests += [each for each in others if id(each.storage) in from_any_stream]
            others[:] = [each for each in others if id(each.storage) not in from_any_stream]
        kept = {id(each.storage) for others in self._waiting.values() for each in others}
        self._held = {key: size for key, size in self._held.items() if key in kept}
        # A storage that was resized, as FSDP frees its weights, has given its memory away.
        requests = [each for each in requests if each.storage.data_ptr() == each.base]
        for start in range(0, len(requests), _BATCH):
            batch = requests[start : start + _BATCH]
            number = self._page_for(stream, len(batch))
            page = self.pages[number]
            page.censuses.put_many([each.view for each in batch], stream, page.slots, page.address + page.size)
            self.rows.update((each.value, (number, row)) for row, each in enumerate(batch, page.count))
            page.count += len(batch)

    def _page_for(self, stream: int, count: int) -> int:
        if stream not in self._open_pages or self.pages[self._open_pages[stream]].count + count > _PAGE:
            self._memory.append(page_memory(self.index))
            self._open_pages[stream] = len(self.pages)
            self.pages.append(Page(self.index, self._memory[-1]))
        return self._open_pages[stream]


def _obstacle() -> str | None:
    # It unmaps a graph's temporaries before the replay ends, and the results of the censuses with them.
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        return "PyTorch's allocator is cudaMallocAsync"
    return cuda.unavailable()


def page_memory(index: int) -> torch.Tensor:
    """Other graphs use it too, so each replay zeroes its slots."""
    with private.unobserved():
        memory = torch.empty(_SLOTS_BYTES + _PAGE * GraphCensuses.RESULT_BYTES, dtype=torch.uint8, device=index)
        memory[:_SLOTS_BYTES].zero_()
    return memory
