"""A step and the guard's verdict on it. That of a guarded function also has all that it takes to run it again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tensorsan._guard.torch import private, replayability
from tensorsan._guard.torch.call import AbortStep, Call
from tensorsan._guard.torch.pending_update import PendingUpdate
from tensorsan._guard.torch.probe import Probe
from tensorsan._guard.torch.snapshot import BufferCopy, Modes, RandomState
from tensorsan._guard.torch.step_check import Bad, StepCheck, Verdict
from tensorsan._guard.torch.watched import Watched
from tensorsan._report import Report
from tensorsan._trace.places import Place
from tensorsan._views.pytrees import Leaves


class Step:
    def __init__(self, call: Call, watched: Watched, probe: Probe) -> None:
        self.call, self.watched, self.probe = call, watched, probe
        self.verdict = Verdict.HEALTHY
        self.bad: list[Bad] = []
        self.error: Exception | None = None
        """What the function raised, if that speaks of a non-finite value."""
        self.trains = False
        self.place: Place | None = None
        """Where it was cut short, or in a loop where it last ran backward."""
        self.passes_seen = -1
        """The number of backward passes at the last check."""
        self.update: PendingUpdate | None = None
        """The one under way."""
        self.batch: Leaves = []
        self.random: RandomState | None = None
        """As it was when the step began."""

    @property
    def has_moved_for_good(self) -> bool:
        """Whether the optimizer has moved the weights before a call of its closure, with no copy to go back to."""
        closure = self.update and self.update.closure
        return closure is not None and closure.has_moved and not closure.can_undo

    def is_harmed_for_good(self) -> bool:
        if self.verdict is not Verdict.HARMED or not any(bad.kind == "weight" for bad in self.bad):
            return self.has_moved_for_good
        closure = self.update and self.update.closure
        return not (closure is not None and closure.has_moved and closure.began_finite())

    def undo_update(self) -> None:
        if self.update is not None:
            self.update.undo()


class FunctionStep(Step):
    """One call of a guarded function, and the state from which it began."""

    random: RandomState

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        *,
        call: Call,
        watched: Watched,
        probe: Probe,
        buffers: BufferCopy,
        generators: Sequence[object],
    ) -> None:
        super().__init__(call, watched, probe)
        self.function, self.args, self.kwargs = function, args, kwargs
        self.undecided: str | None = None
        """A number in the result that is let pass, although no replay could show it to be deliberate."""
        self.spike: Report | None = None
        """That for which it was cut short."""
        self.batch = replayability.batch_of(function, args, kwargs)
        self.buffers, self.generators = buffers, generators
        self.random = RandomState(generators)
        self._modes = Modes(watched.weights if len(watched.optimizers) > 1 else ())
        self._marks = replayability.marks_of(self.batch)
        self._versions = self._weight_versions()
        buffers.take(watched.slots)

    def why_unreplayable(self) -> str | None:
        if self.call.stray:
            return f"it steps an optimizer ({self.call.stray}) that the guard was not given, so the weights have moved"
        if self.trains and not self.call.passes and not self.error:
            return "its gradients come from outside it, or from a CUDA graph"
        if self._versions != self._weight_versions():
            return "it changes the weights itself, with no optimizer that the guard was given"
        now = replayability.marks_of(replayability.batch_of(self.function, self.args, self.kwargs))
        return replayability.changed(self._marks, now) or replayability.consumed(self.function, self.batch)

    def rewind(self) -> None:
        self.random.restore()
        self.buffers.restore()
        self.tidy()

    def tidy(self) -> None:
        """Clear away what a run that was cut short has left."""
        self._modes.restore()
        if self.trains:
            self.watched.drop_gradients(in_place=not self.call.passes)
        if self.call.scaler is not None:
            private.forget_step(self.call.scaler)

    def again(self, watcher: contextlib.AbstractContextManager[Any], judge: Callable[..., None] | None = None) -> Rerun:
        """Run it from the same state up to the same point, and check what it leaves."""
        self.rewind()

        def check() -> None:
            found = StepCheck(self.probe, rerun.call.tensors(self.watched, trains=self.trains)).finish()
            rerun.bad = list(filter(self.watched.is_news, found.bad))
            if judge:
                judge(rerun.bad)

        rerun = Rerun(self.call.updates, check, self.watched)
        with watcher:
            try:
                rerun.call.run(self.function, self.args, self.kwargs)
            except Exception as error:
                rerun.error = error
            if not rerun.checked:
                check()
        self.probe.silence()
        return rerun

    def _weight_versions(self) -> list[int]:
        return [] if self.watched.optimizers else list(map(private.version, self.watched.weights))


class Rerun:
    """It makes no update: those that the first run has made stay, and it ends at the next."""

    def __init__(self, updates: int, check: Callable[[], None], watched: Watched) -> None:
        self.call = Call(self, replay=True)
        self.bad: list[Bad] = []
        self.error: Exception | None = None
        self.checked = False
        self._updates, self._check, self.is_model = updates, check, watched.is_model

    def begin_update(self, update: PendingUpdate) -> bool:
        if self.call.updates == self._updates:
            self.checked = True
            self._check()
            raise AbortStep
        return False

    def end_update(self, optimizer: Optimizer) -> None:
        self.call.updates += 1

    def give_way(self, optimizer: Optimizer) -> None:
        pass

    def adopts(self, optimizer: Optimizer) -> bool:
        return False

    def reloaded(self) -> None:
        pass

    def clipped(self, weights: Sequence[Tensor], norm: Tensor) -> None:
        pass

    def clipping_values(self, gradients: Sequence[Tensor]) -> None:
        pass

    def model_called(self, module: Module, args: Any, kwargs: Any) -> None:
        pass

    def begin_reading(self, module: Module) -> None:
        pass
