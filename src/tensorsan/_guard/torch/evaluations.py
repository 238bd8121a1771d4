"""Warns of a NaN in the output of a model that is evaluated, where no loss, gradient or result shows it."""

from __future__ import annotations

import threading
from collections.abc import Callable

from torch import Tensor

from tensorsan._frontends.torch.leaves import leaves
from tensorsan._guard.torch.probe import Probe, is_plain
from tensorsan._guard.torch.step_check import StepCheck
from tensorsan._invocation import tracer
from tensorsan._log import log
from tensorsan._render import phrases
from tensorsan._trace.places import Place, line_of

_NOT_FINITE = (
    "The model's %s holds %s in the evaluation at %s, before step %d. The guard says this once for each line. Use %s "
    "to find the origin."
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.probe = Probe()


_thread = _Thread()


class Evaluations:
    def __init__(self) -> None:
        self._warned: set[str] = set()

    def check(self, output: object, place: Callable[[], Place], step: int) -> None:
        """A -Inf is nearly always a mask."""
        found = {path: leaf for path, leaf in leaves(output, "output") if isinstance(leaf, Tensor) and is_plain(leaf)}
        check = StepCheck(_thread.probe, {"result": (list(found), list(found.values()))}).finish()
        bad = next((bad for bad in check.bad if bad.counts.nan or bad.counts.posinf), None)
        if bad is not None and (line := phrases.place(*line_of(place()))) not in self._warned:
            self._warned.add(line)
            log.warning(_NOT_FINITE, bad.name, "NaN" if bad.counts.nan else "Inf", line or "?", step, tracer())
