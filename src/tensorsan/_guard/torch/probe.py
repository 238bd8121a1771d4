"""Counts a step's tensors together, with as little Python as possible for each."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, UntypedStorage

from tensorsan._census import Counts, census, cpu, cuda
from tensorsan._census.codes import NOTHING
from tensorsan._frontends.torch.dtypes import CODES, FORMATS
from tensorsan._frontends.torch.private import raw_stream
from tensorsan._guard.torch.private import local_part
from tensorsan._views.torch_memory import is_freed

_PLAIN = {Tensor, torch.nn.Parameter}
_CODES = {dtype: CODES[format.name] for dtype, format in FORMATS.items()}
_DTYPE, _SHAPE, _BYTES = attrgetter("dtype"), attrgetter("shape"), attrgetter("nbytes")

_Label = TypeVar("_Label")
_Described = tuple[list[Any], int | None]
"""Requests for the queue of this GPU; or None, if that cannot count them all."""


class Probe:
    """`start` returns at once for tensors on one GPU, and `finish` waits. It serves one thread."""

    def __init__(self) -> None:
        self.alarm: Tensor | None = None
        """Between the two, if that GPU counts everything: a float there, which becomes 1 if anything is not finite."""
        self._lanes: dict[int, tuple[cuda.Queue, Tensor]] = {}
        self._lane: tuple[cuda.Queue, Tensor] | None = None
        self._known: dict[int, Counts] = {}
        self._weights: Sequence[Tensor] = ()
        self._places: list[tuple[int, int, int]] = []
        self._description: _Described = [], None

    def start(
        self, tensors: Sequence[Tensor], weights: Sequence[Tensor] = (), limits: Sequence[tuple[int, float]] = ()
    ) -> None:
        """The weights come last. They are told apart since they stay where they are, and are described only once.

        `limits` has, for runs of tensors from the first on, their number and a magnitude that sets the alarm too.
        """
        if self._lane:
            self.finish()
        self._known = {}
        requests, gpu = _on_one_gpu(tensors)
        if weights:
            more, same_gpu = self._described(weights)
            requests, gpu = requests + more, gpu if gpu == same_gpu else None
        if gpu is None or len(requests) > cuda.Queue.capacity:
            gpu, requests = self._sort_out(_plain([*tensors, *weights]), len(tensors))
        self._lane = None if gpu is None else self._lanes.get(gpu) or self._open(gpu)
        self.alarm = self._lane[1] if self._lane and not self._known else None
        if gpu is not None and self._lane:
            queue, alarm = self._lane
            stream, start = raw_stream(gpu), 0
            for count, limit in (*(() if self._known else limits), (len(requests), math.inf)):
                if run := requests[start : start + count]:
                    queue.put_many(run, stream, alarm.data_ptr(), limit)
                start += count

    def finish(self) -> list[Counts]:
        """The counts in order. Their `first_bad` is only good for its sign."""
        counts = self._lane[0].take(True) if self._lane else []
        self._lane = None
        for place, known in self._known.items():
            counts.insert(place, known)
        return counts

    def silence(self) -> None:
        for _, alarm in self._lanes.values():
            alarm.zero_()

    def _described(self, weights: Sequence[Tensor]) -> _Described:
        parts = _plain(weights)
        # A storage that was freed and given fewer bytes may lie where it did.
        capacities = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, parts))
        try:
            places = list(zip(map(Tensor.data_ptr, parts), map(_BYTES, parts), capacities, strict=True))
        except RuntimeError:
            return [], None
        if weights is not self._weights or places != self._places:
            self._weights, self._places, self._description = weights, places, _on_one_gpu(parts)
        return self._description

    def _sort_out(self, tensors: Sequence[Tensor], first_weight: int) -> tuple[int | None, list[Any]]:
        """Count right away all but the plain tensors of one GPU, and return the requests for those."""
        main, requests = None, list[Any]()
        for place, tensor in enumerate(tensors):
            freed = is_freed(tensor)
            request = [] if freed else _requests([tensor])
            gpu = _gpu_of(tensor) if request else None
            if gpu is not None and main in (None, gpu) and len(requests) < cuda.Queue.capacity:
                main = gpu
                requests += request
            elif freed and place >= first_weight:
                # An offloaded weight is back before it is used. A freed gradient is refused, below.
                self._known[place] = NOTHING
            else:
                self._known[place] = _count_now(tensor, request)
        return main, requests

    def _open(self, gpu: int) -> tuple[cuda.Queue, Tensor]:
        with torch.inference_mode(False):
            alarm = torch.zeros((), dtype=torch.float32, device=torch.device("cuda", gpu))
        return self._lanes.setdefault(gpu, (cuda.Queue(gpu), alarm))


class CountQueue(Generic[_Label]):
    """Counts plain tensors one by one. On a GPU it neither waits nor keeps them: the stream's order makes that safe."""

    def __init__(self) -> None:
        self._lanes: dict[int, tuple[cuda.Queue, deque[_Label]]] = {}
        self._counted: list[tuple[_Label, Counts]] = []

    def put(self, tensor: Tensor, label: _Label) -> None:
        if not (tensor := local_part(tensor)).numel():
            return
        request = _requests([tensor])
        if not request or (gpu := _gpu_of(tensor)) is None:
            self._counted.append((label, _count_now(tensor, request)))
            return
        queue, labels = self._lanes.get(gpu) or self._lanes.setdefault(gpu, (cuda.Queue(gpu), deque()))
        if len(labels) == cuda.Queue.capacity:
            self._counted = self.take(wait=True)
        queue.put_many(request, raw_stream(gpu))
        labels.append(label)

    def take(self, *, wait: bool) -> list[tuple[_Label, Counts]]:
        """All the counts not yet taken, or without waiting those that are in."""
        counted, self._counted = self._counted, []
        for queue, labels in self._lanes.values():
            if labels:
                counted += [(labels.popleft(), counts) for counts in queue.take(wait)]
        return counted


def is_plain(tensor: Tensor) -> bool:
    """Whether it, or its shard, is dense floating-point memory. A quantized subclass may hold codes typed as floats."""
    part = local_part(tensor)
    if type(part) not in _PLAIN or part.dtype not in FORMATS:
        return False
    return part.layout is torch.strided and not (part.is_meta or part.is_nested or is_freed(part))


def _count_now(tensor: Tensor, request: list[Any]) -> Counts:
    if request and tensor.is_cpu:
        return cpu.count(*request[0])
    found = census(tensor)
    return Counts(found.nan, found.posinf, found.neginf, max_abs=found.max_abs, first_bad=-found.finite)


def _plain(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors if _PLAIN.issuperset(map(type, tensors)) else list(map(local_part, tensors))


def _on_one_gpu(tensors: Sequence[Tensor]) -> _Described:
    tensors = _plain(tensors)
    gpu = _gpu_of(tensors[0]) if len(set(map(Tensor.get_device, tensors))) == 1 else None
    requests = [] if gpu is None or any(map(is_freed, tensors)) else _requests(tensors)
    return requests, gpu if requests else None


def _requests(tensors: Sequence[Tensor]) -> list[Any]:
    """None at all if any tensor is unusual. Every loop here runs in C."""
    if not _PLAIN.issuperset(map(type, tensors)):
        return []
    codes = map(_CODES.__getitem__, map(_DTYPE, tensors))
    try:
        addresses = list(map(Tensor.data_ptr, tensors))
        return list(zip(addresses, codes, map(_SHAPE, tensors), map(Tensor.stride, tensors), strict=True))
    except (RuntimeError, KeyError):
        return []


def _gpu_of(tensor: Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda and not cuda.unavailable() else None
