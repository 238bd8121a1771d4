"""The blame as an analysis of the tape: it carries each origin forward, and makes a finding where one does harm."""

from __future__ import annotations

import collections
import math
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorsan._analyses.blame import advice, causes, forms, loss_scaling, wider
from tensorsan._analyses.blame.attribution import taints_of
from tensorsan._analyses.blame.findings import finding_of
from tensorsan._analyses.blame.fixes import TERMS
from tensorsan._analyses.blame.handling import HandedToNumpy, Tests
from tensorsan._analyses.blame.input_advice import with_source
from tensorsan._analyses.blame.ledger import Ledger
from tensorsan._analyses.blame.op_symptoms import look_for_harm
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp, Shadows
from tensorsan._analyses.blame.taints import Birth, Intent, TracedSymptom
from tensorsan._analyses.blame.uses import Uses
from tensorsan._analyses.blame.verdicts import Verdicts
from tensorsan._analyses.blame.wrong_numbers import WrongNumbers
from tensorsan._render.op_names import op_name
from tensorsan._report import Finding, Report, Values
from tensorsan._trace import interests, records
from tensorsan._trace.bounds import may_overflow_variance
from tensorsan._trace.ops import VARIANCE, Role, Rule, rule_for
from tensorsan._trace.records import Backward, End, Op, Program, Received, Record, Step, Use, UseKind
from tensorsan._trace.session import Analysis
from tensorsan._trace.thresholds import VARIANCE_OVERFLOW
from tensorsan._trace.values import DATA, NEGINF, UNCOUNTED, Value

_EXPORTS = UseKind.READ, UseKind.EXPORT, UseKind.TO_NUMPY
_MOST_EXPORTS = 256


