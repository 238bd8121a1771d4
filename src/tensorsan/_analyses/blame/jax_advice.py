"""The fixes that differ for JAX, by the names of its primitives and library functions."""

from tensorsan._analyses.blame.advice import Rows
from tensorsan._analyses.blame.fixes import SINGULAR_MATRIX, TOO_LARGE

TERMS = {
    "nn": "jax.nn.",
    "np": "jnp.",
    "log_sigmoid": "jax.nn.log_sigmoid",
    "logsumexp": "jax.nn.logsumexp",
    "select": "jnp.where",
    "widened": "x.astype(jnp.float32)",
    "at_least_eps": "jnp.maximum(x, {eps})",
    "at_least_0": "jnp.maximum(x, 0)",
    "at_least_1": "jnp.maximum(x, 1)",
    "below_0": "jnp.minimum(x.astype(jnp.float32), -1e-7)",
    "inside_1": "jnp.clip({x}, -1 + {margin}, 1 - {margin})",
    "up_to_1": "jnp.clip(x, -1, 1)",
    "variance": "jnp.var(x)",
}

FIXES: Rows = (
    (
        ("overflow", "cast_overflow"),
        "",
        "mask",
        "Use -1e4 as the mask, or write the mask with jnp.where and do not add it.",
    ),
    (
        ("misused_sentinel",),
        "",
        "marked target",
        "Replace the NaNs before {function}, as in jnp.where(jnp.isnan(y), 0, y), and then mask its result. Masking "
        "only the result leaves NaN in the gradient.",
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
        "It has no derivative where it is 0. Write it with an epsilon under the root: jnp.sqrt(squares + {eps}).",
    ),
    (
        ("epsilon_underflow",),
        "",
        "optimizer",
        "Keep the weights and the optimizer's state in float32. A larger eps only hides this: the second moment "
        "still underflows.",
    ),
    (
        TOO_LARGE,
        "",
        "narrow & plain overflow",
        "Compute this in float32, with {widened} on the operands, or use bfloat16.",
    ),
    (
        ("division_by_zero", "domain_error"),
        "cholesky triangular_solve custom_linear_solve lu solve inv slogdet",
        "",
        SINGULAR_MATRIX,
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
