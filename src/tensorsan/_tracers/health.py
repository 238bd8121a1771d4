"""The health of a PyTorch run that no tracer watches, for the guard."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from tensorsan._analyses.health import Health, HealthNews
from tensorsan._trace.places import Place


class TrainingHealth:
    def __init__(self, names: Callable[[Sequence[Tensor]], Sequence[str]]) -> None:
        self._health = Health()

    def before_update(
        self, optimizer: Optimizer, step: int, place: Callable[[], Place], loss_scale: float | None = None
    ) -> None:
        """Call it just before the optimizer's step."""

    def after_update(self, optimizer: Optimizer, largest_gradient: float) -> None:
        """Call it right after the step."""

    def cancel(self, optimizer: Optimizer) -> None:
        """The update was called off."""

    def clipped(self, norm: float, step: int, place: Callable[[], Place], weights: Sequence[Tensor] = ()) -> None:
        """Clipping got this norm from the finite gradients of these weights."""

    def news(self) -> HealthNews:
        return self._health.news()

    def flush(self) -> None:
        """Wait for the samples that are still on a GPU, and judge them."""
