"""The blame for a whole JAX program, in which a value may be born in one call and do harm in a later one."""

from __future__ import annotations

from collections.abc import Iterable

from tensorsan._analyses.blame import jax_ops
from tensorsan._analyses.blame.jax_blame import JaxBlame
from tensorsan._analyses.blame.taints import Intent, Taint, origin_key
from tensorsan._trace import jax_records as records
from tensorsan._trace.values import NAN, Value, kind_names


class JaxProgramBlame(JaxBlame):
    def __init__(self, ignore: Iterable[str] = (), *, keep_going: bool) -> None:
        super().__init__(ignore, keep_going=keep_going)
        self._takers[records.NextStep] = self._next_step
        self._has_optimizer = False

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
                birth.scaled = birth.seen_by_scaler = True
            elif record.differentiated and record.when.phase == "forward" and _came_of_an_update(taint, record):
                birth.scaled = False
                if self._has_optimizer and taint.kinds & NAN:
                    what = f"{kind_names(taint.kinds)} in a weight after an update"
                    self.verdicts.harm("weight", what, record.place, record.when, taint)
        super()._primitive(record)

    def _host_read(self, use: records.HostUse) -> None:
        super()._host_read(use)
        self.verdicts.release_absorbed()

    def _next_step(self, step: records.NextStep) -> None:
        self.tests.close(failed=False, has_optimizer=step.has_optimizer)
        self.tests.began_backward()
        self.verdicts.release_absorbed()


def _may_become_a_finding(taint: Taint) -> bool:
    return taint.reportable and not taint.birth.reported and taint.birth.intent is not Intent.IGNORED


def _came_of_an_update(taint: Taint, record: records.PrimitiveOp) -> bool:
    """Whether it was in the gradients of an earlier step."""
    return taint.reportable and taint.in_gradients and taint.birth.link.when.step < record.when.step
