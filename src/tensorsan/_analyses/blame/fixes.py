"""The fix for a cause in particular circumstances, and how PyTorch's users write the code that it names.

A fix offers a clamp only where that changes no value but the bad ones, and gives those a right result.
"""

from __future__ import annotations

from tensorsan._analyses.blame.advice import CAUSES, RESUME, Rows, first_fit

TERMS = {
    "nn": "F.",
    "np": "torch.",
    "log_sigmoid": "F.logsigmoid",
    "logsumexp": "torch.logsumexp",
    "select": "torch.where or masked_fill",
    "widened": "x.float()",
    "at_least_eps": "clamp(min={eps})",
    "at_least_0": "clamp(min=0)",
    "at_least_1": "clamp(min=1)",
    "below_0": "x.float().clamp(max=-1e-7)",
    "inside_1": "{x}.clamp(-1 + {margin}, 1 - {margin})",
    "up_to_1": "clamp(-1, 1)",
    "variance": "x.var(correction=0)",
}

TOO_LARGE = ("overflow", "absorbed_overflow")
_OF_EXP = (*TOO_LARGE, "discarded_branch")
_ZERO = ("division_by_zero",)
_OF_LOG = (*_ZERO, "epsilon_underflow", "singular_derivative")
_DOMAIN = ("domain_error",)
_SINGULAR = ("singular_derivative",)
_SENTINEL = ("misused_sentinel",)
_WITHIN_ONE = "acos asin atanh erfinv erf_inv"
_NO_CLAMP = "A clamp would give a finite but wrong result."
SINGULAR_MATRIX = "The matrix is singular or indefinite. Add a small multiple of the identity."
_CTC = "_ctc_loss _cudnn_ctc_loss _ctc_loss_backward"
_SOLVERS = """linalg_cholesky_ex linalg_inv_ex _linalg_solve_ex linalg_solve_triangular triangular_solve cholesky_solve
    cholesky_inverse linalg_lu_solve _linalg_slogdet"""

