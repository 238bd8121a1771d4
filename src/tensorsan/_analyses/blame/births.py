"""Makes a birth of an op, with its cause, its intent and the evidence that is at hand."""

from __future__ import annotations

from tensorsan._analyses.blame import causes, clues, wider
from tensorsan._analyses.blame.counts import (
    link_of,
)
from tensorsan._analyses.blame.ledger import Ledger
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import Birth, ChainLink, Intent, Taint, most_suspect
from tensorsan._render.op_names import op_name
from tensorsan._trace.ops import NORMALISE_ROWS, Role
from tensorsan._trace.values import DATA, MASKS, NAN, NEGINF, kind_names

_UNEXPLAINED = (
    "its operands, when last counted, do not explain it; code that the tracer cannot see may have written them"
)


class Births:
    """Of one output of an op. It is `exact` if the first bad element of a census is one of those being explained."""

    def __init__(self, ledger: Ledger, position: int, *, exact: bool) -> None:
        self.ledger, self._position, self._exact = ledger, position, exact

    def born(self, op: ShadowOp, output: Shadow, kinds: int) -> Taint:
        assert output.format is not None
        # A divisor may count the values that are not NaN, as in `nanmean`. With none left, those NaNs are to blame.
        counted = [flag.taint for value in op.inputs for flag in value.flags if flag.alarm is not None]
        counted = counted if op.rule.divides else []
        if accidents := [taint for taint in counted if taint.reportable and not taint.birth.missing]:
            return accidents[0].onward(kinds)
        wide = wider.kind_at(op, self._position, output.counts.first_bad) if self._exact else None
        cause = causes.cause_of(op, output, kinds, wide)
        intent = Intent.ACCIDENT
        if cause == "division_by_zero" and output.basis != DATA and not kinds & NAN and op.when.phase == "forward":
            intent = Intent.SENTINEL if op.rule.logarithm and output.basis == MASKS else Intent.PLAUSIBLE
        elif cause == "unseen_kernel" and kinds == NEGINF:
            intent = Intent.PLAUSIBLE
        taint = self.register(op, output, kinds, cause, intent, related=causes.upstream(op, cause))
        birth = taint.birth
        if cause == "unknown":
            birth.uncertain, birth.rerun = (None, None) if op.inspector else (_UNEXPLAINED, "--sync")
        at_limit = op.rule.symbol in ("+", "-") and any(v.max_abs == output.format.max for v in op.inputs)
        birth.masklike = cause in causes.OVERFLOWS and kinds == NEGINF and (at_limit or output.basis != DATA)
        birth.log_of_zero = kinds == NEGINF and ((birth.masklike and at_limit) or op.rule.logarithm)
        birth.missing = bool(counted)
        # One call has counted the values and divided by the count.
        if counted and op.name == "aten.div" and op.inputs[-1].place is op.place:
            birth.composite = "nanmean"
        return taint

    def sentinel(self, op: ShadowOp, output: Shadow, kinds: int) -> Taint:
        # The framework writes a NaN of its own to say that a result or a derivative is undefined.
        if kinds & NAN and (op.when.derivative or op.rule.undefined):
            cause = "singular_derivative" if op.when.derivative else "domain_error"
            return self.register(op, output, kinds, cause, Intent.ACCIDENT)
        # A NaN is a way to mark values, but not a factor or a rate that anyone means.
        computes = op.rule.role is Role.COMPUTE or (op.rule.clamps and not op.rule.scrubs)
        if op.setting or (kinds & NAN and computes and op.basis == DATA):
            name, place = op.setting or (None, op.place)
            source = ShadowOp(op.name, op.rule, place, op.when, op.inputs, op.outputs)
            taint = self.register(source if name else op, output, kinds, "bad_input", Intent.ACCIDENT)
            taint.birth.number = f"A Python or NumPy number that was given to {op_name(op.name)}"
            if name:
                taint.birth.number = f"The optimizer's {name}, a Python or NumPy number,"
            return taint
        return self.register(op, output, kinds, "misused_sentinel", Intent.SENTINEL)

    def misuse(self, op: ShadowOp, output: Shadow, sentinels: list[Taint], kinds: int) -> Taint:
        rows = op.rule.softmax or (op.when.derivative and str(op.place.derives).endswith(NORMALISE_ROWS))
        cause = "masked_row" if rows and kinds & NAN else "misused_sentinel"
        if op.rule.role is Role.OPAQUE:
            cause = "unseen_kernel"
        related = tuple(
            taint.birth.link._replace(role="wrote", what=f"wrote the {kind_names(taint.birth.kinds)}")
            for taint in most_suspect(sentinels)
        )
        return self.register(op, output, kinds, cause, Intent.ACCIDENT, related=related)

    def as_mark(self, op: ShadowOp, output: Shadow, taint: Taint) -> Taint:
        """`x[m] *= nan` marks values, but `x[m] *= rate` looks the same. So it is a sentinel, with a warning."""
        self.ledger.handle(taint.birth, "was stored in the place of chosen elements, which may mark them as missing")
        return self.register(op, output, taint.kinds, "misused_sentinel", Intent.SENTINEL)

    def register(
        self, op: ShadowOp, output: Shadow, kinds: int, cause: str, intent: Intent, related: tuple[ChainLink, ...] = ()
    ) -> Taint:
        birth = Birth(link_of(op, output, role="born"), op.rule, cause, intent, kinds, related=related)
        birth.rerun, birth.kernel = op.rerun, op.kernel
        self.ledger.enter(birth)
        if birth.intent is not Intent.SENTINEL:
            birth.operands = tuple(value.census() for value in op.inputs if value.format)[:8]
            birth.evidence = self.evidence(op, output)
            if op.inspector and birth.intent is not Intent.IGNORED:
                birth.damage = op.inspector.damage(self._position)
            if birth.intent in (Intent.ACCIDENT, Intent.PLAUSIBLE) and output.format:
                birth.clues = clues.gather(op, output, birth, exact=self._exact)
        reportable = birth.intent is Intent.ACCIDENT
        return Taint(birth, kinds, reportable, learned=op.learned, differentiated=op.differentiated)

    def evidence(self, op: ShadowOp, output: Shadow) -> str | None:
        index = output.census().first_bad
        if op.inspector is None or index is None or not self._exact:
            return None
        return op.inspector.evidence(self._position, index)
