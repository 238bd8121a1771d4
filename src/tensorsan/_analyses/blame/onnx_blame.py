"""The blame for an ONNX model, whose inputs, weights and outputs have names, and whose branches are ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np

from tensorsan._analyses.blame import onnx_advice
from tensorsan._analyses.blame.analysis import Blame
from tensorsan._analyses.blame.onnx_branches import Branches
from tensorsan._analyses.blame.onnx_dropped import DroppedNans
from tensorsan._analyses.blame.shadows import ShadowOp
from tensorsan._analyses.blame.taints import Birth, Intent, TracedSymptom
from tensorsan._report import Damage, Finding, Note
from tensorsan._trace.inspector import Array, Inspector
from tensorsan._trace.model_records import ModelOutput, ModelTensor
from tensorsan._trace.onnx_records import Branch, ConvertedModel, EarlyEnd, NodeOp, SkippedSubgraph
from tensorsan._trace.ops import Role
from tensorsan._trace.records import Program, Record, UseKind
from tensorsan._trace.values import DATA, NEGINF, finite_up_to, kind_names


class OnnxBlame(Blame):
    """A run goes on after a finding. `has_news` stops it only for a loop that might never end."""

    fixes = onnx_advice.FIXES
    follows_wrong_numbers = False

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        super().__init__(ignore)
        self.branches = Branches(self.shadows, self.verdicts, self.use)
        self._dropped = DroppedNans(self.shadows, self.verdicts)

    def take(self, record: Record) -> None:
        match record:
            case NodeOp():
                self.op(record)
                self.branches.computed(record)
                self._dropped.computed(record)
            case ModelTensor():
                self._name_birth(record)
            case ModelOutput():
                self._returned(record)
            case Branch():
                self.branches.decided(record)
            case SkippedSubgraph():
                self.ledger.warn(f"these inputs did not reach the {record.name}", record.place)
            case EarlyEnd():
                self._dropped.stopped(record.alive)
                self.end(record)
            case ConvertedModel():
                self.fixes = onnx_advice.FIXES_IN_HEADROOM
                super().take(Program())
            case _:
                super().take(record)
        self.has_news = self.branches.endless_loop is not None

    def judge(self, op: ShadowOp) -> None:
        if (inspector := op.inspector) is not None:
            _measure_cast_integers(op, inspector)
            if _is_only_masking(op):
                op = dataclasses.replace(op, inspector=_EvidenceOnly(inspector))
            elif op.rule.role is Role.OPAQUE:
                op = dataclasses.replace(op, inspector=_WithoutRerun(inspector))
        super().judge(op)

    def finding(self, symptom: TracedSymptom, program: Program) -> Finding:
        finding = super().finding(symptom, program)
        origin = dataclasses.replace(finding.origin, tensor=symptom.taint.birth.tensor)
        # No option makes the run of a model more exact.
        return dataclasses.replace(finding, origin=origin, rerun=None)

    def _name_birth(self, tensor: ModelTensor) -> None:
        """A bad value that came in is blamed on the input or the weight that holds it."""
        if tensor.value.finite:
            return
        birth = self.shadows.of(tensor.value).taints[0].birth
        if birth.link.when.phase == "input":
            birth.tensor, birth.damage = tensor.name, tensor.inspector.damage(0)
            birth.cause = birth.cause if tensor.kind == "input" else "bad_weight"

    def _returned(self, output: ModelOutput) -> None:
        self._dropped.used(output.values)
        value = self.shadows.of(output.values[0])
        # No program goes on to branch on a comparison in an output, so only a test of finiteness has an answer.
        is_test = all(flag.alarm is not None for flag in value.flags)
        self.use(output if is_test else dataclasses.replace(output, answer=None))
        if value.taints and _is_bad_weight(value.taints[0].birth):
            self.use(dataclasses.replace(output, kind=UseKind.CHECKED))
        elif value.taints and not any(taint.reportable for taint in value.taints):
            what = f"an output holds {kind_names(value.kinds)}, taken as deliberate or as passed on from the input"
            self.ledger.warnings[Note(what, tensor=output.name)] = None
        elif value.counts.zero == value.size > 1:
            self.ledger.warnings[Note("an output is all zeros", tensor=output.name)] = None


class _EvidenceOnly(Inspector):
    """Makes the blame go by the counts."""

    def __init__(self, whole: Inspector) -> None:
        self._whole = whole

    def evidence(self, position: int, index: tuple[int, ...]) -> str | None:
        return self._whole.evidence(position, index)

    def damage(self, position: int) -> Damage | None:
        return self._whole.damage(position)


class _WithoutRerun(_EvidenceOnly):
    """For a node that runs whole subgraphs. A wider run would not show which op in them is to blame."""

    def operand(self, position: int) -> Array | None:
        return self._whole.operand(position)

    def result(self, position: int) -> Array | None:
        return self._whole.result(position)


def _measure_cast_integers(op: ShadowOp, inspector: Inspector) -> None:
    """Integers have no census, and the cause of a cast's Inf lies in how large they were."""
    if op.rule.casts and op.inputs[0].format is None and not op.outputs[0].finite:
        operand = inspector.operand(0)
        if operand is not None and operand.dtype.kind in "iuf":
            op.inputs[0].counts = finite_up_to(float(np.abs(operand, dtype=float).max()))


def _is_only_masking(op: ShadowOp) -> bool:
    """Whether an Add or a Cast only makes or passes on a mask that overflows to -Inf.

    Healthy float16 models do so in each layer. The counts explain it, so they pay for no copy and no rerun.
    """
    output, adds = op.outputs[0], op.rule.symbol == "+"
    if output.format is None or output.kinds != NEGINF or not (adds or op.rule.casts):
        return False
    masks = [value for value in op.inputs if value.taints]
    if not all(taint.birth.masklike for value in masks for taint in value.taints):
        return False
    at_limit = adds and any(value.max_abs == output.format.max for value in op.inputs)
    no_new = any(output.bad * value.size == value.bad * output.size for value in masks)
    return at_limit or no_new or output.basis != DATA


def _is_bad_weight(birth: Birth) -> bool:
    """Unlike an input's, a weight's NaN marks nothing as missing. Its -Inf may be a mask."""
    return birth.cause == "bad_weight" and birth.kinds != NEGINF and birth.intent is not Intent.IGNORED
