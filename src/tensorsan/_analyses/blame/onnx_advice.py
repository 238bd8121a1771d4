"""The fixes that differ for ONNX, by the names of its ops."""

from tensorsan._analyses.blame.advice import Fixes

_OVERFLOWS = ("overflow", "absorbed_overflow")


def _fixes(then: str) -> Fixes:
    """`then` says how to come by a model with the right nodes in float32."""
    return (
        (("overflow", "cast_overflow"), "", "mask", "Use -1e4 as the mask, or choose with Where and do not add it."),
        (
            _OVERFLOWS,
            "Exp Sinh Cosh",
            "",
            "Use a stable op (Sigmoid, Softplus, LogSoftmax, ReduceLogSumExp), or put a Clip before this one.",
        ),
        (_OVERFLOWS, "ReduceProd CumProd Det", "", "Work with a sum of logarithms."),
        (_OVERFLOWS, "", "narrow", f"Keep this node and those that read its result in float32. {then}"),
        (("cast_overflow",), "", "narrow", f"Keep this value in float32, or put a Clip before the cast. {then}"),
        (("misused_sentinel",), "Mul", "", "0 * Inf and 0 * NaN are NaN. Choose with Where, not by a product."),
        (
            ("misused_sentinel",),
            "",
            "",
            "Take those elements out with Where before this node, or use a finite constant.",
        ),
        (("division_by_zero",), "Log ReduceLogSum", "", "Keep the operand above zero with a Clip, or use LogSoftmax."),
        (
            ("division_by_zero",),
            "",
            "",
            "Keep the divisor away from zero with a Clip, or add an epsilon that {format} holds.",
        ),
        (
            ("domain_error",),
            "",
            "",
            "If only rounding took the operand out of the op's domain, Clip it; else mend its maker.",
        ),
        (("bad_weight",), "", "", "Export or convert the model again; `tensorsan scan` lists every bad weight."),
        (("bad_input",), "", "", "Clean those values, or mask them, before they are fed to the model."),
    )


FIXES = _fixes("`tensorsan headroom` on the float32 model finds the nodes to keep, and writes that model.")
FIXES_IN_HEADROOM = _fixes("This report lists them all under `keep`.")
