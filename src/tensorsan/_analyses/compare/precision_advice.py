"""Words the finding for a line whose rounding costs the answer, or whose op a GPU computes otherwise than the CPU."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorsan import formats
from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.wording import percent
from tensorsan._render.op_names import op_name, op_subject
from tensorsan._report import Finding
from tensorsan._report.comparison import Difference
from tensorsan._trace.results import Output, ResultTape, Rounding

_MUCH_FLUSHED = 0.25


class Blamed(NamedTuple):
    lines: list[Rounding]
    """The origin, then the others that must be widened with it."""
    output: Output
    total: float
    alone: float
    """The output's error if only the origin rounds."""
    rest: float
    """Its error if all lines round but these."""
    is_proved: bool
    is_one_weight: bool = False


def precision_finding(blamed: Blamed, shadow: str, tape: ResultTape) -> Finding:
    origin, on_cpu = blamed.lines[0], shadow == "cpu"
    lines = "this line" if len(blamed.lines) == 1 else f"these {len(blamed.lines)} lines"
    wide = "on the CPU" if on_cpu else f"in {shadow}"
    explanation, fix = _on_gpu(origin) if on_cpu else _why(origin, blamed.output, shadow)
    alone = "leaves nothing of the answer" if blamed.alone >= 1e3 else f"costs {percent(blamed.alone)}"
    verb = "falls" if blamed.is_proved else "only goes"
    proof = (
        f"With {lines} {wide}, the error {verb} from {percent(blamed.total)} to {percent(blamed.rest)}. The "
        f"origin alone {alone}."
    )
    shown = [wording.computed(each.op, each.place, each.when, dtype=each.dtype) for each in blamed.lines]
    name = {"gradient": "The gradients are", "update": "The weight updates are", "scores": "A choice's scores are"}.get(
        blamed.output.kind, f"{wording.name_of(blamed.output)} is"
    )
    weight = (blamed.output.how or None) if blamed.is_one_weight else None
    name = f"{wording.name_of(blamed.output)} is" if blamed.is_one_weight else name
    what = f"{name} {percent(blamed.total) if blamed.total < 1e3 else 'wholly'} off {'the CPU' if on_cpu else shadow}"
    return Finding(
        wording.origin_of(origin.op, origin.place, origin.when, tape, weight),
        "different_computation" if on_cpu else "lost_precision",
        explanation,
        fix,
        wording.symptom_of(blamed.output, what, tape),
        stack=origin.place.frames,
        uncertain=None
        if blamed.is_proved
        else "The program amplifies the rounding of many lines. This one costs most.",
        difference=Difference(program=tuple(shown), proof=proof),
    )


def _on_gpu(origin: Rounding) -> tuple[str, str]:
    explanation = (
        f"From the same operands, {op_name(origin.op)} gives a result on the GPU that is "
        f"{percent(origin.error)} off the CPU's."
    )
    if origin.dtype == "float32" and 1e-5 < origin.error < 5e-3 and ("mm" in origin.op or "conv" in origin.op):
        return (
            explanation,
            "Turn TF32 off for it: torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32.",
        )
    return (
        explanation,
        "Compute this line in a wider format or with another op. If one op alone is far off, report it to its makers.",
    )


def _why(origin: Rounding, output: Output, shadow: str) -> tuple[str, str]:
    format = formats.get(origin.dtype)
    widen = f"Compute this line in {shadow}, outside autocast, and cast back only after its result has been used."
    if math.isinf(origin.error):
        return (
            f"{op_subject(origin.op)} reaches {origin.max_abs:.3g}, beyond the {format.max:.5g} of {origin.dtype}. "
            "Later ops hide the Inf.",
            f"Keep this layer and what it adds to in {shadow}, or use bfloat16, which has the range.",
        )
    if origin.flushed >= _MUCH_FLUSHED:
        explanation = (
            f"{origin.flushed:.0%} of the results of {op_name(origin.op)} are too small for {origin.dtype}, and lose "
            "their digits or become 0."
        )
        if origin.when.phase == "backward":
            return (
                explanation,
                "Scale the loss (torch.amp.GradScaler), or train in bfloat16. Widening one line only "
                "moves the loss to the next.",
            )
        return explanation, widen
    if output.kind == "update" and origin.when.phase == "optimizer":
        return (
            f"The optimizer's steps are smaller than the spacing of {origin.dtype}, so {op_name(origin.op)} rounds "
            "most of them away.",
            "Keep the weights and the optimizer's state in float32 and use autocast, or use an optimizer "
            "with stochastic rounding or Kahan summation.",
        )
    spacing = format.eps * 2.0 ** math.floor(math.log2(origin.max_abs)) if origin.max_abs else 0.0
    steps = f", in steps of {spacing:.3g} at {origin.max_abs:.4g}" if spacing else ""
    return (
        f"{op_subject(origin.op)} rounds its result to {origin.dtype}{steps}, and what follows needs the "
        "digits that are lost.",
        widen,
    )
