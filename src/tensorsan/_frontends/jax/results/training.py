"""Records the gradients that optax is given, and the updates that are applied to weights."""

from __future__ import annotations

import dataclasses
import functools
import re
import weakref
from collections.abc import Sequence

from tensorsan._frontends.host_results.arrays import format_of
from tensorsan._frontends.host_results.recorder import At, HostRecorder
from tensorsan._frontends.host_results.values import HostOp, Operand, Shadowed
from tensorsan._frontends.jax.arrays import ArrayState, TrackedArray
from tensorsan._frontends.jax.call_sites import JaxPlace, is_optimizers
from tensorsan._frontends.jax.results.own_updates import OwnUpdates
from tensorsan._frontends.jax.results.weights import WeightNames
from tensorsan._trace.results import EndOfRecording, Output

_APPLIERS = re.compile(r"[/\\](optax[/\\]_src[/\\]update|equinox[/\\]_update)\.py$")
_CLIPPING = re.compile(r"clip|global_norm|tree_(l2_)?norm")


@dataclasses.dataclass(eq=False)
class _Weight:
    name: str
    before: tuple[int, ...]
    """Its sketches before its first update."""


@dataclasses.dataclass
class _Updated:
    weight: _Weight
    known: Shadowed
    """Only the next update reads these shadows, so that a long run does not drift from them."""


class Training:
    def __init__(self, host: HostRecorder, names: WeightNames) -> None:
        self._host, self._writer, self._names = host, host.writer, names
        self.step = 0
        self._own_updates = OwnUpdates()
        self._updated: weakref.WeakKeyDictionary[Shadowed, _Updated] = weakref.WeakKeyDictionary()
        self._added: set[_Weight] = set()
        self._latest: dict[_Weight, tuple[Operand, At]] = {}
        self._gradients: list[Output] = []
        self._only_accumulates: bool | None = None
        """Whether `optax.MultiSteps` only accumulates in this call, which is then no step. Its first `==` decides."""

    @property
    def has_ended(self) -> bool:
        return self._writer.recording.steps in (self.step, self._own_updates.steps)

    def reach(self, site: JaxPlace) -> None:
        """A step is over when the program goes on with something else than its updates."""
        if self._added and not _applies_updates(site):
            self.end_step()
        if self.has_ended:
            raise EndOfRecording

    def end_step(self) -> None:
        if not self._added:
            return
        updates = {weight: latest for weight, latest in self._latest.items() if weight in self._added}
        gradients = self._gradients
        self._added, self._latest, self._gradients = set(), {}, []
        only_accumulates, self._only_accumulates = self._only_accumulates, None
        if only_accumulates:
            return
        self.step += 1
        with self._host.guarding("an optimizer step"):
            # Both come in the order of the same tree.
            if [each.shape for each in gradients] == [value.real.shape for value, _ in updates.values()]:
                pairs = zip(gradients, updates, strict=True)
                gradients = [each._replace(how=weight.name, weight=weight.before[0]) for each, weight in pairs]
            self._writer.tape.outputs += gradients
            for weight, (value, at) in updates.items():
                self._add("update", weight.name, value, at, weight.before)

    def finish(self) -> None:
        self.end_step()
        self._writer.tape.outputs += self._gradients
        self._gradients = []

    def record(self, op: HostOp, operands: Sequence[TrackedArray], site: JaxPlace) -> list[ArrayState]:
        """Record any op. Returns the states of its results."""
        if self._writer.recording.steps and not self.step:
            self._own_updates.note(site, uses_gradient=any(each.state.gradient for each in operands))
        if op.name == "eq" and self._only_accumulates is None and _accumulates(site):
            self._only_accumulates = not op.results[0].all()
        updates = site.phase == "optimizer" and not (_clips(site) or _accumulates(site))
        if updates:
            self._take_gradients(op, operands)
        if _applies_updates(site) and (op.casts or op.name == "add") and format_of(op.results[0].dtype):
            return [ArrayState(known=self._update(op, operands[0]))]
        gradient = not updates and (site.transposed or any(each.state.gradient for each in operands))
        return [ArrayState(known=known, gradient=gradient) for known in self._host.add_op(op)]

    def replace(self, old: Shadowed, new: Operand) -> None:
        """Compiled code gave other bits for this value."""
        if updated := self._updated.get(old):
            self._updated[new.known] = _Updated(updated.weight, Shadowed(new.known.result))
            if updated.weight in self._latest:
                self._latest[updated.weight] = new, self._latest[updated.weight][1]

    def _take_gradients(self, op: HostOp, operands: Sequence[TrackedArray]) -> None:
        for tracked, value in zip(operands, op.operands, strict=True):
            if tracked.state.gradient and value.real is not None and format_of(value.real.dtype):
                tracked.state.gradient = False
                self._add("gradient", "", value, op.at)
                self._gradients.append(self._writer.tape.outputs.pop())

    def _update(self, op: HostOp, first: TrackedArray) -> Shadowed:
        """The sum of a weight and its update, or a cast before or after that."""
        start, earlier = op.operands[0], [self._updated.get(each.known) for each in op.operands]
        if earlier[0]:
            weight = earlier[0].weight
        else:
            before = self._writer.sketch_all(start.real, start.known.shadows)
            weight = _Weight(self._names.of(first.array) or "", before)
        op.operands = [
            Operand(each.real, old.known) if old else each for each, old in zip(op.operands, earlier, strict=True)
        ]
        (known,) = self._host.add_op(op)
        self._latest[weight] = Operand(op.results[0], known), op.at
        if not op.casts:
            self._added.add(weight)
        in_use = Shadowed(known.result, known.shadows if self._writer.recording.close else (), known.at)
        self._updated[in_use] = _Updated(weight, known)
        return in_use

    def _add(self, kind: str, name: str, value: Operand, at: At, before: tuple[int, ...] = ()) -> None:
        real, known = value
        weight = before[0] if before else -1
        self._writer.add_output(
            kind, name, known.result, at, real, known.shadows, dtype=real.dtype.name, before=before, weight=weight
        )


@functools.lru_cache(4096)
def _applies_updates(site: JaxPlace) -> bool:
    return any("apply_update" in code.co_qualname and _APPLIERS.search(code.co_filename) for code, _ in site.stack)


@functools.lru_cache(4096)
def _clips(site: JaxPlace) -> bool:
    """Gradients count as they are after clipping, which is how PyTorch's optimizers get them."""
    return any(_CLIPPING.search(frame[0].co_qualname) and is_optimizers((frame,)) for frame in site.stack)


@functools.lru_cache(4096)
def _accumulates(site: JaxPlace) -> bool:
    """Whether the op is `optax.MultiSteps`' own, and not that of the optimizer inside it."""
    names = (frame[0].co_qualname for frame in site.stack if is_optimizers((frame,)))
    return next((name for name in names if not name.startswith("tree_")), "").startswith("MultiSteps.")
