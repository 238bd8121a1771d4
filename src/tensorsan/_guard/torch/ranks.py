"""Brings all ranks to one verdict. A healthy step costs the all-reduce of one float, whatever the model's size."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tensorsan._errors import TensorsanError
from tensorsan._frontends.torch.external_inputs import own_rank
from tensorsan._guard.torch.step_check import StepCheck

_T = TypeVar("_T")


class Ranks:
    """The processes that share a verdict. Here that is this one alone."""

    size = 1

    def start_exchange(self, check: StepCheck) -> None:
        """Begin to tell the others whether anything in the check is alarming."""

    def shares_alarm(self, check: StepCheck) -> bool:
        """Whether `start_exchange` leaves every rank's answer in the check's own alarm."""
        return check.probe.alarm is not None

    def any_alarm(self, check: StepCheck) -> bool:
        """Wait, and say whether any rank has seen a value that is not finite, or is above its limit."""
        return check.is_alarming

    def most(self, number: int) -> int:
        return number

    def total(self, number: int) -> int:
        return number

    def best(self, worth: int, item: _T) -> tuple[_T, bool]:
        """The item of the greatest worth, from the lowest rank that has one, and whether that is this rank."""
        return item, True


class ManyRanks(Ranks):
    def __init__(self, group: Any, devices: Iterable[torch.device] = ()) -> None:
        """`devices` are the model's. A program need not make its rank's GPU the current one."""
        self._group = group
        self.size = dist.get_world_size(group)
        # Gloo and MPI take host memory; a backend such as NCCL takes only its own device's.
        on_host = any(name in str(dist.get_backend(group)) for name in ("gloo", "mpi"))
        accelerator = torch.accelerator.current_accelerator()
        by_nccl = "nccl" in str(dist.get_backend(group)) and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        if accelerator is None or (on_host and not by_nccl):
            self._device = torch.device("cpu")
        elif (own := next((device for device in devices if device.type == accelerator.type), None)) is not None:
            self._device = own
        else:  # the weights are offloaded
            self._device = torch.device(accelerator.type, torch.accelerator.current_device_index())
        with torch.inference_mode(False):
            self._heard = torch.zeros((), dtype=torch.float32, device="cpu", pin_memory=self._device.type == "cuda")
        self._arrival: Any = None

    def start_exchange(self, check: StepCheck) -> None:
        alarm = check.probe.alarm
        if alarm is None or alarm.device != self._device:
            alarm = torch.tensor(float(check.is_alarming), dtype=torch.float32, device=self._device)
        with self._in_touch():
            dist.all_reduce(alarm, dist.ReduceOp.MAX, self._group)
        self._heard.copy_(alarm, non_blocking=alarm.is_cuda)
        self._arrival = torch.cuda.current_stream(alarm.device).record_event() if alarm.is_cuda else None

    def shares_alarm(self, check: StepCheck) -> bool:
        return check.probe.alarm is not None and check.probe.alarm.device == self._device

    def any_alarm(self, check: StepCheck) -> bool:
        check.finish()
        if self._arrival is not None:
            self._arrival.synchronize()
        return bool(self._heard.item())

    def most(self, number: int) -> int:
        return self._reduce(number, dist.ReduceOp.MAX)

    def total(self, number: int) -> int:
        return self._reduce(number, dist.ReduceOp.SUM)

    def best(self, worth: int, item: _T) -> tuple[_T, bool]:
        own = dist.get_rank(self._group)
        winner = self.size - 1 - self.most(worth * self.size + self.size - 1 - own) % self.size
        box = [item]
        with self._in_touch():
            dist.broadcast_object_list(box, group=self._group, device=self._device, group_src=winner)
        return box[0], winner == own

    def _reduce(self, number: int, op: Any) -> int:
        tensor = torch.tensor(number, dtype=torch.int64, device=self._device)
        with self._in_touch():
            dist.all_reduce(tensor, op, self._group)
            return int(tensor.item())

    @contextlib.contextmanager
    def _in_touch(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise TensorsanError(
                f"rank {own_rank()} lost touch with the other ranks while they agreed on a step; one of them has died, "
                f"or did not call the guarded function: {error}"
            ) from error
