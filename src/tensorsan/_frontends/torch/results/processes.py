"""Accounts for a recorded program's child processes, other than a DataLoader's workers."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.pool import ThreadPool
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.patches import Patch, Watch
from tensorsan._frontends.torch.results.frontend import TorchResults

if TYPE_CHECKING:
    from tensorsan._patching import Undo

Find = Callable[[], TorchResults | None]


def record_what_children_send(find: Find) -> Undo:
    """Such a tensor is an input on the parent's tape, with no shadow, so it is compared where it leaves the child."""
    reducers = private.reducers()
    before = reducers[Tensor]

    def reduce(tensor: Tensor) -> Any:
        is_result = multiprocessing.parent_process() and not (
            get_spawning_popen() or torch.utils.data.get_worker_info()
        )
        if is_result and (frontend := find()):
            with frontend.paused(), frontend.session.record_tracer_errors("a tensor sent to another process"):
                frontend.outputs.add(tensor, "value", "read", frontend.at(sys._getframe()))
        return before(tensor)

    ForkingPickler.register(Tensor, reduce)
    return lambda: reducers[Tensor] is reduce and ForkingPickler.register(Tensor, before)


def watch_children(find: Find) -> list[Patch]:
    """A command's processes each hand in a tape. A call's cannot."""

    def in_call() -> TorchResults | None:
        return frontend if (frontend := find()) and frontend.undo else None

    pools = (Patch(module, path, _used, in_call) for module, path, _ in private.JOB_POOLS)
    return [Patch("multiprocessing.process", "BaseProcess.start", _started, in_call), *pools]


def _started(frontend: TorchResults, frame: FrameType, process: Any) -> Watch:
    if private.is_data_worker(process):
        yield
    else:
        yield from _used(frontend, frame, process)


def _used(frontend: TorchResults, frame: FrameType, owner: Any, /, *args: Any, **kwargs: Any) -> Watch:
    if not isinstance(owner, ThreadPool):
        why = "ts.compare records only its own process and a DataLoader's workers; use `tensorsan compare`"
        frontend.writer.leave_unchecked("what child processes computed", why)
    yield
