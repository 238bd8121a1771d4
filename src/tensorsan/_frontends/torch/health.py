"""Measures some of each optimizer's updates, and emits the records from which their health is judged."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorsan._frontends.torch import health_private, private
from tensorsan._frontends.torch.dtypes import REALS
from tensorsan._frontends.torch.health_casts import Casts
from tensorsan._frontends.torch.health_optimizers import SUMS_OF_SQUARES, plain_part
from tensorsan._frontends.torch.health_readback import Readback
from tensorsan._frontends.torch.health_samples import SampledGroup, sample_groups
from tensorsan._trace import thresholds
from tensorsan._trace.health_records import MomentOverflow, NarrowedGradient, UpdateSample
from tensorsan._trace.places import Place
from tensorsan._trace.records import Record

Names = Callable[[Sequence[Tensor]], Sequence[str]]

_LARGE_IN_FLOAT16, _LARGE = 256.0, 1e16
"""A smaller gradient has a finite square, and in a wider format so has the sum of a row of them."""
_TURNS_OF_OTHERS = 5
"""Another optimizer may step this often before the one that is due does, as a GAN's critic does."""
_MOST_NEW_OPTIMIZERS = 512
"""A program that makes an optimizer for each inner loop would otherwise have all of its updates sampled."""


class _Begun(NamedTuple):
    step: int
    place: Callable[[], Place]
    loss_scale: float | None = None
    readback: Readback | None = None
    groups: Sequence[SampledGroup] = ()


@dataclass
class _Followed:
    number: int
    updates: int = 0
    is_due: bool = True
    state: int = 0
    """The address of the optimizer's state, which loading replaces."""
    is_state_new: bool = True
    large_gradient: float = _LARGE
    """The least that makes it worth reading all of the moments."""
    begun: _Begun | None = None
    names: dict[int, str] = field(default_factory=dict)


