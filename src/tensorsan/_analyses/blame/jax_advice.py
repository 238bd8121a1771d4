"""The fixes that differ for JAX, by the names of its primitives and library functions."""

from tensorsan._analyses.blame.advice import Fixes

_OVERFLOWS = ("overflow", "cast_overflow")
_UNDEFINED = ("division_by_zero", "domain_error")

FIXES: Fixes = (
    (_OVERFLOWS, "", "mask", "Use -1e4 as the mask, or write the mask with jnp.where and do not add it."),
    (
        ("overflow", "absorbed_overflow"),
        "exp exp2 expm1 sinh cosh",
        "",
        "Use a stable form from jax.nn (sigmoid, softplus, logsumexp, log_softmax), subtract the maximum, or clip the "
        "exponent.",
    ),
    (
        ("overflow", "absorbed_overflow"),
        "reduce_prod cumprod det",
        "",
        "Work with logarithms: a sum of logs, or jnp.linalg.slogdet.",
    ),
    (
        ("discarded_branch",),
        "",
        "",
        "Make the operand safe as well as the result, as in jnp.where(ok, f(jnp.where(ok, x, 1.0)), 0.0).",
    ),
    (("misused_sentinel",), "mul", "", "0 * Inf and 0 * NaN are NaN. Select with jnp.where, not by a product."),
    (
        ("misused_sentinel",),
        "",
        "",
        "Take those elements out before this op, with jnp.where or its where= argument, or write a finite value in "
        "their place.",
    ),
    (
        ("masked_row",),
        "softmax",
        "",
        "Leave at least one position of each row unmasked, or pass the mask as where=, which gives such rows zeros.",
    ),
    (
        ("singular_derivative",),
        "norm std",
        "",
        "It has no derivative where it is 0. Write it with an epsilon under the root: jnp.sqrt(squares + 1e-12).",
    ),
    (
        ("singular_derivative",),
        "eigh svd eig",
        "",
        "Two eigenvalues or singular values are equal. Add a little noise to the diagonal, or use only the values.",
    ),
    (("epsilon_underflow",), "", "optimizer", "Keep the weights in float32, or give the optimizer eps=1e-4."),
    (
        _UNDEFINED,
        "cholesky triangular_solve custom_linear_solve lu solve inv slogdet",
        "",
        "The matrix is singular or indefinite. Add a small multiple of the identity.",
    ),
    (_UNDEFINED, "acos asin atanh erf_inv", "", "Keep the operand inside its range with jnp.clip."),
    (
        ("division_by_zero",),
        "log log1p",
        "",
        "Keep the operand above zero with jnp.maximum(x, eps), or work from logits with jax.nn.log_softmax or "
        "jax.nn.log_sigmoid.",
    ),
    (
        ("division_by_zero",),
        "",
        "",
        "Keep the divisor away from zero with jnp.maximum(x, eps), or put 1 in place of its zeros with jnp.where.",
    ),
    (
        ("domain_error",),
        "gather take take_along_axis",
        "",
        'An index is out of bounds, and JAX fills those elements with NaN. Mend the indices, or pass mode="clip" or a '
        "fill_value.",
    ),
    (
        ("empty_reduction", "domain_error"),
        "var std nanvar nanstd",
        "",
        "There are no more elements than ddof. Pass ddof=0, or skip such batches.",
    ),
    (
        ("bad_input",),
        "",
        "",
        "If it is data, mend or drop those examples, or replace the values with jnp.where before they are used. If it "
        "is a weight, find the step that wrote it with ts.guard, or scan the checkpoint that it came from.",
    ),
    (("unseen_kernel",), "", "", "Call the function inside it by itself under ts.locate, or check it with ts.check."),
)
