"""Finds harm in what a checkpoint would hold: the weights, the buffers and the optimizers' state."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import Tensor

from tensorsan._guard.torch import findings
from tensorsan._guard.torch.private import local_part
from tensorsan._guard.torch.probe import Probe, is_plain
from tensorsan._guard.torch.ranks import Ranks
from tensorsan._guard.torch.replay import worth
from tensorsan._guard.torch.step_check import Bad, StepCheck
from tensorsan._guard.torch.verdict import StepChecker
from tensorsan._guard.torch.watched import Watched
from tensorsan._report import Note, Report
from tensorsan._trace.places import Place

_WRAPPERS = re.compile(r"\b(_\w+_wrapped_module|_orig_mod)\.|^module\.")
"""What a state dict leaves out of a weight's name."""
_REFUSED = Note("the save was refused, so earlier checkpoints are as they were")


def find(watched: Watched, checker: StepChecker, *, buffers: bool, optimizers: bool) -> list[Bad]:
    """This rank's harmed tensors, weights first. It waits for the GPU."""
    groups = {"weight": watched.all_weights()}
    if optimizers:
        groups["state"] = watched.optimizer_state()
    if buffers:
        groups["buffer"] = watched.saved_buffers()
    found = StepCheck(Probe(), groups).finish().bad
    # Some optimizers keep a copy of each weight, with its masks.
    copies = tuple(f"{bad.name}." for bad in found if bad.kind == "weight")
    found = [bad for bad in found if not (bad.kind == "state" and bad.name.startswith(copies))]
    return sorted((bad for bad in found if _is_harm(bad, watched, checker)), key=lambda bad: bad.kind != "weight")


def find_in_weights(watched: Watched, checker: StepChecker) -> list[Bad]:
    """Those that an update may have harmed."""
    found = StepCheck(Probe(), {"weight": watched.trained()["weight"]}).finish().bad
    return [bad for bad in found if _is_harm(bad, watched, checker)]


def find_in_gathered(watched: Watched, saved: Sequence[Bad]) -> list[Bad]:
    """The harm may lie in another rank's shard, so the weights of a sharded model are known by their keys."""
    keys = {bad.name.rpartition("[")[2].strip("']"): bad.counts for bad in saved if bad.counts.nan or bad.counts.posinf}
    weights = zip(*watched.trained()["weight"], strict=True) if watched.sharded else ()
    return [Bad("weight", name, each, keys[key]) for name, each in weights if (key := _WRAPPERS.sub("", name)) in keys]


def is_among(harmed: Sequence[Bad], saved: Sequence[Tensor], *, copies_too: bool) -> bool:
    """Whether any of them is saved. A copy, as on the CPU or in another format, is known by its shape alone."""
    key = _shape if copies_too else _memory
    return not {key(bad.tensor) for bad in harmed if is_plain(bad.tensor)}.isdisjoint(map(key, saved))


def report(
    harmed: Sequence[Bad], checker: StepChecker, ranks: Ranks, place: Place, step: int, *, refused: bool
) -> Report:
    """The same on all of the ranks. There is nothing to replay."""
    blank = findings.blank(harmed, place, step)
    updates = list(checker.updates.values())
    finding = findings.harmed(blank, harmed[0], updates) if harmed else findings.explained(blank, "elsewhere")
    own = Report(
        findings=(findings.with_growth(finding, checker.peaks.first_to_grow()),),
        warnings=(_REFUSED,) if refused else (),
        tensors=tuple(map(findings.row_of, harmed)),
        magnitudes=checker.peaks.magnitudes(),
    )
    return ranks.best(worth(finding, bool(harmed)), own)[0]


def _is_harm(bad: Bad, watched: Watched, checker: StepChecker) -> bool:
    nan = bad.counts.nan
    # A NaN that was there from the start is excused only as long as the model can train with it.
    if bad.kind == "weight" and nan and checker.has_trained and not checker.has_passed:
        return True
    if not watched.is_news(bad):
        return False
    if bad.kind == "buffer":
        # No replay can tell here, and a -Inf is nearly always a mask.
        return bool(nan or bad.counts.posinf)
    if bad.kind == "weight" and not nan and watched.optimizers:
        # An infinity that no update can have written is the program's own mask.
        return findings.update_of(bad.tensor, list(checker.updates.values())) is not None
    return True


def _shape(tensor: Tensor) -> object:
    return tensor.shape


def _memory(tensor: Tensor) -> object:
    return local_part(tensor).untyped_storage().data_ptr()
