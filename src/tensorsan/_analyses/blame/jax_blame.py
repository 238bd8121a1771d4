"""The blame for a JAX call, with the rules that its primitives, derivatives and results need."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

from tensorsan._analyses.blame import jax_advice, jax_ops
from tensorsan._analyses.blame.analysis import Blame
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import Birth, Flag, Intent, Taint, TracedSymptom, origin_key
from tensorsan._report import Finding, Report, Unchecked
from tensorsan._trace import jax_records as records
from tensorsan._trace.ops import Role
from tensorsan._trace.places import Place, Spot, When, spot_of
from tensorsan._trace.records import End, Program, Record
from tensorsan._trace.values import DATA, NAN, Value, kind_names


class JaxBlame(Blame):
    fixes = jax_advice.FIXES
    terms = jax_advice.TERMS
    follows_wrong_numbers = False

    def __init__(self, ignore: Iterable[str] = (), *, keep_going: bool = True) -> None:
        super().__init__(ignore, keep_going=keep_going)
        self._paths: dict[Birth, str] = {}
        """For each bad input: its path among the arguments."""
        self._weights: set[Birth] = set()
        """The births of the bad inputs that are weights."""
        self._forward: dict[tuple[Spot, str], Birth] = {}
        """The latest birth of each op of the forward pass."""
        self._compared: dict[Spot, Flag] = {}
        """For each line, an accident that was born there and then went into a comparison."""
        self._released: dict[object, tuple[Taint, Place]] = {}
        """For each origin, an accident that left JAX, or whose test's answer did."""
        self._gaps: dict[Unchecked, None] = {}
        self._failed_step: When | None = None
        takers: dict[type[Record], Callable[[Any], None]] = {
            records.PrimitiveOp: self._primitive,
            records.Constant: self._constant,
            records.SelectedConstant: self._selected_constant,
            records.NamedInput: self._named_input,
            records.Reentry: self._reentry,
            records.BranchUse: self._branch,
            records.HostUse: self._host_read,
            records.ResultUse: self._result,
            records.LeftoverUse: self._leftovers,
            records.PossibleGap: self._possible_gap,
            records.FailedStep: self._step_failed,
        }
        self._takers.update(takers)

    def has_reported(self, value: Value) -> bool:
        """Whether a finding already names an origin of this value."""
        return any(taint.birth.reported for taint in self.shadows.of(value).taints)

    def add_to(self, report: Report) -> Report:
        return super().add_to(dataclasses.replace(report, unchecked=(*report.unchecked, *self._gaps)))

    def end(self, end: End) -> None:
        """Absorbed overflows are reported last, since a test of the same value is the plainer symptom."""
        self.tests.close(failed=end.failed, has_optimizer=end.has_optimizer)
        if self._failed_step:
            self._convict_handled(self._failed_step)
        super().end(end)

    def finding(self, symptom: TracedSymptom, program: Program) -> Finding:
        taint = symptom.taint
        if (birth := self._origin_of(taint.birth)) is not taint.birth:
            turns = tuple(turn for turn in taint.turns if turn[0].role == "passed" or not birth.kinds & NAN)
            taint = dataclasses.replace(taint, birth=birth, turns=turns)
        if birth in self._weights:
            taint = dataclasses.replace(taint, weight=self._paths.get(birth))
        finding = super().finding(symptom._replace(taint=taint), program)
        origin = dataclasses.replace(finding.origin, module=birth.link.place.module(), tensor=self._paths.get(birth))
        return dataclasses.replace(finding, origin=origin)

    def _origin_of(self, birth: Birth) -> Birth:
        """A derivative that fails where its op did is explained by what the forward pass then did with the result."""
        link = birth.link
        forward = self._forward.get((spot_of(link.place), link.called))
        if not (link.when.derivative and forward):
            return birth
        if forward.dropped:
            birth.dropped = forward.dropped
            return birth
        return forward if birth.cause == "singular_derivative" and forward.intent is Intent.ACCIDENT else birth

    def _primitive(self, record: records.PrimitiveOp) -> None:
        if all(value.finite for value in record.outputs) and not any(map(self.shadows.__contains__, record.inputs)):
            self.op(record)
            return
        op = jax_ops.prepared(record, self.shadows.of_op(record))
        if record.adds_gradient:
            # An input that a gradient is added to is a weight.
            taints = (taint for value in op.inputs for taint in value.taints if not taint.computed)
            self._weights.update(taint.birth for taint in taints if taint.birth.intent is Intent.INPUT)
        self.judge(op)
        self._note_births(record, op)
        if record.primitive == "is_finite":
            op.outputs[0].flags = jax_ops.finiteness_flags(op)
        elif op.rule.compares:
            op.outputs[0].flags = tuple(map(_as_branch, op.outputs[0].flags))
            for flag in (flag for flag in op.outputs[0].flags if flag.alarm is None):
                self._compared.setdefault(spot_of(flag.taint.birth.link.place), flag)
        for value, shadow in zip(record.outputs, op.outputs, strict=True):
            self.shadows.keep(value, shadow)

    def _note_births(self, record: records.PrimitiveOp, op: ShadowOp) -> None:
        taints = [taint for value in op.outputs for taint in value.taints]
        forward = op.when.phase == "forward"
        if forward and op.differentiated and not record.recomputed and op.rule.role is Role.COMPUTE:
            # An op on a side path may have dropped it, as logsumexp does when it takes the maximum.
            for taint in taints:
                taint.birth.dropped = None
        for birth in dict.fromkeys(taint.birth for taint in taints if not taint.passed):
            if birth.link.place is op.place and birth.link.when is op.when:
                if forward:
                    self._forward[spot_of(op.place), op.name] = birth
                if record.iterations:
                    loops = f"in iteration {' / '.join(map(str, record.iterations))} of the loop"
                    birth.evidence = f"{birth.evidence}, {loops}" if birth.evidence else loops

    def _constant(self, record: records.Constant) -> None:
        if record.write.outputs[0] not in self.shadows:
            self.op(record.write)

    def _selected_constant(self, record: records.SelectedConstant) -> None:
        """A value may be found and then written anew, as a median does with NaN and slogdet with -Inf."""
        others, shadow = list(map(self.shadows.of, record.others)), Shadow(record.operand)
        found = [flag.taint for value in others for flag in value.flags if flag.alarm]
        if record.selection == "slogdet":
            found += [taint for value in others for taint in value.taints]
        shadow.taints = tuple(taint for taint in found if taint.kinds & record.operand.kinds)
        if shadow.taints:
            shadow.basis = DATA
        else:
            self._constant(record)
            shadow = self.shadows.of(record.write.outputs[0])
        self.shadows.keep(record.operand, shadow)

    def _named_input(self, record: records.NamedInput) -> None:
        self.op(record)
        births = [taint.birth for taint in self.shadows.of(record.outputs[0]).taints]
        self._paths.update(dict.fromkeys(births, record.path))
        if record.is_weight:
            self._weights.update(births)

    def _reentry(self, record: records.Reentry) -> None:
        shadow = Shadow(record.value)
        shadow.taints = self.shadows.of(record.earlier).taints
        self.shadows.keep(record.value, shadow)

    def _branch(self, use: records.BranchUse) -> None:
        if self.tests.open or self.shadows.of(use.values[0]).flags:
            self.use(use)

    def _host_read(self, use: records.HostUse) -> None:
        value = self.shadows.of(use.values[0])
        if self.tests.open or value.taints or value.flags:
            self._release(use, value)

    def _result(self, use: records.ResultUse) -> None:
        value = self.shadows.of(use.values[0])
        if value.format or value.flags:
            self._release(use, value)

    def _release(self, use: records.HostUse | records.ResultUse, value: Shadow) -> None:
        """A value leaves JAX."""
        self.use(use)
        for taint in (*value.taints, *(flag.taint for flag in value.flags)):
            if taint.reportable:
                self._released.setdefault(origin_key(taint.birth), (taint, use.place))

    def _leftovers(self, use: records.LeftoverUse) -> None:
        """An array that outlives the call is state only if it has been through a backward pass."""
        for value in use.values:
            if any(map(_is_new_in_gradients, self.shadows.of(value).taints)):
                self.use(dataclasses.replace(use, values=[value]))

    def _possible_gap(self, gap: records.PossibleGap) -> None:
        deliberate = gap.value and not any(taint.reportable for taint in self.shadows.of(gap.value).taints)
        if not (self.verdicts.origins or deliberate):
            self._gaps[Unchecked(gap.what, gap.why)] = None

    def _step_failed(self, record: records.FailedStep) -> None:
        self._failed_step = record.when

    def _convict_handled(self, when: When) -> None:
        """A step is replayed because its result is not finite. An accident that it handled may have decided that."""
        compared = ((flag.taint, flag.link.place) for flag in self._compared.values())
        for taint, place in (*self._released.values(), *compared):
            if taint.birth.handled and not taint.birth.reported:
                what = f"{kind_names(taint.kinds)} in a step whose result is not finite"
                self.verdicts.harm("test", what, place, when, taint)


def _as_branch(flag: Flag) -> Flag:
    """A comparison of one number is an `if`, as in a line search or a sampler, even where a model made that number."""
    if flag.compared and flag.taint.learned and math.prod(flag.link.census.shape) == 1:
        return flag._replace(taint=dataclasses.replace(flag.taint, learned=False))
    return flag


def _is_new_in_gradients(taint: Taint) -> bool:
    return taint.reportable and not taint.birth.reported and taint.last.when.phase in ("backward", "optimizer")
