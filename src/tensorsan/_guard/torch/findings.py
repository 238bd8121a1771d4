"""The findings that no tracer makes: a step without an origin, and an update that harmed the weights."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from tensorsan._analyses.blame import advice, fixes
from tensorsan._analyses.growth import Growth
from tensorsan._analyses.spike_findings import after_bad_batch
from tensorsan._census import census
from tensorsan._frontends.torch.call_sites import TORCH_CODE
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.external_inputs import own_rank
from tensorsan._frontends.torch.inspector import damage_of_tensor
from tensorsan._frontends.torch.storages import FIRST_USE
from tensorsan._guard.torch import deepspeed
from tensorsan._guard.torch.private import local_part
from tensorsan._guard.torch.step_check import Bad
from tensorsan._invocation import has_flags, shell, tracer, under_tracer
from tensorsan._report import Finding, Origin, StoredTensor, Symptom, Values
from tensorsan._trace.places import Place
from tensorsan._views.pytrees import Leaves

_MOST_NAMED = 4
_WHERE = {
    "loss": "in the loss",
    "gradient": "in the gradient of {}",
    "weight": "in the weight {}",
    "buffer": "in the buffer {}",
    "result": "in the {}",
    "state": "in the optimizer's state {}",
}
_WITHOUT_GUARD = " without --guard" if has_flags() else ""
_FROM_STEP = "" if shell() else ", with --from-step a little before this step"
_RUN = f"Run {under_tracer()}{_WITHOUT_GUARD}{_FROM_STEP}."
_FOR_THE_LINE = (
    f"Look at those lines. For the exact one, run {under_tracer()}{_WITHOUT_GUARD}{_FROM_STEP}. A guard that skips "
    "faults finds it too, at the next such fault."
)

# Why a step has no origin: (cause, explanation, fix).
_NO_ORIGIN = {
    "unreplayable": (
        "unknown",
        "There is no origin, because the step cannot be replayed: {}.",
        "Take the batch outside the guarded function, pass it in, and leave it as it is; give the guard every "
        f"optimizer. Or run {under_tracer()}, which needs no replay.",
    ),
    "compiled": (
        "unseen_kernel",
        "The replay was clean. Only the compiled step fails: it did so twice, and the eager step never.",
        'Compile smaller parts, or try backend="aot_eager", to find the code that the compiler changes. Compiled '
        "code also rounds at other places and draws other random numbers.",
    ),
    "unwatched": (
        "unknown",
        "The replay was clean, but the step fails again when nothing watches it. The tracer waits after each op, "
        "which hides a race between streams, and it changes what unwritten memory holds.",
        f"Look for a stream that is not waited for, and try {tracer('poison')}.",
    ),
    "once": (
        "unknown",
        "The replay was clean, and so was one more plain run: nothing fails twice. That points to a race or to the "
        "hardware, unless the step depends on state that the guard does not restore.",
        "Check the device's error counters and the kernel's log, and see whether it is always the same machine.",
    ),
    "window": (
        "unknown",
        "The replay was clean, but it ran without the gradients of the window's earlier calls. Their sum may have "
        "overflowed, or a sharded model had not yet shown them.",
        "Put the whole accumulation window inside the guarded function.",
    ),
    "outside": ("outside_model", "{}.", _FOR_THE_LINE),
    "unreplayed": ("unknown", "{}.", _FOR_THE_LINE),
    "after_return": (
        "outside_model",
        "The guarded function left no such gradient, so the code between it and the update made this one.",
        "Move that code, and the optimizer's step, into the guarded function. The replay will then find the line.",
    ),
    "unseen": ("unknown", "The replay fails in the same way, but the tracer saw no birth that explains it.", _RUN),
    "elsewhere": ("unknown", "The value was born on another rank.", "See that rank's finding."),
}
_HARMED = (
    "The weights are harmed, and that cannot be undone: they were finite before this update of the optimizer, and "
    "are not now."
)
_UNDONE = "The optimizer made the weights non-finite between two calls of its closure. The guard has put them back."
_NOT_UPDATED = {
    "weight": "The weights are harmed, and no optimizer that the guard was given has updated them since they were "
    "finite.",
    "buffer": "The buffer is harmed, and was written after the guard last checked a step.",
}
_HARMED_STATE = (
    "The optimizer's state is harmed, so its weight will stop learning or go bad. The guard checks that state only at "
    "a save and at a trainer's end, so any update since the last of those may have done it."
)
_RESUME = "Resume from the last checkpoint."


class Update(NamedTuple):
    """It does not hold the optimizer, whose state is to be freed with it."""

    op: str
    groups: list[dict[str, Any]]
    place: Place
    step: int

    @classmethod
    def of(cls, optimizer: Optimizer, place: Place, step: int) -> Update:
        groups = optimizer.param_groups
        if (engine := deepspeed.engine_of(optimizer)) is not None:
            groups = [{"params": list(map(deepspeed.stored, group))} for group in engine.groups()]
        return cls(f"{type(optimizer).__name__}.step", groups, place, step)


def where(bad: Bad) -> str:
    return _WHERE[bad.kind].format(bad.name)


def blank(bad: Sequence[Bad], place: Place, step: int | None, collapse: str | None = None) -> Finding:
    """The symptom, and the names of the bad tensors."""
    what = f"{'NaN' if bad[0].counts.nan else 'Inf'} {collapse or where(bad[0])}" if bad else "A fault on another rank"
    file, line, source = (place.line.file, place.line.line, place.line.source) if place.line else (None, None, "")
    kind = "collapse" if collapse else bad[0].kind if bad else ""
    names = list(dict.fromkeys(each.label for each in bad))
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    listed = f"Not finite: {', '.join(names[:_MOST_NAMED])}{more}." if bad else ""
    symptom = Symptom(kind, what, file, line, source, step=step)
    return Finding(Origin(step=step, rank=own_rank()), "unknown", listed, "", symptom, time=time.time())


def explained(finding: Finding, why: str, detail: str = "") -> Finding:
    cause, explanation, fix = _NO_ORIGIN[why]
    explanation = f"{explanation.format(detail)} {finding.explanation}".strip()
    return dataclasses.replace(finding, cause=cause, explanation=explanation, fix=fix)


def update_of(weight: Tensor, updates: Sequence[Update]) -> Update | None:
    return next((each for each in reversed(updates) if _group_of(each, weight)), None)


def harmed(finding: Finding, bad: Bad, updates: Sequence[Update], *, undone: bool = False) -> Finding:
    update = update_of(bad.tensor, updates)
    found = census(bad.tensor)
    format = FORMATS[bad.tensor.dtype]
    counts, shape = bad.counts, _shape(bad.tensor)
    values = Values(format.name, shape, counts.nan, counts.posinf, counts.neginf, found.max_abs, found.first_bad)
    origin = dataclasses.replace(finding.origin, module=bad.name.rpartition(".")[0] or None, tensor=bad.name)
    if bad.kind == "state":
        origin = dataclasses.replace(origin, module=None, phase="optimizer", step=None)
        fix = f"{_RESUME} Clip the gradients, and keep the optimizer's state in float32."
        explanation = f"{_HARMED_STATE} {finding.explanation}"
        return dataclasses.replace(finding, origin=origin, explanation=explanation, fix=fix, values=values)
    if update is None:
        explanation = _NOT_UPDATED[bad.kind]
        fix = f"Look at the code that loads or changes them. {_RUN}"
        return Finding(
            origin, "bad_weight", f"{explanation} {finding.explanation}", fix, finding.symptom, values=values
        )
    op, line = update.op, update.place.line
    origin = dataclasses.replace(origin, op=op, phase="optimizer", step=update.step)
    origin = dataclasses.replace(origin, file=line.file, line=line.line) if line else origin
    cause, why, fix = "unknown", "", _RUN
    if _loses_epsilon(update, bad.tensor):
        cause = "epsilon_underflow"
        why = advice.CAUSES[cause].explanation.format(op=op, format=format.name)
        fix = fixes.fix_for(cause, "", {"optimizer"})
    return dataclasses.replace(
        finding,
        origin=origin,
        cause=cause,
        explanation=" ".join(filter(None, (_UNDONE if undone else _HARMED, why, finding.explanation))),
        fix=fix if undone else f"{_RESUME} {fix}",
        stack=tuple(frame for frame in update.place.frames if not frame.file.startswith(TORCH_CODE)),
        values=values,
        damage=damage_of_tensor(local_part(bad.tensor)),
        uncertain=None
        if why or undone
        else "code that ran between the guard's two checks may have written them instead",
    )


def with_growth(finding: Finding, growth: Growth | None) -> Finding:
    """Say where a divergence began. A fault with a cause of its own has nothing to do with it."""
    if growth is None or finding.cause not in ("divergence", "overflow", "cast_overflow", "unknown", "outside_model"):
        return finding
    if growth.leapt:
        # An overflow in the step of the leap itself has its own origin, which says more.
        return finding if growth.curve[1][0] == finding.symptom.step else after_bad_batch(finding, growth)
    (first, low), (last, high) = growth.curve[0], growth.curve[-1]
    began = (
        f" Growth began at step {first} in the gradient of {growth.what}: from {low:.3g} to {high:.3g} at step {last}."
    )
    finding = dataclasses.replace(finding, explanation=finding.explanation + began, growth=growth.thinned())
    if finding.origin.op is None:
        return finding
    return dataclasses.replace(finding, cause="divergence", fix=advice.CAUSES["divergence"].fix)


def with_batch(finding: Finding, batch: Leaves) -> Finding:
    """To the tracer, a bad batch is a tensor that was made out of its sight. The guard knows it by name."""
    if (finding.origin.op, finding.cause) != (FIRST_USE, "bad_input") or (values := finding.values) is None:
        return finding
    for path, leaf in batch:
        # The model may first have read it in another shape.
        if isinstance(leaf, Tensor) and leaf.dtype in FORMATS and leaf.numel() == math.prod(values.shape):
            found = census(leaf)
            is_there = found.first_bad == values.first_bad or tuple(leaf.shape) != values.shape
            if is_there and (found.nan, found.posinf, found.neginf) == (values.nan, values.posinf, values.neginf):
                origin = dataclasses.replace(finding.origin, tensor=path)
                return dataclasses.replace(finding, origin=origin, damage=damage_of_tensor(leaf), uncertain=None)
    return finding


def row_of(bad: Bad) -> StoredTensor:
    found: dict[str, Any] = dataclasses.asdict(census(bad.tensor))
    return StoredTensor("", bad.label, FORMATS[bad.tensor.dtype].name, _shape(bad.tensor), **found)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(local_part(tensor).shape)


def _group_of(update: Update, weight: Tensor) -> dict[str, Any]:
    return next((group for group in update.groups if any(each is weight for each in group["params"])), {})


def _loses_epsilon(update: Update, weight: Tensor) -> bool:
    epsilon = _group_of(update, weight).get("eps")
    return isinstance(epsilon, float) and epsilon > 0 and not torch.tensor(epsilon, dtype=weight.dtype, device="cpu")
