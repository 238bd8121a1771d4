"""The words for each cause: what happened, and what to change."""

from __future__ import annotations

from typing import NamedTuple


class Advice(NamedTuple):
    explanation: str
    fix: str


# The fields are {op}, {value} (NaN or Inf), {format} and {limit}. A scan fills in those of its own causes.
CAUSES = {
    "overflow": Advice(
        "The result of {op} is too large for {format}, which ends at {limit}.",
        "Keep the operands smaller, by normalising or clamping them, or use a wider format.",
    ),
    "cast_overflow": Advice(
        "A value beyond {limit} was converted to {format}, which cannot hold it.",
        "Scale or clamp the value to within {limit} before the cast, or keep it in a wider format.",
    ),
    "division_by_zero": Advice(
        "{op} divided by zero, or was given a value at which it is infinite, such as log(0).",
        "Keep the divisor away from zero with clamp(min=eps), or leave those elements out before dividing.",
    ),
    "domain_error": Advice(
        "{op} is undefined for some of its operand's values.",
        "Clamp the operand to the op's domain, if only rounding took it outside; else mend what computes it.",
    ),
    "singular_derivative": Advice(
        "{op} is not finite at some of its operand's values, although the forward result may be.",
        "Keep the operand off that point: add a small epsilon to it, or clamp it just short of there.",
    ),
    "discarded_branch": Advice(
        "The forward pass made {value} here and discarded it, but the derivative still runs on those elements, "
        "and 0 * NaN is NaN.",
        "Make the operand safe before the op, with clamp or where, and do not only mask its result.",
    ),
    "masked_row": Advice(
        "A row of {op} is masked out entirely, so there is nothing to normalise over.",
        "Leave at least one position of each row unmasked, such as its diagonal, and zero those rows afterwards.",
    ),
    "empty_reduction": Advice(
        "{op} had too few elements to work on, and divided 0 by 0.",
        "Handle the empty case: divide the sum by a count clamped to at least 1, or skip the term.",
    ),
    "misused_sentinel": Advice(
        "A NaN or Inf that the program wrote on purpose was used as a number by {op}.",
        "Take those elements out before this op, by indexing or with where, or write a finite value in their place.",
    ),
    "epsilon_underflow": Advice(
        "The epsilon that should keep {op} away from zero is itself 0 in {format}.",
        "Use an epsilon of at least 1e-4, or compute this step in float32.",
    ),
    "divergence": Advice(
        "Training diverged, until {op} went past {limit}, where {format} ends.",
        "Lower the learning rate, or clip the gradients. Resume from before the growth began (`tensorsan scan` finds "
        "the checkpoint), and mind that a saved optimizer brings back its old rate.",
    ),
    "unwritten_memory": Advice(
        "Memory from {op} was read before anything had been written to it.",
        "Initialise it, or allocate it with zeros.",
    ),
    "bad_input": Advice(
        "A tensor or a Python number already held {value} when it came in.",
        "Clean or drop those samples where they are loaded, or mask them before the model computes with them.",
    ),
    "bad_setting": Advice(
        "The setting is {value}.",
        "Use an earlier checkpoint, or set the value anew after loading this one.",
    ),
    "zero_weight": Advice(
        "All {size:,} values are zero{sign}.",
        "Use an earlier checkpoint, and see that the weights are gathered and loaded when they are saved. "
        "If the zeros are meant, name the tensor with --allow.",
    ),
    "bad_weight": Advice(
        "A weight already held {value} before the traced code used it.",
        "Load an earlier checkpoint, or mend how this one was saved or converted.",
    ),
    "absorbed_overflow": Advice(
        "The result of {op} is too large for {format}, which ends at {limit}. A later op turns the Inf back into a "
        "finite number, so the answer is wrong without any NaN.",
        "Compute this step in a wider format, or scale its operands down first.",
    ),
    "unseen_kernel": Advice(
        "{value} came out of code that the tracer cannot look into: {op}.",
        "Check that code for divisions, logarithms and exponentials, and that it writes all of its output.",
    ),
    "compiler_mismatch": Advice(
        "Only the compiled kernel fails: run eagerly on the same values, these ops give finite results. {kernel} "
        "{rounding}, and {op} then gives {value}.",
        "Keep these lines out of the compiler with torch.compiler.disable, and report the kernel to PyTorch.",
    ),
    "unknown": Advice(
        "{op} gave {value} from finite operands.",
        "Run the op by itself on these operands, in float64, to tell a limit of the format from a fault in the kernel.",
    ),
}

ROUNDINGS: dict[str | None, str] = {
    "fma": "uses a fused multiply-add, which leaves a product unrounded, so that equal products no longer cancel",
    "float32": "keeps an intermediate in float32, where eager PyTorch rounds it to the narrower format",
    "unknown": "computes them in another way",
}

