"""Takes the same few elements of weights, gradients and moments around one update."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch import health_private
from tensorsan._frontends.torch.dtypes import REALS
from tensorsan._frontends.torch.health_optimizers import FIRST_MOMENTS, SECOND_MOMENTS, plain_part, settings_of
from tensorsan._frontends.torch.health_readback import Readback
from tensorsan._trace.health_records import Settings, WeightSamples

_ELEMENTS, _LEAST_EACH, _MOST_EACH = 8192, 64, 1024
"""In one sample, and of one parameter."""
_LARGEST_PARAMETERS, _OTHER_PARAMETERS = 16, 64
"""In one sample. Each costs about 30 microseconds, so in a larger model the others take turns."""
_MOST_SPARSE_PRODUCTS = 1 << 19
_MOST_OTHER_STATES = 3
_NOT_OTHER = {*FIRST_MOMENTS, *SECOND_MOMENTS, "step"}

_Member = tuple[Mapping[str, Any], Tensor]
"""A parameter, after its group."""


@dataclasses.dataclass(slots=True)
class _Pick:
    parameter: Tensor
    weight: Tensor
    count: int
    stride: int
    size: int
    """The elements that it stands for."""
    rows: Tensor | None = None
    """Under a sparse gradient, the sampled elements are in rows that it touches."""

    def of(self, tensor: Tensor) -> Tensor:
        if self.rows is None:
            return tensor.as_strided((self.count,), (self.stride,))
        return tensor[self.rows, self._columns()]

    def of_state(self, state: object) -> Tensor | None:
        """None unless it lies in memory just as the weight does."""
        part, weight = plain_part(state), self.weight
        if part is None or part.layout is not torch.strided or part.dtype not in REALS or part.device != weight.device:
            return None
        return self.of(part) if part.shape == weight.shape and part.stride() == weight.stride() else None

    def of_gradient(self) -> Tensor | None:
        gradient = self.parameter.grad
        if self.rows is None or gradient is None or not gradient.is_sparse:
            return self.of_state(gradient)
        rows, values = health_private.sparse_rows(gradient)
        return (values[:, self._columns()] * (rows[:, None] == self.rows)).sum(0)

    def _columns(self) -> Tensor:
        return torch.arange(self.count, device=self.weight.device) % self.weight.shape[1]


class SampledGroup:
    """Parameters with the same settings, device and format. Make it before the update, and call `after` once."""

    def __init__(self, picks: list[_Pick], settings: Settings, rate: Tensor | None, readback: Readback) -> None:
        self._picks, self._settings, self._readback = picks, settings, readback
        self._slots = {"before": readback.add([pick.of(pick.weight) for pick in picks])}
        self._rate = None if rate is None else readback.add_numbers([rate])
        self._others: list[int] = []
        self._known: dict[str, Any] = {
            "sizes": [pick.size for pick in picks],
            "counts": [pick.count for pick in picks],
            "format": REALS[picks[0].weight.dtype][0],
        }

    def after(self, optimizer: Any, name_of: Mapping[int, str]) -> None:
        """Gradients are read only now, since a loss scaler has unscaled them by now."""
        picks, self._picks = self._picks, []
        self._known["names"] = [name_of[id(pick.parameter)] for pick in picks]
        # An optimizer may have given the parameter new memory.
        self._add("after", [pick.of_state(pick.parameter) for pick in picks])
        self._add("gradient", [pick.of_gradient() for pick in picks])
        # Indexing would add an entry to the optimizer's state.
        states = [optimizer.state.get(pick.parameter) or {} for pick in picks]

        def parts(name: str) -> list[Tensor | None]:
            return [pick.of_state(state.get(name)) for pick, state in zip(picks, states, strict=True)]

        if first := next((name for name in FIRST_MOMENTS if name in states[0]), None):
            self._add("first_moment", parts(first))
        second = next((name for name in SECOND_MOMENTS if name in states[0]), None)
        if second and (moments := self._add("second_moment", parts(second))):
            self._known.update(moment_name=second, moment_format=REALS[moments[0].dtype][0])
            self._add_steps([state.get("step") for state in states])
        if not self._settings.rounds_to_nearest:
            others = filter(None, (_if_all(parts(name)) for name in states[0] if name not in _NOT_OTHER))
            self._others = [self._readback.add(each) for each in list(others)[:_MOST_OTHER_STATES]]

    def samples(self) -> WeightSamples | None:
        """Once the readback has arrived."""
        if "after" not in self._slots:
            return None
        arrays: dict[str, Any] = {field: self._readback[slot] for field, slot in self._slots.items()}
        settings = self._settings
        if self._rate is not None:
            settings = dataclasses.replace(settings, rate=float(self._readback[self._rate][0]))
        others = [self._readback[slot] for slot in self._others]
        return WeightSamples(**self._known | arrays, settings=settings, other_state=others)

    def _add(self, field: str, parts: list[Tensor | None]) -> list[Tensor] | None:
        if found := _if_all(parts):
            self._slots[field] = self._readback.add(found)
        return found

    def _add_steps(self, steps: list[Any]) -> None:
        if all(isinstance(step, int | float) for step in steps):
            self._known["moment_steps"] = steps
        elif all(type(step) is Tensor and not step.dim() and step.device == steps[0].device for step in steps):
            self._slots["moment_steps"] = self._readback.add_numbers(steps)


def sample_groups(optimizer: Any, turn: int, readback: Readback) -> list[SampledGroup]:
    """A closure may not have made the gradients yet, so at first a parameter counts if it could get one."""
    members = [(group, weight) for group in optimizer.param_groups for weight in group["params"]]
    members = [each for each in members if each[1].grad is not None] or [m for m in members if m[1].requires_grad]
    chosen = _whose_turn(members, turn)
    each = min(max(_ELEMENTS // max(len(chosen), 1), _LEAST_EACH), _MOST_EACH)
    settings = {id(group): settings_of(optimizer, group) for group in optimizer.param_groups}
    # Groups with equal settings are sampled as one.
    numbers = {found: number for number, found in settings.items()}
    alike = {number: number if found.rate is None else numbers[found] for number, found in settings.items()}
    picks: dict[tuple[Any, ...], list[_Pick]] = {}
    for (group, parameter), stands_for in chosen:
        if pick := _pick(parameter, each):
            pick.size = round(pick.size * stands_for)
            key = alike[id(group)], pick.weight.device, pick.weight.dtype, pick.rows is None
            picks.setdefault(key, []).append(pick)
    rates = {id(group): group.get("lr") for group in optimizer.param_groups}
    return [
        SampledGroup(found, settings[number], _on_gpu(rates[number]), readback) for (number, *_), found in picks.items()
    ]


def _whose_turn(members: list[_Member], turn: int) -> list[tuple[_Member, float]]:
    """Each with the number of parameters that it stands for."""
    if len(members) <= _LARGEST_PARAMETERS + _OTHER_PARAMETERS:
        return [(member, 1) for member in members]
    members = sorted(members, key=lambda member: -member[1].numel())
    largest, others = members[:_LARGEST_PARAMETERS], members[_LARGEST_PARAMETERS:]
    # They are in order of size, so even strides give each turn its share of every kind.
    turns = -(-len(others) // _OTHER_PARAMETERS)
    chosen = others[turn % turns :: turns]
    return [*((member, 1) for member in largest), *((member, len(others) / len(chosen)) for member in chosen)]


def _pick(parameter: Tensor, count: int) -> _Pick | None:
    weight, gradient = plain_part(parameter), parameter.grad
    if weight is None or weight.dtype not in REALS or weight.layout is not torch.strided or not _is_dense(weight):
        return None
    if gradient is not None and gradient.is_sparse:
        if weight.dim() != 2 or gradient.sparse_dim() != 1 or not len(rows := health_private.sparse_rows(gradient)[0]):
            return None
        count = min(count, len(rows) * weight.shape[1], max(_MOST_SPARSE_PRODUCTS // len(rows), 1))
        chosen = torch.arange(count, device=rows.device) * len(rows) // count
        return _Pick(parameter, weight, count, 0, min(len(rows), len(weight)) * weight.shape[1], rows[chosen])
    size = weight.numel()
    count = min(count, size)
    stride = size // count
    # A stride that shares a factor with the rows' length would meet only some columns.
    while stride > 1 and math.gcd(stride, size) > 1:
        stride -= 1
    return _Pick(parameter, weight, count, stride, size)


def _is_dense(weight: Tensor) -> bool:
    """Whether it has elements, and they fill its memory. An empty shard has none, and an offloaded weight no memory."""
    if not weight.numel() or not weight.data_ptr():
        return False
    if weight.is_contiguous():
        return True
    return 1 + sum((n - 1) * stride for n, stride in zip(weight.shape, weight.stride(), strict=True)) == weight.numel()


def _on_gpu(rate: object) -> Tensor | None:
    return rate if isinstance(rate, Tensor) and not rate.is_cpu and rate.numel() == 1 else None


def _if_all(parts: Sequence[Tensor | None]) -> list[Tensor] | None:
    found = [part for part in parts if part is not None]
    return found if len(found) == len(parts) else None
