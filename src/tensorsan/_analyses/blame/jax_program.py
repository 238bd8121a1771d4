"""The blame for a whole JAX program, in which a value may be born in one call and do harm in a later one."""

from __future__ import annotations

from collections.abc import Iterable

from tensorsan._analyses.blame import jax_ops
from tensorsan._analyses.blame.jax_blame import JaxBlame
from tensorsan._analyses.blame.op_symptoms import is_turned_away
from tensorsan._analyses.blame.taints import Birth, Intent, Taint, origin_key
from tensorsan._trace import jax_records as records
from tensorsan._trace.records import UseKind
from tensorsan._trace.thresholds import SKIPS_OF_A_COLLAPSE
from tensorsan._trace.values import NAN, Value, kind_names

_LAYERS = "dot_general", "conv_general_dilated"


class JaxProgramBlame(JaxBlame):
    def __init__(self, ignore: Iterable[str] = (), *, keep_going: bool) -> None:
        super().__init__(ignore, keep_going=keep_going)
        self._takers[records.NextStep] = self._next_step
        self._has_optimizer = False
        self._applied: set[Birth] = set()
        """Overflows in scaled gradients whose step was not skipped after all."""
        self._skipped = range(0)
        """The latest steps in a row in which a loss scaler has found an overflow."""

    def has_findings(self) -> bool:
        return bool(self.verdicts.origins)

    def is_wrong_choice(self, value: Value) -> bool:
        """Whether these integers or booleans would be a finding once they are used."""
        return any(flag.alarm is None and not is_turned_away(flag) for flag in self.shadows.of(value).flags)

    def origins_of(self, value: Value) -> records.Origins:
        shadow = self.shadows.of(value)
        taints = [*shadow.taints, *(flag.taint for flag in shadow.flags)]
        accidents = frozenset(taint.birth for taint in taints if _may_become_a_finding(taint))
        others = ((origin_key(each.birth), each.reportable) for each in taints if each.birth not in accidents)
        return records.Origins(accidents, frozenset(others))

    def _primitive(self, record: records.PrimitiveOp) -> None:
        taints = [taint for value in record.inputs if not value.finite for taint in self.shadows.of(value).taints]
        self._has_optimizer |= record.when.phase == "optimizer"
        for taint in taints:
            birth = taint.birth
            if record.primitive == "is_finite" and taint.reportable and jax_ops.is_scaled_overflow(birth):
                # A loss scaler has seen it, so the program may log the norm of these gradients.
                birth.seen_by_scaler = True
                birth.scaled |= birth not in self._applied
                self._count_skip(taint, record)
            elif taint.reportable and taint.in_gradients and _is_used_as_weight(taint, record):
                self._apply(birth)
                if self._has_optimizer and record.differentiated and taint.kinds & NAN:
                    what = f"{kind_names(taint.kinds)} in a weight after an update"
                    self.verdicts.harm("weight", what, record.place, record.when, taint)
        super()._primitive(record)

    def _host_read(self, use: records.HostUse) -> None:
        if use.kind is UseKind.EXPORT and (value := self.shadows.of(use.values[0])).size > 1:
            for taint in value.taints:
                self._apply(taint.birth)
        super()._host_read(use)
        self.verdicts.release_absorbed()

    def _count_skip(self, taint: Taint, record: records.PrimitiveOp) -> None:
        step, skipped = taint.birth.link.when.step, self._skipped
        if step < skipped.stop:
            return
        self._skipped = range(skipped.start if step == skipped.stop else step, step + 1)
        if len(self._skipped) == SKIPS_OF_A_COLLAPSE:
            what = f"{kind_names(taint.kinds)} in the gradients of {SKIPS_OF_A_COLLAPSE} steps in a row"
            self.verdicts.harm("collapse", what, record.place, record.when, taint)

    def _apply(self, birth: Birth) -> None:
        if birth.scaled:
            birth.scaled = False
            self._applied.add(birth)

    def _next_step(self, step: records.NextStep) -> None:
        self.tests.close(failed=False, has_optimizer=step.has_optimizer)
        self.tests.began_backward()
        self.verdicts.release_absorbed()


def _may_become_a_finding(taint: Taint) -> bool:
    return taint.reportable and not taint.birth.reported and taint.birth.intent is not Intent.IGNORED


def _is_used_as_weight(taint: Taint, record: records.PrimitiveOp) -> bool:
    """For a value that has been in gradients: whether a later step takes it, or a model that is evaluated."""
    if record.when.phase != "forward":
        return False
    if record.differentiated:
        return taint.birth.link.when.step < record.when.step
    return record.primitive in _LAYERS and record.outputs[0].size > 1