class HealthMeter:
    """`is_due` takes an optimizer's number and how many updates it has made."""

    def __init__(self, names: Names, is_due: Callable[[int, int], bool], emit: Callable[[Record], None]) -> None:
        self._names, self._is_due, self._emit = names, is_due, emit
        self._followed: weakref.WeakKeyDictionary[object, _Followed] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._on_the_way: collections.deque[tuple[Readback, Callable[[], Iterator[Record]]]] = collections.deque()
        self._process = os.getpid()
        self.casts = Casts()
        self._updates_to_watch = 0

    @property
    def wants_backward(self) -> bool:
        """Whether the next backward pass leads to a sampled update, and should run under `casts.watching`."""
        return self._updates_to_watch > 0

    def before_update(
        self, optimizer: Any, step: int, place: Callable[[], Place], loss_scale: Callable[[], float | None]
    ) -> None:
        if (followed := self._followed.get(optimizer)) is None:
            followed = self._followed[optimizer] = _Followed(next(self._numbers))
        if followed.state != id(optimizer.state):
            followed.state, followed.is_state_new, followed.is_due = id(optimizer.state), True, True
        followed.begun = _Begun(step, place)
        if followed.is_due and self._can_afford(followed) and not private.is_capturing():
            readback, scale = Readback(), loss_scale()
            with _unobserved():
                groups = sample_groups(optimizer, followed.updates // thresholds.SAMPLE_PERIOD, readback)
            followed.begun = _Begun(step, place, scale, readback, groups)

    def after_update(self, optimizer: Any, largest_gradient: float) -> None:
        if (followed := self._followed.get(optimizer)) is None or (begun := followed.begun) is None:
            return
        followed.begun = None
        is_finite = largest_gradient < math.inf
        if is_finite and (
            begun.readback or (largest_gradient > followed.large_gradient and not private.is_capturing())
        ):
            with _unobserved():
                self._measure(optimizer, followed, begun, largest_gradient)
        if self._on_the_way:
            self.collect()
        followed.updates += is_finite
        followed.is_due = self._is_due(followed.number, followed.updates)
        self._updates_to_watch -= 1
        if followed.is_due and self._can_afford(followed):
            self._updates_to_watch = 1 + _TURNS_OF_OTHERS * (len(self._followed) - 1)
        elif not self._updates_to_watch:
            self.casts.take()

    def cancel(self, optimizer: Any) -> None:
        if followed := self._followed.get(optimizer):
            followed.begun = None

    def collect(self, *, wait: bool = False) -> None:
        """Emit the samples that have reached the host."""
        if self._on_the_way and self._process != os.getpid():
            # A fork cannot ask its parent's GPU.
            self._on_the_way.clear()
        while self._on_the_way and not private.is_capturing() and self._on_the_way[0][0].has_arrived(wait=wait):
            for record in self._on_the_way.popleft()[1]():
                self._emit(record)

    def _can_afford(self, followed: _Followed) -> bool:
        is_early = followed.updates < thresholds.FIRST_SAMPLED_UPDATES
        return not is_early or followed.number < _MOST_NEW_OPTIMIZERS or followed.number % thresholds.SAMPLE_PERIOD == 0

    def _measure(self, optimizer: Any, followed: _Followed, begun: _Begun, largest_gradient: float) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if followed.names.keys() != set(map(id, weights)):
            followed.names = dict(zip(map(id, weights), self._names(weights), strict=True))
        readback, name, place = begun.readback or Readback(), type(optimizer).__name__, begun.place()
        if begun.readback:
            has_float16 = any(weight.dtype is torch.float16 for weight in weights)
            followed.large_gradient = _LARGE_IN_FLOAT16 if has_float16 else _LARGE
        for group in begun.groups:
            group.after(optimizer, followed.names)
        casts = [readback.add([sums]) for sums in self.casts.take()] if begun.readback else []
        # A fused optimizer is called even for a step that its loss scaler skips.
        found_inf = getattr(optimizer, "found_inf", None)
        skipped = readback.add_numbers([found_inf]) if type(found_inf) is Tensor else None
        moments: list[_Moments] = []
        if followed.is_state_new or largest_gradient > followed.large_gradient:
            moments = _largest_moments(optimizer, followed.names, readback)
            followed.is_state_new, followed.large_gradient = False, max(followed.large_gradient, largest_gradient)
        readback.send()
        overflow = functools.partial(MomentOverflow, name, begun.step, place, largest_gradient=largest_gradient)
        sample = functools.partial(UpdateSample, followed.number, name, begun.step, place)
        groups, scale = begun.groups, begun.loss_scale

        def records() -> Iterator[Record]:
            if skipped is not None and readback[skipped].any():
                return
            for each in moments:
                peaks = zip(each.names, readback[each.slot].tolist(), strict=True)
                if names := [name for name, peak in peaks if peak == math.inf]:
                    yield overflow(names, REALS[each.dtype][0], each.moment)
            if samples := [found for group in groups if (found := group.samples())]:
                narrowed = [NarrowedGradient(*readback[slot].tolist()) for slot in casts]
                yield sample(samples, scale, largest_gradient, narrowed)

        self._process = os.getpid()
        self._on_the_way.append((readback, records))


class _Moments(NamedTuple):
    moment: str
    dtype: torch.dtype
    names: list[str]
    slot: int


def _largest_moments(optimizer: Any, name_of: dict[int, str], readback: Readback) -> list[_Moments]:
    """Reads every element, since one gradient that is too large freezes one weight."""
    found: dict[tuple[str, torch.dtype, torch.device], dict[str, Tensor]] = {}
    for weight, state in optimizer.state.items():
        for moment in filter(state.__contains__, SUMS_OF_SQUARES) if id(weight) in name_of else ():
            part = plain_part(state[moment])
            if part is not None and part.is_floating_point() and part.itemsize > 1 and _has_values(part):
                found.setdefault((moment, part.dtype, part.device), {})[name_of[id(weight)]] = part
    return [
        _Moments(moment, dtype, list(parts), readback.add_numbers(health_private.largest_magnitudes([*parts.values()])))
        for (moment, dtype, _), parts in found.items()
    ]


def _has_values(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and bool(tensor.numel() and tensor.data_ptr())


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    # A step may run under autocast, whose `cat` refuses the other 16-bit format.
    with private.unobserved(), torch.no_grad(), health_private.no_autocast():
        yield
