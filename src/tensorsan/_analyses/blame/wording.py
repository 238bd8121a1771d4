"""Chooses a finding's explanation and fix, and fills them in with what is known of its birth."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Mapping

from tensorsan._analyses.blame import advice, callers, epsilons, forms
from tensorsan._analyses.blame.explanations import EXPLANATIONS
from tensorsan._analyses.blame.fixes import fix_for
from tensorsan._analyses.blame.taints import Birth, Taint
from tensorsan._analyses.growth import Growth
from tensorsan._invocation import option
from tensorsan._render import phrases
from tensorsan._render.op_names import as_subject, op_name
from tensorsan._trace.ops import VARIANCE
from tensorsan._trace.records import Program
from tensorsan._trace.values import NAN, NARROW, kind_names
from tensorsan.formats import get

_LEAST_BITS_NEAR_ONE = 16
"""With fewer, a margin that survives beside 1 changes the result: acos(0.99) is 0.14."""
_FIRST_STEPS = 4


def advice_for(
    taint: Taint, cause: str, program: Program, fixes: advice.Rows, terms: Mapping[str, str]
) -> advice.Advice:
    birth = taint.birth
    op = birth.link.called.rpartition(".")[2].removesuffix("_")
    circumstances, words = _circumstances(taint, op, program), _words(taint, program, terms)
    explanation = advice.first_fit(EXPLANATIONS, cause, op, circumstances) or advice.CAUSES[cause].explanation
    explanation = _with_details(explanation.format(**words), birth, cause)
    fix = fix_for(cause, op, circumstances, fixes).format(**words)
    return advice.Advice(as_subject(explanation), fix)


def _with_details(explanation: str, birth: Birth, cause: str) -> str:
    known = [census.values().max_abs for census in birth.operands]
    if cause == "overflow" and (largest := birth.clues.words.get("largest")):
        explanation += f" {largest}."
    elif cause == "overflow" and not birth.evidence and known and None not in known:
        explanation += f" Its operands reach {_number(max(filter(None, known), default=0.0))}."
    value = kind_names(birth.kinds)
    if birth.kernel and cause == "unseen_kernel":
        explanation = f"{value} came out of the compiled kernel {birth.kernel.name}, which could not be replayed."
    if birth.number:
        explanation = f"{birth.number} was {value}."
    if birth.growth and not birth.growth.leapt:
        (first, low), (last, high) = birth.growth.curve[0], birth.growth.curve[-1]
        explanation += f" From step {first} to step {last}, {birth.growth.what} grew from {low:.3g} to {high:.3g}."
    return explanation


def _words(taint: Taint, program: Program, terms: Mapping[str, str]) -> dict[str, str]:
    birth, link = taint.birth, taint.birth.link
    format = link.census.format
    assert format is not None
    function, library = callers.called_function(birth, program.optimizer), callers.library_of(link.place)
    op = function or op_name(link.called)
    # JAX names a primitive after the library function that it is a part of.
    within = function or (op if op.isidentifier() and op.lower() not in (birth.rule.name, "integer_pow") else None)
    part = "the derivative of " if link.when.derivative and link.place.derives else ""
    coarse = format.mantissa_bits < _LEAST_BITS_NEAR_ONE
    words = {
        "function": op,
        "op": ("the variance in " if birth.rule is VARIANCE else part) + op,
        "within": f" in {within}" if within else "",
        "caller": library or function or op,
        "module": phrases.module(link.place.module()) or "this layer",
        "weight": taint.weight or "",
        "value": kind_names(birth.kinds),
        "format": format.name,
        "limit": _number(format.max),
        "most": f"{math.log(format.max):.3g}",
        "eps": epsilons.text(epsilons.above_zero(format)),
        "margin": epsilons.text(epsilons.below_one(get("float32") if coarse else format)),
        "x": terms["widened"] if coarse else "x",
        "sync": option("sync"),
        "where": "",
        "owner": "",
        **birth.clues.words,
    }
    if growth := birth.growth:
        words |= {"began": str(growth.curve[0][0]), "slower": f"{_too_fast(growth):,}"}
    if kernel := birth.kernel:
        words |= {"kernel": kernel.name, "rounding": advice.ROUNDINGS.get(kernel.differs, "")}
    return words | {name: term.format(**words) for name, term in terms.items()}


def _circumstances(taint: Taint, op: str, program: Program) -> set[str]:
    birth, link = taint.birth, taint.birth.link
    format, function = link.census.format, callers.called_function(birth)
    frames = link.place.frames
    holding = {
        "mask": birth.masklike,
        "number": birth.number is not None,
        "mean of nothing": birth.kinds == NAN and math.prod(link.census.shape) == 1,
        "missing": birth.composite is not None,
        "scaled": birth.scaled,
        "growth": birth.growth is not None,
        "narrow": format is not None and format.name in NARROW,
        "plain overflow": not (birth.rule.exponential or birth.scaled),
        "optimizer": link.when.phase == "optimizer",
        "LBFGS": program.optimizer == "LBFGS",
        "training": program.has_optimizer,
        "library": bool(function or callers.library_of(link.place)),
        "softmax by hand": function in (None, "F.softmax") and not callers.library_of(link.place),
        "layer": bool(frames) and not frames[-1].user and link.place.module() is not None,
        "distribution": callers.in_distribution(link.place),
        # Such as "F.kl_div".
        function or "": True,
        "weight": taint.weight is not None,
        "where": "where" in birth.clues.words,
        "compiled": birth.rerun == "--eager",
        "gone": birth.kernel is not None and birth.rerun == "--sync",
        "rounding": birth.kernel is not None and birth.kernel.differs != "unknown",
    }
    found = forms.forms_of(op if link.when.derivative else birth.rule.name, birth.clues.earlier_ops, birth.later_ops)
    return {name for name, holds in holding.items() if holds} | birth.clues.facts | found


def _too_fast(growth: Growth) -> int:
    """How many times too high the rate was when the growth began.

    Along a direction of curvature c, a step multiplies the error by 1 - rate * c. So one that grows it g-fold has a
    rate of 1 + g times the best, which is 1 / c.
    """
    ratios = [high / low for (_, low), (_, high) in itertools.pairwise(growth.curve[:4])]
    # A loss is the square of the error.
    factor = statistics.median_low(ratios) ** (0.5 if growth.what == "the loss" else 1)
    # In a deep model the growth feeds on itself, and overstates. A rate that held for some steps was near the limit.
    return math.ceil(min(max(1 + factor, 2), 1000 if growth.curve[0][0] <= _FIRST_STEPS else 10))


def _number(value: float) -> str:
    return f"{value:,g}" if value < 1e6 else f"{value:.3g}"
