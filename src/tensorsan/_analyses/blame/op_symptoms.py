"""The harm that an op itself does with a non-finite operand: it chooses by it, drops it, or makes a number of it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from tensorsan._analyses.blame import absorption, flags, padding
from tensorsan._analyses.blame.counts import link_of, sources_of
from tensorsan._analyses.blame.shadows import ShadowOp
from tensorsan._analyses.blame.taints import ChainLink, Flag, TracedSymptom
from tensorsan._analyses.blame.verdicts import Verdicts
from tensorsan._invocation import option
from tensorsan._render.op_names import op_name
from tensorsan._trace.ops import Role
from tensorsan._trace.values import DATA, NAN, kind_names

OnAbsorbed = Callable[[ShadowOp, TracedSymptom], None]


def look_for_harm(verdicts: Verdicts, op: ShadowOp, on_absorbed: OnAbsorbed) -> None:
    rule = op.rule
    for flag in flags.pass_on(op):
        decided(verdicts, flag)
    if rule.role is Role.CHOOSE:
        _chose(verdicts, op)
    elif rule.drops_nan is not None and not op.when.derivative and not op.outputs[0].counts.nan:
        for taint in op.inputs[rule.drops_nan].taints:
            met = link_of(op, op.inputs[rule.drops_nan])
            if taint.reportable and taint.kinds & NAN and not padding.excuses(verdicts, taint, met):
                verdicts.harm(
                    "choice", f"NaN turned into a finite number by {op_name(op.name)}", op.place, op.when, taint
                )
    elif rule.keeps_state:
        for taint in (taint for value in op.outputs for taint in value.taints):
            if taint.reportable and not taint.passed and not op.outputs[0].taints:
                what = "Inf in the optimizer's state"
                verdicts.absorbed(TracedSymptom("absorbed", what, op.place, op.when, taint, time.time()))
    _check_absorption(verdicts, op, on_absorbed)
    if op.outputs and all(value.finite for value in op.outputs) and op.outputs[0].format:
        for taint in sources_of(op):
            if taint.birth.dropped is None and taint.birth.link.when.phase == op.when.phase:
                taint.birth.dropped = _dropping(op)


def is_turned_away(flag: Flag) -> bool:
    """A comparison is how a program turns a few NaNs away. It is harm if all is NaN, or for a model's output."""
    taint, link = flag.taint, flag.link
    born = taint.birth.link.census
    # One bad element of a table may be broadcast over a whole tensor, and be only that element still.
    one_of_many = not taint.spread and born.counts.bad < math.prod(born.shape)
    wiped_out = link.census.counts.nan == math.prod(link.census.shape) > 1 and not one_of_many
    return flag.compared and not wiped_out and not (taint.learned and taint.spread)


def decided(verdicts: Verdicts, flag: Flag) -> None:
    """A NaN has decided a comparison or a ranking, and the result is used."""
    taint, link = flag.taint, flag.link
    if is_turned_away(flag):
        verdicts.handled(taint, "was turned away by a comparison")
    elif not padding.excuses(verdicts, taint, link):
        verdicts.harm("choice", f"{kind_names(taint.kinds)} decides {op_name(link.op)}", link.place, link.when, taint)


def _check_absorption(verdicts: Verdicts, op: ShadowOp, on_absorbed: OnAbsorbed) -> None:
    if (absorbed := absorption.harmful(op)) is not None:
        absorbed = absorbed.onward(absorbed.kinds)
        absorbed.turn(link_of(op, op.outputs[0], "makes a wrong finite number of it", "absorbed"))
        what = f"An overflow is absorbed by {op_name(op.name)}"
        on_absorbed(op, TracedSymptom("absorbed", what, op.place, op.when, absorbed, time.time()))
    elif op.rule.role is Role.MOVE and not op.when.derivative:
        _check_scrubbing(verdicts, op)
    elif (levelled := absorption.undecided(op)) is not None:
        doubt = "its true value is not known" if op.inspector else f"{option('sync')} tells whether the result is right"
        verdicts.ledger.handle(levelled.birth, f"is levelled off by {op_name(op.name)}; {doubt}")


def _check_scrubbing(verdicts: Verdicts, op: ShadowOp) -> None:
    """Replacing some bad values is how a program deals with them. Replacing all leaves nothing of the tensor."""
    tested = any(flag.alarm is not None for value in op.inputs for flag in value.flags)
    if not (op.rule.scrubs or tested) or not op.outputs or not op.outputs[0].finite:
        return
    for value in op.inputs:
        for taint in value.taints[:1] if value.bad == value.size == op.outputs[0].size else ():
            birth = taint.birth
            if not taint.reportable or birth.masklike or birth.missing or birth.log_of_zero:
                continue
            # A ratio of counts is 0/0 where there was nothing to count, so no data is lost with it.
            of_counts = birth.cause == "division_by_zero" and value.basis != DATA
            if (value.size > 1 and not of_counts) or taint.last.when.phase in ("backward", "optimizer"):
                what = f"{kind_names(value.kinds)} throughout a tensor that {op_name(op.name)} then wipes out"
                verdicts.harm("scrubbed", what, op.place, op.when, taint)
            else:
                verdicts.handled(taint, f"was replaced by {op_name(op.name)}")


def _chose(verdicts: Verdicts, op: ShadowOp) -> None:
    rule = op.rule
    for taint in sources_of(op):
        # If every candidate is infinite, one of them is chosen all the same.
        harmless = 0 if op.inputs[0].bad == op.inputs[0].size and not rule.orders else rule.passes_over
        if taint.kinds & NAN or (taint.reportable and taint.kinds & ~harmless):
            if padding.excuses(verdicts, taint, link_of(op, op.inputs[0])):
                continue
            kind, how = ("cast", "cast to an integer") if rule.casts else ("choice", f"decides {op_name(op.name)}")
            verdicts.harm(kind, f"{kind_names(taint.kinds & ~harmless)} {how}", op.place, op.when, taint)
            return


def _dropping(op: ShadowOp) -> ChainLink:
    if op.rule.role is Role.MOVE or op.rule.skips_nan:
        return link_of(op, op.outputs[0], "leaves it out of the forward result", "discarded")
    return link_of(op, op.outputs[0], "absorbs it", "absorbed")