class Blame(Analysis):
    """Without `keep_going` it makes only the first finding. A `Program` record has the findings so far worded."""

    fixes: advice.Rows = ()
    """Advice in a frontend's own terms, by its own names for ops."""
    terms: Mapping[str, str] = TERMS
    """How its users write the code that advice names."""
    follows_wrong_numbers = True
    """Whether the frontend asks `follows`. Otherwise an absorbed overflow is harm at once."""

    def __init__(self, ignore: Iterable[str] = (), *, keep_going: bool = True) -> None:
        self.ledger = Ledger(ignore)
        self.verdicts = Verdicts(self.ledger)
        self.shadows = Shadows()
        self.tests = Tests(self.verdicts.convict)
        self.findings: list[Finding] = []
        self._keep_going = keep_going
        self._exported = collections.deque[tuple[tuple[int, ...], Birth]](maxlen=_MOST_EXPORTS)
        """The size and the counts of each bad value that has left the framework, with its origin."""
        self._handed = HandedToNumpy(self.verdicts.convict)
        self._uses = Uses(self.verdicts, self.tests, self._handed)
        self._wrong = WrongNumbers(self.verdicts)
        self._scaling = loss_scaling.LossScaling(self.verdicts)
        self._takers: dict[type[Record], Callable[[Any], None]] = {
            Op: self.op,
            Use: self.use,
            Backward: self._backward,
            Step: self._step,
            records.LayerPeaks: self._peaks,
            records.ScalerStep: self._scaling.stepped,
            records.Optimizers: lambda record: self.tests.set_optimizers(record.alive),
            Received: self._received,
            records.Forked: self._forked,
            End: self.end,
            Program: self._word_findings,
        }

    def interests_in(self, rule: Rule) -> int:
        """A finite op may lose an epsilon, saturate, apply a loss scale, or overflow inside."""
        if rule.takes_variance:
            return interests.HUGE_OPERAND
        recounts = rule.role is Role.RECOUNT
        scales = interests.LONE_NUMBER if recounts else interests.SCALED_NUMBER if rule.symbol == "*" else 0
        return scales | (interests.NARROW_RESULT if recounts or rule.floors or rule.casts or rule.root else 0)

    def follows(self, value: Value) -> bool:
        return self.shadows.has_wrong_numbers(value)

    def take(self, record: Record) -> None:
        if taker := self._takers.get(type(record)):
            try:
                taker(record)
            finally:
                self.has_news = bool(self.verdicts.convicted)
                waiting = self.tests.open or self._handed.open or self._wrong.open
                self.wants_reads = bool(waiting or self.verdicts.holds_absorbed)

    def pack(self, value: Value) -> bytes:
        return pickle.dumps(self.shadows.of(value).taints)

    def has_exported(self, values: Values) -> bool:
        """Whether an array with these counts has left the framework, and a finding names its origin."""
        counts = math.prod(values.shape), values.nan, values.posinf, values.neginf
        return any(each == counts and birth.reported for each, birth in list(self._exported))

    def add_to(self, report: Report) -> Report:
        return self.ledger.add_to(report, self.findings)

    def op(self, record: Op[Value]) -> None:
        plain = all(value.finite for value in record.outputs) and not any(map(self.shadows.__contains__, record.inputs))
        if plain and not interests.holds(self.interests_in(record.rule), record.inputs, record.outputs, record.scalars):
            return
        op = self.shadows.of_op(record)
        try:
            self.judge(op)
        finally:
            for value, shadow in zip(record.outputs, op.outputs, strict=True):
                self.shadows.keep(value, shadow)

    def judge(self, op: ShadowOp) -> None:
        """Give each of the op's outputs its taints, and look for harm."""
        rule = op.rule
        if op.reciprocals and op.reciprocals.finite and (zeros := op.reciprocals.counts.zero):
            # The factor of a row is zero if its variance overflowed.
            self._variance_overflowed(op, op.reciprocals, zeros)
        for position, output in enumerate(op.outputs):
            if not output.finite:
                output.taints = taints_of(op, position, self.ledger, self.shadows, self._handed)
            if output.is_narrow:
                self._note_rounding(op, output)
            if (rule.symbol == "*" or rule.role is Role.RECOUNT) and output.size == 1 and op.inputs:
                output.factor = loss_scaling.factor_of(op)
        if rule.takes_variance and not op.reciprocals and may_overflow_variance(op.inputs[0]):
            self._check_variance(op)
        if any(value.wrong for value in op.inputs):
            self._wrong.pass_on(op)
        if rule.role is Role.RECOUNT or not any(each.taints or each.flags for each in (*op.inputs, *op.outputs)):
            return
        if rule.unscales:
            self._scaling.unscaled(op)
        forms.note_later_op(op)
        look_for_harm(self.verdicts, op, self._absorbed)

    def use(self, use: Use) -> None:
        values = list(map(self.shadows.of, use.values))
        for value in values:
            self._wrong.used(value)
            for taint in value.taints if use.kind in _EXPORTS else ():
                if (
                    taint.birth.intent is not Intent.INPUT
                    and (each := ((value.size, *value.counts[:3]), taint.birth)) not in self._exported
                ):
                    self._exported.append(each)
        self._wrong.count_read()
        self._uses.judge(use, values)

    def end(self, end: End) -> None:
        self._wrong.close()
        self.verdicts.release_absorbed(all=True)
        self._handed.close()
        self.tests.close(failed=end.failed, has_optimizer=end.has_optimizer)
        self._scaling.ended(end.steps)

    def finding(self, symptom: TracedSymptom, program: Program) -> Finding:
        return with_source(finding_of(symptom, program, self.fixes, self.terms), symptom.taint.birth)

    def _absorbed(self, op: ShadowOp, symptom: TracedSymptom) -> None:
        if self.follows_wrong_numbers:
            self._wrong.start(op, symptom)
        else:
            self.verdicts.absorbed(symptom)

    def _word_findings(self, program: Program) -> None:
        convicted = self.verdicts.convicted
        if not self._keep_going:
            del convicted[1 - len(self.findings) :]
        while convicted:
            self.findings.append(self.finding(convicted.pop(0), program))

    def _backward(self, backward: Backward) -> None:
        root = self.shadows.of(backward.root)
        scaled = self.ledger.scaling = backward.scaled or loss_scaling.is_scaled_by_hand(root)
        self._handed.close()
        self._wrong.used(root)
        self._wrong.close()
        self.tests.began_backward()
        self.verdicts.began_backward()
        if root.finite:
            if root.size == 1 and not scaled:
                self.ledger.losses.add(backward.clock, root.max_abs)
        elif scaled and (birth := root.taints[0].birth).cause == "overflow" and birth.rule.symbol == "*":
            birth.scaled |= not root.taints[0].passed
        if not backward.trains:
            for taint in (taint for taint in root.taints[:1] if taint.reportable):
                self.verdicts.handled(taint, "was differentiated")
        elif root.size == 1:
            self.use(Use(UseKind.CHECKED, [backward.root], "in the loss", backward.place, backward.when, "loss"))
        elif root.kinds & ~NEGINF:
            how = "in the output that backward starts from"
            self.use(Use(UseKind.STATE, [backward.root], how, backward.place, backward.when, "loss"))
        self.verdicts.release_absorbed()

    def _step(self, step: Step) -> None:
        self.ledger.weights.add(step.when.step + 1, step.largest_weight)
        self.verdicts.stepped()
        self._handed.close()
        self._wrong.close()
        self.tests.stepped(step.optimizer, idle=step.idle)
        self.verdicts.release_absorbed()

    def _peaks(self, peaks: records.LayerPeaks) -> None:
        """The weights that an update leaves are those with which the next step begins."""
        self.ledger.peaks.add(peaks.kind, peaks.step + (peaks.kind == "weight"), peaks.names, peaks.peaks)

    def _received(self, received: Received) -> None:
        shadow = Shadow(received.value)
        shadow.taints = tuple(taint for packed in received.packed for taint in pickle.loads(packed))
        for taint in shadow.taints:
            if received.when:
                taint.birth.link = taint.birth.link._replace(when=received.when)
            self.ledger.enter(taint.birth)
        self.shadows.keep(received.value, shadow)

    def _forked(self, _: Record) -> None:
        """A child keeps what is known of the tensors that it inherits."""
        self.findings.clear()
        self.tests.open.clear()
        for account in (self.verdicts, self._handed, self._wrong, self.ledger):
            account.forget()

    def _variance_overflowed(self, op: ShadowOp, result: Shadow, count: int) -> None:
        variance = Shadow(Value(result.format, result.shape, result.size, DATA, UNCOUNTED._replace(posinf=count)))
        self.judge(ShadowOp(op.name, VARIANCE, op.place, op.when, op.inputs[:1], [variance]))
        self.judge(ShadowOp(op.name, rule_for("rsqrt"), op.place, op.when, [variance], [result]))

    def _check_variance(self, op: ShadowOp) -> None:
        operand, output = op.inputs[0], op.outputs[0]
        assert operand.format is not None
        wrong = wider.differs(op, 0, operand.format) if output.finite else False
        if wrong:
            self._variance_overflowed(op, output, 1)
        elif wrong is None and operand.exact and operand.max_abs > VARIANCE_OVERFLOW:
            self.ledger.warn(f"the operand of {op_name(op.name)} is so large that its variance overflows", op.place)

    def _note_rounding(self, op: ShadowOp, output: Shadow) -> None:
        assert output.format is not None
        rule = op.rule
        if rule.floors or rule.casts or rule.root or rule.role is Role.RECOUNT:
            causes.note_epsilon(op, output)
        if rule.casts and output.finite and op.inputs and output.counts.at_max > 0:
            source = op.inputs[0]
            if (source.format and source.max_abs > output.format.max * (1 + output.format.eps)) or source.bad:
                self.ledger.warn(f"a cast to {output.format.name} saturates at {output.format.max:g}", op.place)
