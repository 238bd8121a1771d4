"""Puts a finished call of a compiled graph on the tape: as the ops of a replay if it can, else kernel by kernel."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorsan._frontends.torch.counter import Counter
from tensorsan._frontends.torch.inductor.calls import NAME, CompiledCall, Result
from tensorsan._frontends.torch.inductor.fx_graph import Node, Rounding
from tensorsan._frontends.torch.inductor.operands import Operands
from tensorsan._frontends.torch.inductor.replay import Program, Recording, Trial
from tensorsan._frontends.torch.inductor.wrapper import Kernel
from tensorsan._frontends.torch.inspector import Call, TensorInspector
from tensorsan._frontends.torch.plans import plan_for
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._trace.ops import OPAQUE, RECOUNT, Rule, rule_for
from tensorsan._trace.places import Place
from tensorsan._trace.records import FusedKernel
from tensorsan._trace.values import NEGINF

_COPY = rule_for("clone")
_LOGARITHM = re.compile(r"_log(2|10|1p)?_(?!softmax)")
_MOST_PATTERNS = 64
_MOST_LARGE_REPLAYS = 16
"""For one graph on a GPU. A program that holds a harmless NaN at every step must not pay for a replay each time."""
_SMALL = 1 << 21
"""Elements of a graph's buffers up to which a replay takes no GPU memory to speak of."""


class Means(NamedTuple):
    """What there is to replay a call with."""

    operands: Operands | None
    waited: bool
    """Whether the call is judged as it returns."""
    counter: Counter
    may_wait_next_time: bool


