"""What a step changes on its way to the update, saved so that it can run again: random state, modes and buffers."""

from __future__ import annotations

import ctypes
import functools
import random
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorsan._guard.torch import deepspeed, private
from tensorsan._views.torch_memory import is_freed

# Each kind of generator, with how to read its state and how to set it.
_GENERATORS: dict[type, tuple[Any, Any]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.BitGenerator: (lambda bits: bits.state, lambda bits, state: setattr(bits, "state", state)),
    deepspeed.Engine: (deepspeed.Engine.counters, deepspeed.Engine.set_counters),
}
_AUTOCASTS = "cpu", "cuda"
_TWISTER_BYTES = 625 * 4


def generators_in(named: Iterable[tuple[str, object]]) -> list[object]:
    items = (item.bit_generator if isinstance(item, np.random.Generator) else item for _, item in named)
    return [item for item in items if isinstance(item, tuple(_kinds())) and type(item) is not random.SystemRandom]


def _kinds() -> dict[type, tuple[Any, Any]]:
    """An Accelerator counts the micro-batches to tell which one updates, so it is rewound like a generator."""
    if accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        return _GENERATORS | {accelerator: (_accumulation_of, _set_accumulation)}
    return _GENERATORS


def _accumulation_of(accelerator: Any) -> tuple[int, bool]:
    return accelerator.step, accelerator.sync_gradients


def _set_accumulation(accelerator: Any, state: tuple[int, bool]) -> None:
    accelerator.step, accelerator.sync_gradients = state


class RandomState:
    def __init__(self, own: Sequence[object] = ()) -> None:
        self.python, self.numpy, self.cpu = random.getstate(), _numpy_state(), torch.get_rng_state()
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        self.gpus = [generator.get_state() for generator in gpus]
        self._own = [
            (generator, write, read(generator))
            for generator in own
            for kind, (read, write) in _kinds().items()
            if isinstance(generator, kind)
        ]

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        for generator, state in zip(torch.cuda.default_generators, self.gpus, strict=False):
            generator.set_state(state)
        for own, write, state in self._own:
            write(own, state)


def _numpy_state() -> Any:
    """Reading it takes longer than all the rest, so it is read only if it has moved."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    return _numpy_state_at(ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES))


@functools.lru_cache(maxsize=1)
def _numpy_state_at(memory: bytes) -> Any:
    return np.random.get_state(legacy=False)


class Modes:
    """A step may switch these by plain calls, and be cut short before it switches them back.

    With several optimizers, that includes which `weights` require a gradient.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights, self._trained = weights, [weight.requires_grad for weight in weights]
        self._grad = torch.is_grad_enabled()
        self._autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCASTS]

    def restore(self) -> None:
        for weight, trained in zip(self._weights, self._trained, strict=True):
            if weight.requires_grad != trained:
                weight.requires_grad_(trained)
        torch.set_grad_enabled(self._grad)
        for kind, (enabled, dtype) in zip(_AUTOCASTS, self._autocast, strict=True):
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        # A cached cast would hide the op in which a weight overflows.
        torch.clear_autocast_cache()


class BufferCopy:
    """Its memory is used again for each step."""

    def __init__(self) -> None:
        self._slots: Sequence[tuple[dict[str, Any], str]] = ()
        self._found: list[Any] = []
        self._layout: list[object] = []
        self._groups: list[tuple[list[int], list[Tensor]]] = []
        """Places and their copies, by dtype and device: one launch serves only tensors that agree in both."""

    def take(self, slots: Sequence[tuple[dict[str, Any], str]]) -> None:
        self._slots = slots
        found = self._found = [table.get(key) for table, key in slots]
        layout: list[object] = [
            each is not None and not is_freed(each) and (each.shape, each.dtype, each.get_device()) for each in found
        ]
        if layout != self._layout:
            self._allocate(layout)
        if self._groups:
            with torch.no_grad():
                for places, copies in self._groups:
                    _copy(copies, [found[place] for place in places])

    def is_of(self, slots: Sequence[tuple[dict[str, Any], str]]) -> bool:
        return slots is self._slots

    def restore(self) -> None:
        for (table, key), buffer in zip(self._slots, self._found, strict=True):
            table[key] = buffer
        for places, copies in self._groups:
            for place, copy in zip(places, copies, strict=True):
                if is_freed(buffer := self._found[place]):
                    continue
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    _put_back(buffer, copy)

    def _allocate(self, layout: list[object]) -> None:
        groups: dict[object, tuple[list[int], list[Tensor]]] = {}
        with torch.inference_mode(False), torch.no_grad():
            for place, buffer in enumerate(self._found):
                if layout[place]:
                    places, copies = groups.setdefault(
                        (buffer.dtype, buffer.device, buffer.layout, type(buffer)), ([], [])
                    )
                    places.append(place)
                    copies.append(buffer.clone())
        self._layout, self._groups = layout, list(groups.values())


def _copy(targets: list[Tensor], sources: list[Any]) -> None:
    if type(targets[0]) is Tensor and targets[0].layout is torch.strided and not targets[0].is_quantized:
        private.copy_all(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def _put_back(buffer: Tensor, copy: Tensor) -> None:
    if buffer.shape != copy.shape:  # an observer resizes its buffers when it first sees data
        buffer.resize_(copy.shape)
    # An expanded tensor, as position ids often are, cannot be written as a whole.
    for axis, stride in enumerate(buffer.stride() if buffer.layout is torch.strided else ()):
        if not stride and buffer.numel():
            buffer, copy = buffer.narrow(axis, 0, 1), copy.narrow(axis, 0, 1)
    # Through `data`, or a graph that has saved the buffer would refuse its backward pass.
    buffer.data.copy_(copy)
