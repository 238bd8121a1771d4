"""The fixes that differ for ONNX, by the names of its ops."""

from tensorsan._analyses.blame.advice import Rows
from tensorsan._analyses.blame.fixes import TOO_LARGE


def _fixes(then: str) -> Rows:
    """`then` says how to come by a model with the right nodes in float32."""
    return (
        (("overflow", "cast_overflow"), "", "mask", "Use -1e4 as the mask, or choose with Where and do not add it."),
        (
            TOO_LARGE,
            "Exp Sinh Cosh",
            "",
            "Use a stable op (Sigmoid, Softplus, Softmax, ReduceLogSumExp), or scale down what feeds this one.",
        ),
        (TOO_LARGE, "ReduceProd CumProd Det", "", "Work with a sum of logarithms."),
        (TOO_LARGE, "", "narrow", f"Keep this node and those that read its result in float32. {then}"),
        (("cast_overflow",), "", "narrow", f"Keep this value in float32. {then}"),
        (("misused_sentinel",), "Mul", "", "0 * Inf and 0 * NaN are NaN. Choose with Where, not by a product."),
        (
            ("misused_sentinel",),
            "",
            "",
            "Take those elements out with Where before this node, or use a finite constant.",
        ),
        (("division_by_zero",), "Log", "probabilities", "These are probabilities: take LogSoftmax of their logits."),
        (
            ("division_by_zero",),
            "Log ReduceLogSum",
            "",
            "Use LogSoftmax for probabilities. Put a Clip with a minimum of {eps} here only if a floor is meant.",
        ),
        (
            ("division_by_zero",),
            "",
            "0 / 0 & clampable",
            "Give the divisor a Clip with a minimum of {eps}, which makes those elements 0.",
        ),
        (("epsilon_underflow",), "", "", f"Keep these nodes in float32, or raise the epsilon to {{eps}}. {then}"),
        (
            ("division_by_zero",),
            "",
            "",
            "Mend what makes the divisor 0. Where the numerator is 0 too, put 1 in the divisor's place with Where.",
        ),
        (
            ("domain_error",),
            "",
            "",
            "If only rounding took the operand out of the op's domain, Clip it; else mend its maker.",
        ),
        (
            ("cast_overflow",),
            "",
            "",
            "Scale the value to within {limit} before the cast, or keep it in a wider format.",
        ),
        (("bad_weight",), "", "", "Export or convert the model again; `tensorsan scan` lists every bad weight."),
        (("bad_input",), "", "", "Clean those values, or mask them, before they are fed to the model."),
    )


FIXES = _fixes("`tensorsan headroom` on the float32 model finds the nodes to keep, and writes that model.")
FIXES_IN_HEADROOM = _fixes("This report lists them all under `keep`.")