class Explanation:
    """For a call that has read or written something that is not finite."""

    def __init__(self, call: CompiledCall, means: Means) -> None:
        self._means, self._operands = means, means.operands
        self._call, self._compiled, self._recorder = call, call.compiled, call.recorder
        self._bad = [each for each in call.launches if any(value.bad for value in each.writes)]
        inputs = [(at, value) for at, value in enumerate(call.inputs) if value and value.suspect]
        self._pattern = (
            tuple((at, value.kinds, value.place) for at, value in inputs),
            tuple((each.kernel.line, *(value.kinds for value in each.writes)) for each in self._bad),
            tuple(each.value.kinds for each in call.results),
        )
        self._written = _kinds_of([*(v for each in self._bad for v in each.writes), *(r.value for r in call.results)])
        self._only_masks = (
            self._written in (0, NEGINF)
            and all(value.kinds == NEGINF for _, value in inputs)
            and not any(_LOGARITHM.search(each.kernel.name) for each in self._bad)
        )
        self._eager: Trial | None = None
        self._eager_fits = False

    def emit(self) -> None:
        if self._only_masks and (known := self._compiled.replayed.get(self._pattern)) is not None:
            for result, value in zip(self._call.results, known, strict=True):
                if value and result.value.bad:
                    self._link(_COPY, [value], result)
            return
        program = self._program()
        if program is None or not self._replay(program):
            self._emit_kernels(replayable=program is not None)

    def _program(self) -> Program | None:
        call, compiled = self._call, self._compiled
        size = sum(value.size for each in call.launches for value in each.writes)
        small = self._operands and self._operands.exact and (self._means.waited or size <= _SMALL)
        is_worth_it = small or (not self._only_masks and compiled.large_replays < _MOST_LARGE_REPLAYS)
        inputs = self._operands.get() if self._operands and is_worth_it else None
        if inputs is None or compiled.graph is None or compiled.graph.unrepeatable:
            return None
        compiled.large_replays += not small
        # The record of a storage describes one input, and a view may share it with another.
        suspect = {position for position, value in enumerate(call.inputs) if value and value.suspect}
        return Program(
            compiled.graph, compiled.constants, inputs, compiled.artifacts.mutated, compiled.overwritten | suspect
        )

    def _replay(self, program: Program) -> bool:
        call = self._call
        with program.unnoticed(self._recorder):
            try:
                trial = self._fitting_trial(program)
            except Exception:  # out of memory, or a node that only the compiler can run
                return False
            if trial is None:
                return False
            locate = functools.partial(self._locate, trial)
            recording = Recording(self._recorder, self._means.counter, call.when, locate)
            differentiated = self._compiled.artifacts.differentiated
            found = recording.run(program, trial.rounding, call.inputs, call.learned, differentiated=differentiated)
            twins = [found[each.position] for each in call.results]
            for result, twin in zip(call.results, twins, strict=True):
                if twin and (result.value.bad or (result.value.format is None and twin[1].suspect)):
                    self._link(_COPY, [twin[1]], result, twin[0])
        if self._only_masks and len(self._compiled.replayed) < _MOST_PATTERNS:
            self._compiled.replayed[self._pattern] = [twin and twin[1] for twin in twins]
        return True

    def _locate(self, trial: Trial, node: Node) -> tuple[Place, FusedKernel | None]:
        """A node's place, and what a finding must say of its kernel."""
        assert self._eager is not None
        lines, kernel = self._compiled.lines(self._call.site), self._kernel_of(node)
        name, near = (kernel.name, kernel.line) if kernel else (NAME, 0)
        kinds, differs = trial.nodes.get(id(node), 0), None
        if not self._eager_fits and kinds & ~self._eager.nodes.get(id(node), 0):
            differs = "float32" if trial.rounding is Rounding.FLOAT32 else "fma"
        listed = lines.doubt_about(node, near) if kinds else None
        return lines.place_of(node, near), FusedKernel(name, listed, differs) if listed or differs else None

    def _fitting_trial(self, program: Program) -> Trial | None:
        """The run that gives all that the kernels gave, and the least that they did not. Eager rounding comes first."""
        trials: list[Trial] = []
        for rounding in _roundings(program):
            # A fused multiply-add is tried only for what nothing else explains.
            if rounding & ~Rounding.FLOAT32 and any(not self._misfit(each)[0] for each in trials):
                break
            trial = Trial(program, rounding)
            self._eager = self._eager or trial
            if all(not each.value.kinds & ~trial.results[each.position] for each in self._call.results):
                trials.append(trial)
                if self._misfit(trial) == (False, 0):
                    break
        self._eager_fits = self._eager in trials and not self._misfit(trials[0])[0]
        best = min(trials, key=self._misfit, default=None)
        # What no run explains in an inner buffer may be a kernel's scratch, if a result is explained.
        is_enough = best and (not self._misfit(best)[0] or any(each.value.bad for each in self._call.results))
        return best if is_enough else None

    def _misfit(self, trial: Trial) -> tuple[bool, int]:
        given = _kinds_of([value for value in self._call.inputs if value])
        missing = self._written & ~(trial.kinds | given | NEGINF)
        return bool(missing), sum(bool(kinds & ~(self._written | given)) for kinds in trial.nodes.values())

    def _kernel_of(self, node: Node) -> Kernel | None:
        """Where Inductor does not say, the first kernel that wrote what it had not read, and no mere mask."""
        bad = [each.kernel for each in self._bad]
        every = (kernel for wrapper in self._compiled.wrappers for kernel in wrapper.kernels)
        own = (kernel for kernel in itertools.chain(bad, every) if node.name in kernel.nodes)
        new = (each.kernel for each in self._bad if _kinds_of(each.writes) & ~_kinds_of(each.reads) & ~NEGINF)
        return next(itertools.chain(own, new, bad), None)

    def _emit_kernels(self, *, replayable: bool) -> None:
        call, compiled, eager = self._call, self._compiled, self._eager
        can_replay = bool(compiled.graph and not compiled.graph.unrepeatable)
        rerun = "--sync" if can_replay and not replayable and not self._recorder.pending.sync else "--eager"
        is_mismatch = bool(
            eager and self._misfit(eager)[0] and self._operands and self._operands.exact
            and compiled.graph and not compiled.graph.is_random
        )  # fmt: skip
        for kernel, reads, writes in call.launches:
            op = PendingOp(kernel.name, kernel.rule, call.site, call.when, reads, writes, learned=bool(call.learned))
            if any(value.suspect for value in reads) or any(value.bad for value in writes):
                compiled.locate(op, kernel, call.site, is_mask=_kinds_of(writes) == NEGINF and not _kinds_of(reads))
                op.differentiated = op.learned and compiled.artifacts.differentiated
                op.rerun = rerun if kernel.rule is OPAQUE and not is_mismatch else None
                if is_mismatch and op.kernel:
                    op.kernel = op.kernel._replace(differs="unknown")
            self._recorder.pending.emit(op)
        for result in call.results:
            if not result.sources:
                self._link(OPAQUE, [value for value in call.inputs if value], result, rerun=rerun)
            else:
                self._link(RECOUNT if result.value.format else _COPY, result.sources, result)
        worth_a_wait = rerun == "--sync" and self._means.may_wait_next_time and not self._only_masks
        if worth_a_wait and len(compiled.missed) < _MOST_PATTERNS:
            compiled.wait_next_time |= self._pattern not in compiled.missed
            compiled.missed.add(self._pattern)

    def _link(
        self,
        rule: Rule,
        sources: list[TensorValue],
        result: Result,
        twin: Tensor | None = None,
        rerun: str | None = None,
    ) -> None:
        """Tell the tape that a result holds these values. With both tensors at hand, elements can be followed."""
        op = PendingOp(NAME, rule, self._call.site, self._call.when, sources, [result.value])
        op.rerun = rerun
        tensor = result.tensor() if self._means.waited and result.value.format else None
        if twin is not None and tensor is not None and twin.shape == tensor.shape:
            call = Call(plan_for(torch.ops.aten.clone.default), [twin], {})
            op.inspector = TensorInspector(rule, [twin], [tensor], {}, call)
        self._recorder.pending.emit(op)


def _roundings(program: Program) -> Iterator[Rounding]:
    yield Rounding.EAGER
    fused = Rounding.EAGER
    if any(node.narrow for node in program.graph.all_nodes):
        yield (fused := Rounding.FLOAT32)
    yield fused | Rounding.FMA_FIRST
    yield fused | Rounding.FMA_LAST


def _kinds_of(values: Sequence[TensorValue]) -> int:
    kinds = 0
    for value in values:
        kinds |= value.kinds
    return kinds
