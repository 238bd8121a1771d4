"""The health of a PyTorch run that no tracer watches, for the guard."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tensorsan._analyses.health import Health, HealthNews
from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.health import HealthMeter, Names
from tensorsan._patching import wrap
from tensorsan._report import Note
from tensorsan._trace.frames import hide_own_frames
from tensorsan._trace.health_records import ClipNorm
from tensorsan._trace.places import Place


class TrainingHealth:
    """It holds optimizers weakly, and never raises: a failure of its own becomes a warning."""

    def __init__(self, names: Names, ignore: Iterable[str] = ()) -> None:
        self._names, self._health = names, Health(ignore)
        self._meter = HealthMeter(names, self._health.is_due, self._health.take)
        self._unpatch: Callable[[], object] | None = None
        self._failures: list[Note] = []
        self._has_failed = False

    @private.uncompiled
    def before_update(
        self, optimizer: Optimizer, step: int, place: Callable[[], Place], loss_scale: float | None = None
    ) -> None:
        """Call it just before the optimizer's step. `place` may be called as late as in `after_update`."""
        try:
            self._meter.before_update(optimizer, step, place, lambda: loss_scale)
        except Exception as error:
            self._give_up(error)

    @private.uncompiled
    def after_update(self, optimizer: Optimizer, largest_gradient: float) -> None:
        """Call it right after the step."""
        try:
            self._meter.after_update(optimizer, largest_gradient)
        except Exception as error:
            self._give_up(error)
        if self._meter.wants_backward != (self._unpatch is not None):
            self._watch_backward(self._unpatch is None)

    def cancel(self, optimizer: Optimizer) -> None:
        """The update was called off."""
        self._meter.cancel(optimizer)

    def clipped(self, norm: float, step: int, place: Callable[[], Place], weights: Sequence[Tensor] = ()) -> None:
        """Clipping got this norm from the finite gradients of these weights."""
        if math.isinf(norm):
            self._health.take(ClipNorm(norm, step, place(), self._names(weights) if weights else ()))

    def news(self) -> HealthNews:
        self._collect(wait=False)
        news = self._health.news()
        if self._failures:
            news, self._failures = dataclasses.replace(news, warnings=(*news.warnings, *self._failures)), []
        return news

    def flush(self) -> None:
        """Wait for the samples that are still on a GPU, and judge them. Until the next update nothing is patched."""
        self._collect(wait=True)
        self._watch_backward(False)

    def _collect(self, wait: bool) -> None:
        try:
            self._meter.collect(wait=wait)
        except Exception as error:
            self._give_up(error)

    def _watch_backward(self, watch: bool) -> None:
        """The patch is there only for the passes that lead to a sampled update."""
        if self._unpatch:
            self._unpatch()
        self._unpatch = None
        if watch:
            module, name = private.BACKWARD
            undo = wrap(sys.modules[module], name, functools.partial(_watching_casts, weakref.ref(self._meter)))
            self._unpatch = weakref.finalize(self, undo)

    def _give_up(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._failures.append(Note(f"The health of training is not checked: {type(error).__name__}: {error}"))


def _watching_casts(find: Callable[[], HealthMeter | None], run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def wrapper(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return run_backward(roots, *args, **kwargs)
        meter = find()
        trains = kwargs.get("accumulate_grad", True) and private.running_node() is None
        try:
            with meter.casts.watching(roots) if meter and meter.wants_backward and trains else contextlib.nullcontext():
                return run_backward(roots, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return private.uncompiled(wrapper, callees_too=False)