_WIDEN = "Keep this layer in float32, or use bfloat16."
_OVERFLOWS = ("overflow", "absorbed_overflow")
_CTC = "_ctc_loss _cudnn_ctc_loss _ctc_loss_backward"
_SOLVERS = """linalg_cholesky_ex linalg_inv_ex _linalg_solve_ex linalg_solve_triangular triangular_solve cholesky_solve
    cholesky_inverse linalg_lu_solve _linalg_slogdet"""

Fixes = tuple[tuple[tuple[str, ...], str, str, str], ...]
"""Rows of (causes, ops or "" for any, circumstance or "", fix). The first that fits replaces the cause's own fix."""

FIXES: Fixes = (
    (("bad_input",), "", "number", "Mend the Python code that computes this number, such as a schedule past its end."),
    (
        ("overflow", "cast_overflow"),
        "",
        "mask",
        "Use -1e4 as the mask, or write the mask with masked_fill and do not add it.",
    ),
    (
        ("overflow", "cast_overflow"),
        "",
        "scaled",
        "Lower the loss scale, or skip the steps that overflow, as GradScaler does; if all do, use float32 here.",
    ),
    (
        _OVERFLOWS,
        "exp exp2 expm1 sinh cosh",
        "",
        "Use a stable form (sigmoid, softplus, logsumexp, log_softmax), subtract the maximum, or clamp the exponent.",
    ),
    (_OVERFLOWS, "prod cumprod _linalg_det", "", "Work with logarithms: a sum of logs, or slogdet."),
    (_OVERFLOWS, "", "narrow", _WIDEN),
    (_OVERFLOWS, "", "training", "Normalise the inputs, lower the learning rate, or clip the gradients."),
    (
        ("misused_sentinel",),
        "mul",
        "",
        "0 * Inf and 0 * NaN are NaN. Select with where or masked_fill, not by a product.",
    ),
    (("masked_row",), "logsumexp logaddexp", "", "Mask with a large finite number, such as -1e4, and not with -Inf."),
    (("singular_derivative",), "sqrt pow rsqrt", "", "Keep the operand above zero, as in sqrt(x + 1e-12)."),
    (("singular_derivative",), "acos asin", "", "Clamp the operand to between -1 + 1e-6 and 1 - 1e-6."),
    (
        ("singular_derivative",),
        "_linalg_eigh _linalg_svd linalg_eig",
        "",
        "Two eigenvalues or singular values are equal. Add a little noise to the diagonal, or use only the values.",
    ),
    (
        ("epsilon_underflow",),
        "",
        "optimizer",
        "Keep the trained weights in float32, and compute in float16 with torch.autocast and a GradScaler. A larger "
        "eps only hides this: the second moment still underflows.",
    ),
    (
        ("division_by_zero",),
        "log log2 log10 log1p xlogy",
        "",
        "Keep the operand above zero with clamp(min=eps), or work from logits with log_softmax or logsigmoid.",
    ),
    (
        ("division_by_zero",),
        "div",
        "mean of nothing",
        "If this is a mean, it has no terms, as when every label of a batch is ignored (-100) or masked: drop such "
        "samples, or clamp the count to at least 1. Else keep the divisor away from zero with clamp(min=eps).",
    ),
    (("division_by_zero", "domain_error"), "acos asin atanh logit erfinv", "", "Clamp the operand inside its range."),
    (
        ("domain_error",),
        "sqrt rsqrt log log2 log10 pow",
        "",
        "The operand is negative. Clamp it at a small positive value, if only rounding took it below zero; else mend "
        "what computes it.",
    ),
    (
        ("domain_error", "singular_derivative"),
        _CTC,
        "",
        "A target is too long for its input. Drop such samples, or pass zero_infinity=True.",
    ),
    (("domain_error",), _SOLVERS, "", "The matrix is singular or indefinite. Add a small multiple of the identity."),
    (
        ("empty_reduction",),
        "nll_loss_forward nll_loss2d_forward",
        "",
        'Every label is ignored or has weight 0. Skip such batches, or use reduction="sum" over a count of at least 1.',
    ),
    (
        ("empty_reduction",),
        "var std var_mean std_mean",
        "",
        "The deviation of one element is undefined. Pass correction=0, or skip batches of one.",
    ),
    (("domain_error",), "logdet", "", "The determinant is negative. Use slogdet, which gives its sign apart."),
    (
        ("compiler_mismatch",),
        "",
        "rounding",
        "Do not count on exact cancellation: clamp the operand to where {op} is defined, as with clamp(min=0) under a "
        "root.",
    ),
    (("unseen_kernel",), "", "gone", "Run again with --sync, which keeps the operands and finds the op and the cause."),
    (("unseen_kernel",), "", "compiled", "Run again without compilation to find the op inside."),
)


def fix_for(cause: str, op: str, circumstances: set[str], own: Fixes = ()) -> str:
    """`own` has a source's rows, which come first."""
    for causes, ops, circumstance, fix in (*own, *FIXES):
        if cause in causes and (not ops or op in ops.split()) and (not circumstance or circumstance in circumstances):
            return fix
    return CAUSES[cause].fix
