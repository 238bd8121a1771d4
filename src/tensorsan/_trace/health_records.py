"""The records from which the health of training is judged: samples of one update, and overflows around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tensorsan._trace.places import Place
from tensorsan._trace.records import Record
from tensorsan.formats import Format

Floats = NDArray[Any]
"""One dimension of float32 or float64, whatever format the values came from."""


@dataclass(frozen=True)
class Settings:
    """What is known of an optimizer's rule. The analysis tests it on the samples before it relies on it."""

    rule: str = "unknown"
    """One of "adam", "sgd" and "unknown". An unknown one is judged by how its weights moved."""
    rate: float | None = None
    """The learning rate of this update."""
    planned_rate: float | None = None
    """The rate to which a schedule will warm up."""
    beta1: float = 0.0
    """The decay of the first moment, or SGD's momentum."""
    beta2: float = 0.0
    """The decay of the second moment."""
    eps: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    rounds_to_nearest: bool = False
    """Whether it is known to use neither stochastic rounding nor a remainder that it carries to the next step."""


@dataclass(frozen=True)
class WeightSamples:
    """The same few elements of one or more parameters that share a format and settings, laid end to end."""

    names: Sequence[str]
    sizes: Sequence[int]
    """How many elements each parameter has, or stands for if others were left out."""
    counts: Sequence[int]
    """How many of them are sampled: at least 1, and 64 or more where there are as many."""
    format: Format
    before: Floats
    after: Floats
    gradient: Floats | None = None
    """With no loss scale in it."""
    settings: Settings = Settings()
    wanted: Floats | None = None
    """The update before it was rounded into the weights, where the framework has it."""
    first_moment: Floats | None = None
    """After the update, as is the second. For SGD it is the momentum."""
    second_moment: Floats | None = None
    moment_format: Format | None = None
    moment_name: str = "exp_avg_sq"
    """What the optimizer calls its second moment."""
    moment_steps: Sequence[float] | None = None
    """For each parameter, the updates that Adam's moments have seen, this one included."""
    other_state: Sequence[Floats] = ()
    """Further state with an element for each weight, which may be a master copy or Kahan's remainder."""


@dataclass(frozen=True)
class NarrowedGradient:
    """A gradient at the point of the backward pass where it is about to become float16."""

    total: float
    """The sum of its magnitudes."""
    flushed: float
    """The sum of those that float16 rounds to zero."""


@dataclass(frozen=True)
class UpdateSample(Record):
    """An optimizer has made an update from finite gradients. `Health.is_due` says which updates to sample."""

    optimizer: int
    """A number that tells it from the run's other optimizers."""
    optimizer_name: str
    step: int
    place: Place
    weights: Sequence[WeightSamples]
    loss_scale: float | None = None
    largest_gradient: float | None = None
    """Of all elements, and not only the sampled ones."""
    narrowed: Sequence[NarrowedGradient] = ()
    framework: str = "torch"
    """Either "torch" or "jax", for the words of a fix."""


@dataclass(frozen=True)
class MomentOverflow(Record):
    """The second moments of these parameters hold Inf, although this update's gradients were finite."""

    optimizer_name: str
    step: int
    place: Place
    names: Sequence[str]
    format: Format
    moment_name: str = "exp_avg_sq"
    largest_gradient: float | None = None
    framework: str = "torch"


@dataclass(frozen=True)
class ClipNorm(Record):
    """Clipping got this norm from gradients that were all finite."""

    norm: float
    step: int
    place: Place
    names: Sequence[str] = ()
    """The parameters whose gradients were clipped."""
    framework: str = "torch"
