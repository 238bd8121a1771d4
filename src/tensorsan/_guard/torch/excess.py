"""Measures how large a model call's inputs, activations, loss and output gradients are, row by row."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from tensorsan._frontends.torch.leaves import leaves
from tensorsan._frontends.torch.private import COMPILED_CHILD
from tensorsan._guard.torch import parallel
from tensorsan._guard.torch.model_calls import ModelCall
from tensorsan._views.pytrees import Leaves

_MOST_SECONDS = 5.0
"""No forward pass starts after this long, save the first two, which are the experiment."""
_MOST_PASSES = 96
"""Most are on a few rows: all of those together cost about two passes of one call."""
_GROUPS = 16


class Size(NamedTuple):
    """The largest finite magnitudes of one tensor."""

    peak: float
    rows: tuple[float, ...]
    """For each sample, or empty if the tensor has no row for each."""


class Pass(NamedTuple):
    """What one forward pass computed."""

    layers: dict[str, Size]
    """Each module's output, in the order in which they finished."""
    output: Size
    loss: float | None
    """The loss, if the model computes its own."""
    pull: float
    """The output times its gradient: how fast the step's loss, with its loss scale, grows as the output is scaled."""


def batch_size(call: ModelCall) -> int:
    """The most common length of the arguments; of several, the first."""
    lengths = collections.Counter(len(leaf) for _, leaf in call.inputs if _is_dense(leaf) and leaf.dim())
    return max(lengths, key=lengths.__getitem__, default=0)


def sizes(found: Leaves, rows: int) -> dict[str, Size]:
    """Of the floating-point arrays. An integer is mostly an index, whose size means nothing."""
    return {path: size for path, leaf in found if (size := size_of(leaf, rows))}


def size_of(leaf: object, rows: int) -> Size | None:
    if isinstance(leaf, np.ndarray) and leaf.dtype.char in "efd":
        leaf = torch.tensor(np.ascontiguousarray(leaf))
    if not (isinstance(leaf, Tensor) and _is_dense(leaf) and leaf.is_floating_point() and leaf.numel()):
        return None
    if leaf.dtype.itemsize == 1:
        return None
    by_row = leaf.dim() > 0 and len(leaf) == rows
    values = leaf.detach().reshape(rows if by_row else 1, -1)
    # Two reductions make no copy, which `abs` of a language model's logits would.
    peaks = torch.maximum(values.amax(1), -values.amin(1)).tolist()
    if not all(map(math.isfinite, peaks)):
        peaks = [row.nan_to_num(0.0, 0.0, 0.0).abs().max().item() for row in values]
    return Size(max(peaks), tuple(peaks) if by_row else ())


class Runner:
    """Runs calls again on today's weights, within one budget. A pass that fails or is over budget gives None."""

    def __init__(self, models: Mapping[str, Module], *, is_alone: bool) -> None:
        self._names = {
            module: f"{prefix.rstrip('.')}.{name}".strip(".").replace(f"{COMPILED_CHILD}.", "")
            for prefix, model in models.items()
            for name, module in model.named_modules()
        }
        self._passes, self._is_alone = 0, is_alone
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._done: dict[ModelCall, Pass | None] = {}
        self.failure: str | None = None
        """Why the first whole pass that gave None did so."""

    def measure(self, call: ModelCall) -> Pass | None:
        if call not in self._done:
            self._done[call] = self._measure(call)
        return self._done[call]

    def losses_of_rows(self, call: ModelCall, above: float) -> tuple[float, ...]:
        """Each row's own loss, or its group's where that is not `above` or the budget ends. Empty if none can run."""
        count = batch_size(call)
        losses, pending = [0.0] * count, [range(count)] if count > 1 else []
        while pending:
            whole = pending.pop()
            width = math.ceil(len(whole) / _GROUPS)
            groups = [whole[start : start + width] for start in range(0, len(whole), width)]
            found = []
            for group in groups:
                try:
                    loss = _loss_in(self._run(call, group, count))
                except Exception:  # such as a batch norm that is given one row
                    return () if len(whole) == count else tuple(losses)
                # A row whose labels are all ignored has a loss of 0/0.
                found.append(0.0 if loss is None or math.isnan(loss) else abs(loss))
            for group, loss in zip(groups, found, strict=True):
                losses[group.start : group.stop] = [loss] * len(group)
            high = [group for group, loss in zip(groups, found, strict=True) if loss > above]
            if width > 1 and len(high) <= _GROUPS // 4:
                pending += high
        return tuple(losses)

    def _measure(self, call: ModelCall) -> Pass | None:
        rows, layers = batch_size(call), dict[str, Size]()
        try:
            if reason := call.why_unreplayable():
                self.failure = self.failure or reason
                return None
            with self._hooked(call.module, functools.partial(self._note, layers, rows)):
                output = self._run(call)
            return Pass(layers, _largest(output, rows) or Size(0.0, ()), _loss_in(output), _pull(output, call))
        except parallel.NeedsOtherRanksError:
            self.failure = self.failure or "a forward pass needs the other ranks"
            return None
        except Exception as error:  # the user's model, which may also run out of memory
            self.failure = self.failure or f"it raised {type(error).__name__}: {error}"
            return None

    def _run(self, call: ModelCall, rows: Sequence[int] | None = None, count: int = 0) -> Any:
        self._passes += 1
        if self._passes > _MOST_PASSES or (self._passes > 2 and time.monotonic() > self._deadline):
            raise TimeoutError("the time for replays is spent")
        if self._is_alone:
            return call.run(rows=rows, batch_size=count)
        if (replica := parallel.replica_in(call.module)) is None:
            raise parallel.NeedsOtherRanksError
        with parallel.without_collectives():
            return call.run(replica, rows=rows, batch_size=count)

    def _note(self, layers: dict[str, Size], rows: int, module: Module, _: object, output: object) -> None:
        name, size = self._names.get(module, ""), _largest(output, rows)
        if name and size and (name not in layers or size.peak > layers[name].peak):
            layers[name] = size

    @contextlib.contextmanager
    def _hooked(self, model: Module, hook: Any) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(hook))
            yield


def _largest(output: object, rows: int) -> Size | None:
    """A loss among the outputs is left out: its size is no activation's."""
    found = [(path, leaf) for path, leaf in leaves(output, "") if isinstance(leaf, Tensor) and leaf.dim()]
    return max(sizes(found, rows).values(), default=None)


def _pull(output: object, call: ModelCall) -> float:
    pairs = [(leaf, call.output_gradients.get(path)) for path, leaf in leaves(output, "output")]
    products = (leaf.float() * gradient for leaf, gradient in pairs if gradient is not None and _is_dense(leaf))
    return sum(float(product.real.sum()) for product in products)


def _loss_in(output: object) -> float | None:
    numbers = {
        path: leaf
        for path, leaf in leaves(output, "")
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.dim()
    }
    # The first is the total, by the custom of transformers, unless one is called so.
    path = next((path for path in numbers if path.strip(".[]'\"") == "loss"), next(iter(numbers), None))
    return None if path is None else float(numbers[path])


def _is_dense(leaf: object) -> bool:
    plain = type(leaf) in (Tensor, torch.nn.Parameter)
    return plain and isinstance(leaf, Tensor) and leaf.layout is torch.strided and not (leaf.is_nested or leaf.is_meta)