FIXES: Rows = (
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
        "Halve the loss scale until no step overflows, or let a GradScaler do so. If every scale overflows, use "
        "float32 here.",
    ),
    # Formulas that have a stable form.
    (_OF_EXP, "", "softplus", "Write log(1 + exp(x)) as {nn}softplus(x), which does not overflow."),
    (_OF_EXP, "", "sigmoid", "Write exp(x) / (1 + exp(x)) as {nn}sigmoid(x), which does not overflow."),
    (
        _OF_EXP,
        "",
        "softmax",
        "Write exp(x) / sum(exp(x)) as {nn}softmax(x, axis), with the axis of the sum. It subtracts the maximum first.",
    ),
    (
        (*_OF_EXP, *_OF_LOG),
        "",
        "log of exponentials",
        "Write log(sum(exp(x))) as {logsumexp}, or as {np}logaddexp for two terms. " + _NO_CLAMP,
    ),
    (_OF_LOG, "", "log of softmax", "Take {nn}log_softmax of the logits, in place of the log of their softmax."),
    (
        _OF_LOG,
        "",
        "log of sigmoid",
        "Write log(sigmoid(x)) as {log_sigmoid}(x), and log(1 - sigmoid(x)) as {log_sigmoid}(-x).",
    ),
    (_OF_LOG, "", "log of product", "Sum the logarithms of the factors, or for a determinant use {np}linalg.slogdet."),
    (_OF_LOG, "", "log of 1 - exp", "Write log(1 - exp(x)) as {np}log(-{np}expm1({below_0}))."),
    (
        _OF_LOG,
        "",
        "logarithm & probabilities",
        "These are probabilities: take {nn}log_softmax of their logits. If they have none, leave out the zeros.",
    ),
    (_ZERO, "", "angle", "Write atan(y / x) as {np}atan2(y, x), which is defined at 0 and covers the whole circle."),
    (
        _SINGULAR,
        "sqrt",
        "norm",
        "Write sqrt(sum(x ** 2)) as torch.linalg.vector_norm(x, dim=...), whose gradient at 0 is 0.",
    ),
    (_ZERO, "", "inverse of tanh", "tanh has rounded to 1 or -1. Keep the value that went into tanh, and use that."),
    # Functions of the framework, whose own lines cannot be changed.
    (
        (*_OF_LOG, *_DOMAIN),
        "",
        "distribution",
        "A parameter of the distribution, or the value given to it, is at the edge of its range or beyond. Make a "
        "scale or a rate with {nn}softplus(x) + 1e-6, and keep the value strictly inside the support.",
    ),
    (
        _DOMAIN,
        "",
        "F.kl_div",
        "The target has negative values. If they are log-probabilities, pass log_target=True; if they are logits, "
        "take their softmax.",
    ),
    # Overflows.
    # Clipping is not offered: it keeps such a run finite, but far from its minimum.
    (
        ("divergence",),
        "",
        "growth",
        "Keep the learning rate below 1/{slower} of what it was at step {began}, and lower still if the growth "
        "returns. " + RESUME,
    ),
    (
        TOO_LARGE,
        "exp exp2 expm1 sinh cosh",
        "factor",
        "If it is multiplied by another exponential, join the exponents first, as in exp(a - b); else scale down what "
        "feeds the exponent. " + _NO_CLAMP,
    ),
    (
        ("overflow",),
        "",
        "large input",
        "Scale that input to about 1, or drop this batch if it alone is so large. " + _NO_CLAMP,
    ),
    (
        TOO_LARGE,
        "exp exp2 expm1 sinh cosh",
        "",
        "Scale down the input that makes the exponent so large (exp overflows above {most}), or work with "
        "logarithms. " + _NO_CLAMP,
    ),
    (
        TOO_LARGE,
        "prod cumprod _linalg_det reduce_prod det",
        "",
        "Work with logarithms: a sum of logs, or {np}linalg.slogdet.",
    ),
    (
        TOO_LARGE,
        "",
        "outlier",
        "Drop or rescale that sample. A wider format would only let it into the weights and statistics.",
    ),
    (TOO_LARGE, "", "narrow & layer", "Keep {module} in float32 and outside autocast, or use bfloat16."),
    (TOO_LARGE, "", "narrow & library", "Run this part in float32 and outside autocast, or use bfloat16."),
    (
        TOO_LARGE,
        "",
        "narrow",
        "Compute this in float32, with {widened} on the operands and no autocast. Cast back only once the values are "
        "small again.",
    ),
    (
        TOO_LARGE,
        "mv mm addmm addmv bmm",
        "recurrence",
        "This line feeds on its own result, which grows with each pass. Scale the matrix until its largest eigenvalue "
        "is at most 1 in magnitude, or take fewer passes.",
    ),
    (TOO_LARGE, "", "training", "Normalise the inputs, lower the learning rate, or clip the gradients."),
    (
        ("cast_overflow",),
        "",
        "float8",
        "Take the scale from this tensor's own largest magnitude, so that it is within {limit} at the cast.",
    ),
    (
        ("cast_overflow",),
        "",
        "integers",
        "Convert these integers to float32, and cast only what is computed from them, once that is small. Scaled down "
        "to fit {format}, neighbouring ones would become equal.",
    ),
    # Deliberate values.
    (_SENTINEL, "mul", "", "0 * Inf and 0 * NaN are NaN. Select with {select}, not by a product."),
    (
        _SENTINEL,
        "",
        "marked target",
        "Leave the NaNs out before {function} and not after it, as in x[known] and y[known] with known = ~y.isnan(). "
        "Masking only the result leaves NaN in the gradient.",
    ),
    (
        _SENTINEL,
        "",
        "starting value",
        "Update that value with data before this line runs, or skip the line until then.",
    ),
    (
        _SENTINEL,
        "",
        "difference",
        "-Inf - -Inf is NaN. Where the mask is written, use a large finite number, such as -1e4, in place of -Inf.",
    ),
    (
        _SENTINEL,
        "sum",
        "F.cross_entropy",
        "Label smoothing averages over the masked classes too. Slice them off the logits, or set label_smoothing=0.",
    ),
    (("masked_row",), "logsumexp logaddexp", "", "Mask with a large finite number, such as -1e4, and not with -Inf."),
    (
        ("masked_row",),
        "_softmax",
        "where & softmax by hand",
        "Give those rows zeros: with empty = x.isneginf().all(-1, keepdim=True), use "
        "x.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0).",
    ),
    # Backward formulas.
    (
        _SINGULAR,
        "div reciprocal",
        "",
        "The divisor is 0. Divide by {np}where(d == 0, 1, d), and leave out those elements unless they are 0 / 0.",
    ),
    (_SINGULAR, "log log2 log10", "", "The operand is 0. Leave those elements out before the logarithm, not after it."),
    (_SINGULAR, "sqrt pow rsqrt", "", "Keep the operand above zero, with x + {eps} in place of x."),
    (_SINGULAR, "acos asin", "", "Keep the operand short of 1 and -1, with {inside_1}."),
    (
        _SINGULAR,
        "_linalg_eigh _linalg_svd linalg_eig eigh svd eig",
        "",
        "Two eigenvalues or singular values are equal. Use only the values, or part them: add linspace(0, 1e-4, n), "
        "times the matrix's largest entry, to its diagonal.",
    ),
    # Zeros.
    (
        ("epsilon_underflow",),
        "",
        "optimizer",
        "Keep the trained weights in float32, and compute in float16 with torch.autocast and a GradScaler. A larger "
        "eps only hides this: the second moment still underflows.",
    ),
    (("epsilon_underflow",), "", "library", "Give {caller} float32 operands, or set its epsilon to {eps}."),
    (
        _ZERO,
        "",
        "zero weight",
        "Fill the zero rows of that weight with a small number, such as {fill}, as soon as it is loaded. Or do not "
        "apply {caller} to that layer.",
    ),
    (
        _ZERO,
        "",
        "zero number",
        "Mend the Python code that computes it, such as a step or a count that starts at 0 and not at 1. An epsilon "
        "would only give huge values.",
    ),
    (_ZERO, "", "missing", "Skip this statistic when there are no values, and leave it out of any average."),
    (_ZERO, "", "torch.corrcoef", "A variable is constant or has one sample, so it has no correlation: leave it out."),
    (_ZERO, "", "torch.cov", "The covariance of one sample is undefined. Pass correction=0, or skip batches of one."),
    (
        _ZERO,
        "",
        "F.cosine_similarity & narrow",
        "A vector is all zero, and the function's eps is 0 in {format}. Give it float32 operands, with {widened}.",
    ),
    (
        _ZERO,
        "",
        "limit of 1",
        "{numerator}(x) / x tends to 1 at 0. Use {np}where(x == 0, 1, {np}{numerator}(x) / {np}where(x == 0, 1, x)).",
    ),
    (
        _ZERO,
        "div",
        "mean of nothing",
        "If this is a mean, it has no terms, as when every label of a batch is ignored (-100) or masked. Skip such "
        "batches, or divide by a count of at least 1.",
    ),
    (
        _ZERO,
        "",
        "divisor & library",
        "The division is inside {caller}: drop or mend the inputs that make the divisor 0.",
    ),
    (_ZERO, "", "logarithm & library", "The logarithm is inside {caller}: drop or mend the inputs that make it 0."),
    (_ZERO, "", "times zero", "It is then multiplied by 0, so {at_least_eps} inside the logarithm changes no result."),
    (
        _ZERO,
        "",
        "logarithm & fractions",
        "If these are probabilities, take {nn}log_softmax or {log_sigmoid} of their logits. Else leave out the zeros.",
    ),
    (
        _ZERO,
        "",
        "logarithm",
        "Leave out the samples in which it is 0, or mend what makes it 0. Use {at_least_eps} only if a floor is meant, "
        "as for decibels.",
    ),
    (_ZERO, "", "inverse & counts & whole", "The operand is a count: use {at_least_1}, which changes only its zeros."),
    (_ZERO, "rsqrt", "", "Add an epsilon under the root, as in rsqrt(x + {eps})."),
    (
        _ZERO,
        "",
        "ratio of counts",
        "Nothing was counted there, so leave those elements out, as {np}nanmean does. An epsilon would score them 0.",
    ),
    (
        _ZERO,
        "",
        "divisor & constants",
        "0 / 0 has no value, so select the one that you mean, as in {np}where(d == 0, 0, x / d). If the results are "
        "averaged, leave those elements out instead, with {np}nanmean.",
    ),
    (_ZERO, "", "x / 0", "Skip the case in which the divisor is 0, or mend what makes it 0. " + _NO_CLAMP),
    (_ZERO, "", "0 / 0 & root", "Add an epsilon under the divisor's root, as in sqrt(x + {eps})."),
    # A tiny divisor would make the gradient huge.
    (_ZERO, "", "0 / 0 & clampable & no gradient", "Give the divisor {at_least_eps}, which makes those elements 0."),
    (_ZERO, "", "0 / 0", "Divide by {np}where(d == 0, 1, d), which makes those elements 0 and changes no others."),
    # Operands outside a domain.
    (
        _DOMAIN,
        "",
        "parameter & LBFGS",
        "The operand is a trained parameter: train an unbounded one in its place, and pass that through exp or tanh. "
        'Give LBFGS line_search_fn="strong_wolfe" too, so that it does not overshoot.',
    ),
    (
        _DOMAIN,
        "",
        "parameter",
        "The operand is a trained parameter, and a step took it there. Train an unbounded one in its place, and pass "
        "that through exp to keep it positive, or tanh to keep it within 1.",
    ),
    (_DOMAIN, _WITHIN_ONE, "rounded & no gradient & closed", "Only rounding took it outside: use {up_to_1}."),
    (_DOMAIN, _WITHIN_ONE, "rounded", "Only rounding took it outside: use {inside_1}."),
    (_DOMAIN, "sqrt", "rounded & no gradient", "It is within rounding of 0: use {at_least_0}."),
    (_DOMAIN, "sqrt pow", "rounded", "It is within rounding of 0: use {at_least_eps}."),
    (
        _DOMAIN,
        "",
        "cancelled",
        "If it is a difference of nearly equal numbers, use a form that does not cancel, such as {variance} for "
        "mean(x * x) - mean(x) ** 2; else mend what makes it negative. " + _NO_CLAMP,
    ),
    (
        _DOMAIN,
        "log1p",
        "far",
        "If negative values are meant, use copysign(log1p(abs(x)), x); else mend what computes them. " + _NO_CLAMP,
    ),
    (_DOMAIN, _WITHIN_ONE, "far", "Normalise the operand, so that it lies between -1 and 1. " + _NO_CLAMP),
    (_DOMAIN, "", "outside", "Mend what makes the operand negative, or leave those elements out. " + _NO_CLAMP),
    (
        (*_ZERO, *_DOMAIN),
        _WITHIN_ONE,
        "",
        "If only rounding took the operand to 1 or beyond, use {inside_1}; else normalise it.",
    ),
    (_ZERO, "logit", "", "The operand is 0 or 1. Keep the logits that it came from, or pass eps={margin}."),
    (
        _DOMAIN,
        "sqrt rsqrt log log2 log10 pow",
        "",
        "The operand is negative. Use {at_least_eps} if only rounding took it below zero; else mend what computes it.",
    ),
    (
        ("domain_error", "singular_derivative"),
        _CTC,
        "",
        "A target is too long for its input. Drop such samples, or pass zero_infinity=True.",
    ),
    (("domain_error",), _SOLVERS, "", SINGULAR_MATRIX),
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
    (("unseen_kernel",), "", "gone", "Run again with {sync}, which keeps the operands and finds the op and the cause."),
    (("unseen_kernel",), "", "compiled", "Run again without compilation to find the op inside."),
)


def fix_for(cause: str, op: str, circumstances: set[str], own: Rows = ()) -> str:
    """`own` has a source's rows, which come first."""
    return first_fit((*own, *FIXES), cause, op, circumstances) or CAUSES[cause].fix
