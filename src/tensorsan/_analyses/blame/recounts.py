"""Explains a fresh census of memory that something may have written unseen: NumPy, a kernel or another rank."""

from __future__ import annotations

import dataclasses

from tensorsan._analyses.blame import elements
from tensorsan._analyses.blame.births import Births
from tensorsan._analyses.blame.counts import (
    kinds_of,
    link_of,
    sources_of,
    with_rivals,
)
from tensorsan._analyses.blame.handling import HandedToNumpy
from tensorsan._analyses.blame.inheritance import Inheritance
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import Intent, Taint, most_suspect
from tensorsan._trace.input_records import MISSING
from tensorsan._trace.inspector import Inspector
from tensorsan._trace.ops import COLLECTIVE, OPAQUE, RECOUNT
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.thresholds import MOST_ELEMENTS
from tensorsan._trace.values import INF, NAN, NEGINF

_UNSEEN = "no op that the tracer saw wrote it; an extension, a kernel or a NumPy view may have, at any time before"
_WRITERS_INTENT = {"bad_input": Intent.INPUT, "misused_sentinel": Intent.SENTINEL}


class Recount:
    def __init__(self, op: ShadowOp, births: Births, inheritance: Inheritance, handed: HandedToNumpy) -> None:
        self._op, self._births, self._inheritance, self._handed = op, births, inheritance, handed

    def taints(self, output: Shadow) -> tuple[Taint, ...]:
        op = self._op
        taints = most_suspect(self._recounted(op, output))
        _keep_wide_values(op, output)
        return (len(taints) > 1 and elements.recounted(op, taints)) or with_rivals(op, output, taints)

    def _recounted(self, op: ShadowOp, output: Shadow) -> list[Taint]:
        """Explain a fresh census by the newest records of that memory, and what is left over by its writer."""
        kinds = output.kinds
        nans, infs = output.counts.nan, output.counts.posinf + output.counts.neginf
        taints: list[Taint] = []
        for record in op.inputs:
            wanted = (NAN if nans > 0 else 0) | (INF if infs > 0 else 0)
            for source in record.taints:
                if source.kinds & wanted:
                    # A view that negates or conjugates shows the other sign.
                    signs = source.kinds & kinds & INF or (kinds & INF if source.kinds & INF else 0)
                    taints.append(dataclasses.replace(source, kinds=source.kinds & kinds & NAN | signs))
            nans -= record.counts.nan
            infs -= record.counts.posinf + record.counts.neginf
        left = kinds & ~kinds_of(taints)
        if op.writer is not None:
            left |= (NAN if nans > 0 else 0) | (kinds & INF if infs > 0 else 0)
        if left:
            writer = op.writer or ExternalWrite("an unseen write", op.place, op.when, "unseen_kernel", (), _UNSEEN)
            taints += self._written(writer, output, left, op.inspector)
        return taints

    def _written(
        self, writer: ExternalWrite[Shadow], output: Shadow, kinds: int, inspector: Inspector | None
    ) -> list[Taint]:
        if writer.of_nan and kinds & NAN:
            writer = writer.of_nan
        rule = COLLECTIVE if writer.remote else OPAQUE if writer.cause == "unseen_kernel" else RECOUNT
        op = ShadowOp(writer.op, rule, writer.place, writer.when, writer.inputs, [output], rerun=writer.rerun)
        sources = sources_of(op)
        if writer.cause == "bad_input" and not writer.remote and not sources and self._handed.open:
            numbers = inspector.result(0) if inspector and output.size <= MOST_ELEMENTS else None
            if returned := self._handed.returned(output, numbers):
                return [dataclasses.replace(symptom.taint, kinds=kinds) for symptom in returned]
        if inherited := [taint for taint in sources if taint.reportable]:
            return self._inheritance.computed(op, output, inherited)
        if not kinds & ~kinds_of(sources):
            return [taint.onward(taint.kinds & kinds) for taint in sources if taint.kinds & kinds]
        may_be_mask = rule is OPAQUE and kinds == NEGINF
        intent = _WRITERS_INTENT.get(writer.cause, Intent.PLAUSIBLE if may_be_mask else Intent.ACCIDENT)
        taint = self._entered(op, writer, output, kinds, intent)
        taint.birth.uncertain = None if taint.birth.entry else writer.uncertain
        is_bound = writer.python_numbers and not kinds & NAN
        taint.birth.masklike = is_bound or (writer.cause == "cast_overflow" and kinds == NEGINF)
        return [taint]

    def _entered(
        self, op: ShadowOp, writer: ExternalWrite[Shadow], output: Shadow, kinds: int, intent: Intent
    ) -> Taint:
        """A birth in NumPy changes the line that is named. The value is still input, and may mark missing data."""
        entry, made = link_of(op, output), writer.source.birth if writer.source else None
        # A pattern or a `ts.ignore` may cover either of the two lines.
        if made and made.cause != MISSING and not self._births.ledger.lets_pass(entry):
            # Memory may have been shared many steps before NumPy wrote to it.
            when = op.when if writer.cause == "bad_input" else self._op.when
            op = ShadowOp(made.op, op.rule, made.place, when._replace(phase="input"), (), op.outputs)
        taint = self._births.register(op, output, kinds, writer.cause, intent)
        taint.birth.source, taint.birth.entry = writer.source, None if op.place is entry.place else entry
        return taint


def _keep_wide_values(op: ShadowOp, output: Shadow) -> None:
    """A recount of memory that one op has written holds that op's overflow."""
    record = op.inputs[0] if len(op.inputs) == 1 else None
    if record and record.wide is not None and record.format is output.format and output.layout:
        output.wide = elements.as_seen_by(record.wide, record, output.layout, output.layout.shape)
