"""Checks a step and reaches its verdict, with the other ranks, and where it can without keeping the GPU idle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from tensorsan._analyses.peaks import KINDS, Peaks
from tensorsan._analyses.spikes import Figures
from tensorsan._frontends.torch.external_inputs import own_rank
from tensorsan._guard.torch import private
from tensorsan._guard.torch.ranks import ManyRanks, Ranks
from tensorsan._guard.torch.step import FunctionStep, Step
from tensorsan._guard.torch.step_check import Bad, StepCheck, Verdict
from tensorsan._guard.torch.watched import Watched
from tensorsan._guard.torch.weight_checks import WeightChecks
from tensorsan._guard.torch.window import Window
from tensorsan._invocation import tracer
from tensorsan._log import log

if TYPE_CHECKING:
    from tensorsan._guard.torch.findings import Update

_ALONE = Ranks()
_BLIND = (
    "The guard saw no gradient before an update, so that update was not checked. Call backward in the guarded "
    "function; if a CUDA graph holds the backward pass, step the optimizer there too."
)
_STRAY = (
    "The guarded function steps an optimizer ({}) that the guard was not given, so that update was not checked. Give "
    "the guard every optimizer."
)
_PASSED = (
    "The guarded function's {} is not finite, and passes: the program wrote those values, was given them, or made "
    "them outside PyTorch. The guard says this once."
)
_UNDECIDED = (
    "The guarded function's {} is not finite, and no replay could tell whether that is deliberate, so the guard goes "
    f"on. It says this once. {tracer()} needs no replay."
)


class _Pending(NamedTuple):
    check: StepCheck
    ranks: Ranks
    losses: list[Tensor]
    optimizer: Optimizer
    states: int
    """How many weights the optimizer had state for."""


class StepChecker:
    def __init__(self, watched: Watched, window: Window) -> None:
        self.peaks, self.weight_checks = Peaks(), WeightChecks()
        self.largest_gradient = 0.0
        """At the last check, without the loss scale."""
        self.loss_scale: float | None = None
        self.updates: dict[int, Update] = {}
        """The last of each optimizer, by its id, if it came since the weights were last seen."""
        self.collapse: str | None = None
        self.has_trained = False
        self.has_passed = False
        """Whether any training step was found healthy."""
        self._watched, self._window = watched, window
        self._ranks: Ranks | None = None
        self._pending: _Pending | None = None
        self._quiet = False
        """Whether the last check found no rank with so much as a mask."""
        self._warned: set[str] = set()

    def ranks(self, *, trains: bool) -> Ranks:
        """Ranks that only evaluate may each have their own number of batches, unless they share the weights."""
        watched = self._watched
        together = watched.sharded or (trains and (watched.optimizers or watched.replica_group is not None))
        if not together or own_rank() is None:
            return _ALONE
        if self._ranks is None:
            self._ranks = ManyRanks(None if watched.sharded else watched.replica_group, watched.devices())
        return self._ranks

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    def check(
        self, step: Step, *, trains: bool, limits: Figures | None = None, behind: Optimizer | None = None
    ) -> None:
        """Set the step's verdict, or leave that to `finish` if the GPU itself can call off the update `behind` it."""
        call, window = step.call, self._window
        step.trains, step.passes_seen = trains, call.passes
        groups = call.tensors(self._watched, trains=trains)
        if trains:
            groups["norm"], window.unread_norms = (["norm"] * len(window.unread_norms), window.unread_norms), []
            if not self.weight_checks.is_due(groups["weight"][1]):
                del groups["weight"]
        # A census gives no sign. These copies are queued first, so they have arrived when it has.
        losses = list(map(_to_host, call.losses)) if trains and window.machine.options.spikes else []
        magnitudes = self._magnitudes(limits, call.scaler) if limits else {}
        # The program may have made the gradients finite again since `unscale_`, and the scaler still skips them.
        update = step.update if call.scaler is not None else None
        if update and update.leave_to_scaler and (flags := private.overflow_flags(call.scaler, update.optimizer)):
            groups["overflow"], magnitudes["overflow"] = (["overflow"] * len(flags), flags), 0.5
        check = StepCheck(step.probe, groups, magnitudes)
        ranks, call.losses = self.ranks(trains=trains), []
        ranks.start_exchange(check)
        may_wait = behind is not None and self._quiet and not window.has_alarmed and ranks.shares_alarm(check)
        if behind is not None and may_wait and private.takes_found_inf(behind):
            behind.found_inf = check.probe.alarm  # type: ignore[attr-defined]
            self._pending = _Pending(check, ranks, losses, behind, len(behind.state))
        else:
            self._judge(step, check, ranks, losses)

    def finish(self, step: Step) -> bool:
        """Set the verdict of a check that is pending. Returns whether the GPU has called the update off."""
        if (pending := self.abandon()) is None:
            return False
        self._judge(step, pending.check, pending.ranks, pending.losses)
        while not self._quiet and len(pending.optimizer.state) > pending.states:
            pending.optimizer.state.popitem()
        return not self._quiet

    def abandon(self) -> _Pending | None:
        pending, self._pending = self._pending, None
        if pending is not None:
            del pending.optimizer.found_inf  # type: ignore[attr-defined]
        return pending

    def warn_blind(self) -> None:
        self._warn(_BLIND)

    def warn_stray(self, optimizer: str) -> None:
        # With no optimizer at all, the check at the end of the call takes in the models' weights.
        if self._watched.optimizers or not self._watched.models:
            self._warn(_STRAY, optimizer)

    def warn_undecided(self, result: str) -> None:
        self._warn(_UNDECIDED, result)

    def warn_passed(self, found: Sequence[Bad]) -> bool:
        """Returns whether it had cause to. A -Inf is nearly always a mask, and a lone +Inf a first best score."""
        for bad in found:
            if bad.kind == "result" and (bad.counts.nan or (bad.counts.posinf and bad.tensor.numel() > 1)):
                self._warn(_PASSED, bad.name)
                return True
        return False

    def leave_unchecked(self, why: str) -> None:
        if why not in self._warned:
            self._warned.add(why)
            self._window.machine.leave_unchecked(why)

    def _magnitudes(self, limits: Figures, scaler: Any) -> dict[str, float]:
        """The limits for the tensors as they are. The loss scale is that of the last step, which seldom differs."""
        carried = self.loss_scale if scaler is not None and not private.has_unscaled(scaler) else None
        found = {"loss": limits.loss, "norm": limits.norm, "gradient": (limits.gradient or math.inf) * (carried or 1.0)}
        return {kind: limit for kind, limit in found.items() if limit is not None and limit < math.inf}

    def _warn(self, message: str, *details: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message.format(*details))

    def _judge(self, step: Step, check: StepCheck, ranks: Ranks, losses: list[Tensor]) -> None:
        self._quiet = not ranks.any_alarm(check)
        scaler, window = step.call.scaler, self._window
        scale = check.peaks["scale"][1][0] if "scale" in check.peaks else 1.0
        if step.trains and not self._quiet and "weight" not in check.peaks:
            late = StepCheck(step.probe, {"weight": self._watched.trained()["weight"]}).finish()
            check.bad, check.peaks = check.bad + late.bad, check.peaks | late.peaks
        if step.trains and "weight" in check.peaks:
            self.weight_checks.read(max(check.peaks["weight"][1], default=0.0))
        if not self._quiet:
            step.probe.silence()
            step.verdict = Verdict(ranks.most(self._verdict(step, check)))
            self.collapse = None
        if step.verdict is Verdict.OVERFLOW and not self._quiet:
            window.overflowed = True
            if ranks.most(window.has_collapsed(scale) or getattr(scaler, "is_at_minimum", False)):
                step.verdict = Verdict.FAULT
                self.collapse = f"in the gradients although the loss scale has fallen to {scale:.3g}"
        if not step.trains:
            # No result shows a NaN that only decides an argmax.
            if step.verdict is Verdict.HEALTHY and self._watched.nan_from_the_start and ranks.size == 1:
                step.verdict, step.bad = Verdict.DOUBT, list(self._watched.nan_from_the_start)
            return
        carried = scale if scale and scaler is not None and not private.has_unscaled(scaler) else 1.0
        for kind in check.peaks.keys() & KINDS:
            self.peaks.add(kind, window.machine.step, *check.peaks[kind], carried if kind == "gradient" else 1.0)
        gradients, norms = (check.peaks.get(kind, ((), ()))[1] for kind in ("gradient", "norm"))
        self.largest_gradient = max(gradients, default=0.0) / carried
        self.loss_scale = None if scaler is None else scale
        window.losses += map(float, losses)
        # A rank may hold no part of any gradient, and must still take the same way as the others.
        has_gradients = bool(gradients) or (ranks.size > 1 and self._watched.is_partitioned)
        window.gradient, window.norm = self.largest_gradient if has_gradients else None, max(norms, default=window.norm)
        window.has_alarmed |= not self._quiet
        if step.verdict is not Verdict.HARMED:
            self.updates.clear()
        self.has_trained = True
        self.has_passed |= step.verdict <= Verdict.OVERFLOW
        if not step.call.finished and not has_gradients and isinstance(step, FunctionStep):
            self.warn_blind()

    def _verdict(self, step: Step, check: StepCheck) -> Verdict:
        watched = self._watched
        for bad in check.bad:
            # With no update since the last check, an infinite weight was written by the program, as a mask.
            if bad.kind == "weight" and watched.optimizers and not self.updates and not bad.counts.nan:
                watched.allow(bad)
        # A replay may cost the window's gradients, and a -Inf is nearly always a mask.
        by_sign = step.trains and not watched.can_keep_gradients
        for bad in check.bad if by_sign else ():
            if bad.kind in ("buffer", "result") and not (bad.counts.nan or bad.counts.posinf):
                watched.allow(bad)
        step.bad = [bad for bad in check.bad if bad.kind != "norm" and watched.is_news(bad)]
        kinds = {bad.kind for bad in step.bad}
        if "weight" in kinds:
            return Verdict.HARMED
        if "loss" in kinds or ("gradient" in kinds and step.call.scaler is None):
            return Verdict.FAULT
        if kinds & {"buffer", "result"}:
            return Verdict.FAULT if by_sign else Verdict.DOUBT
        return Verdict.OVERFLOW if kinds or any(check.peaks.get("overflow", ((), ()))[1]) else Verdict.HEALTHY


def _to_host(loss: Tensor) -> Tensor:
    part = private.local_part(loss)
    return (part.abs() if part.is_complex() else part).to("cpu", non_blocking=part.is_cuda)
