"""JAX programs with one known fault each, behind harmless non-finite values. The labels are model-labelled.

Each returns a function and its arguments. The line of the true origin ends in `# origin`, and those of harmless
values in `# decoy`.
"""

import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Answer(NamedTuple):
    build: object
    cause: str
    phase: str
    op: str | None

    @property
    def line(self):
        lines, start = inspect.getsourcelines(self.build)
        (number,) = (number for number, text in enumerate(lines, start) if text.rstrip().endswith("# origin"))
        return number


FAULTS = {}


def fault(cause, phase="forward", op=None):
    def register(build):
        FAULTS[build.__name__] = Answer(build, cause, phase, op)
        return build

    return register


def table(seed=0):
    """Nearly every array has this one shape, so that few primitives need compiling."""
    return np.random.default_rng(seed).normal(size=(4, 4)).astype(np.float32)


CAUSAL = np.tril(np.ones((4, 4), bool))


@fault("masked_row", op="softmax")
def attention_over_left_padding():
    @jax.jit
    def attend(x, keep):
        scores = jnp.where(CAUSAL, x @ x.T, -jnp.inf)  # decoy
        first = jax.nn.softmax(scores) @ x
        scores = jnp.where(CAUSAL & keep, first @ first.T, -jnp.inf)
        weights = jax.nn.softmax(scores)  # origin
        return weights @ first

    return attend, (table(), np.array([False, True, True, True]))


@fault("discarded_branch", op="sqrt")
def where_hides_a_root_of_negatives():
    def loss(x):
        rate = jnp.where(x > 0, jnp.log(lax.stop_gradient(x)), 0.0)  # decoy
        root = jnp.sqrt(x)  # origin
        return (jnp.where(x > 0, root, 0.0) * rate).sum()

    return jax.jit(jax.grad(loss)), (table(),)


@fault("singular_derivative", "backward", "norm")
def distance_of_a_point_to_itself():
    def loss(points, centres):
        gate = 1 / (1 + jnp.exp(200 * lax.stop_gradient(points)))  # decoy
        distances = jax.vmap(lambda p, c: jnp.linalg.norm(p - c))(points, centres)  # origin
        return distances.sum() + (gate * points).sum()

    centres = table(1)
    centres[2] = table()[2]
    return jax.jit(jax.value_and_grad(loss)), (table(), centres)


@fault("overflow", op="exp")
def recurrence_explodes_in_a_scan():
    @jax.jit
    def rollout(x):
        def cell(carry, row):
            state, best = carry
            best = jnp.minimum(best, row.sum())
            state = jnp.exp(state + jnp.abs(row))  # origin
            return (state, best), state / state.sum()

        start = jnp.ones(4), jnp.inf  # decoy
        return lax.scan(cell, start, x)[1]

    return rollout, (table(),)


@fault("division_by_zero", op="div")
def newton_step_on_a_flat_spot_in_a_while():
    @jax.jit
    def solve(start):
        def newton(carry):
            x, steps, _ = carry
            slope = jnp.where(steps < 2, 2 * x, 0 * x)
            change = (x * x - 2) / slope  # origin
            return x - change, steps + 1, jnp.abs(change).max()

        error = jnp.inf  # decoy
        return lax.while_loop(lambda carry: (carry[1] < 5) & (carry[2] > 1e-9), newton, (start, 0, error))[0]

    return solve, (table(),)


@fault("domain_error", op="log")
def wrong_branch_of_a_cond():
    @jax.jit
    def transform(x):
        def signed(x):
            return jnp.log(x)  # origin

        def rooted(x):
            return jnp.sqrt(x)

        slopes = jax.vmap(lambda v: lax.cond(v > 0, jnp.sqrt, jnp.abs, v))(x[0])  # decoy
        return lax.cond(x.max() > 0, signed, rooted, x) * slopes

    return transform, (table(),)


@fault("singular_derivative", "backward", "acos")
def angle_at_one_under_remat():
    @jax.checkpoint
    def angle(cosine):
        return jnp.arccos(jnp.clip(cosine, -1.0, 1.0))  # origin

    def loss(x):
        nearest = jnp.where(CAUSAL, x, jnp.inf).min(axis=1)  # decoy
        return angle(x / jnp.abs(x).max()).sum() + nearest.sum()

    return jax.jit(jax.grad(loss)), (table(),)


@fault("overflow", "backward", "exp")
def hand_written_backward_of_softplus():
    @jax.custom_vjp
    def softplus(x):
        return jnp.where(x > 20, x, jnp.log1p(jnp.exp(x)))  # decoy

    def backward(x, cotangent):
        grown = jnp.exp(x)  # origin
        return (cotangent * grown / (1 + grown),)

    softplus.defvjp(lambda x: (softplus(x), x), backward)
    return jax.jit(jax.grad(lambda x: softplus(100 * x).sum())), (table(),)


@fault("division_by_zero", op="div")
def hand_written_jvp_of_abs():
    @jax.custom_jvp
    def magnitude(x):
        return jnp.abs(x)

    @magnitude.defjvp
    def rule(primals, tangents):
        sign = primals[0] / jnp.abs(primals[0])  # origin
        return magnitude(primals[0]), sign * tangents[0]

    def loss(x):
        prior = jnp.log(CAUSAL.astype(np.float32))  # decoy
        return (magnitude(x * CAUSAL) * jnp.exp(prior)).sum()

    return jax.jit(jax.grad(loss)), (table(),)


@fault("absorbed_overflow", op="square")
def float16_norm_gives_zeros():
    @jax.jit
    def block(x):
        x = x * jax.nn.softmax(jnp.where(CAUSAL, x / 300, -jnp.inf))  # decoy
        squares = jnp.square(x)  # origin
        return x * lax.rsqrt(squares.mean(axis=1, keepdims=True) + 1e-3)

    return block, ((2000 * table()).astype(np.float16),)


@fault("epsilon_underflow", op="div")
def float16_adam_epsilon():
    @jax.jit
    def update(weights, gradient):
        clipped = jnp.clip(gradient, -jnp.inf, 10.0)  # decoy
        scale = jnp.sqrt(1e-3 * clipped * clipped) + 1e-8
        return weights - 1e-3 * clipped / scale  # origin

    return update, (table().astype(np.float16), (table(1) * CAUSAL).astype(np.float16))


@fault("domain_error", op="take_along_axis")
def label_past_the_last_class():
    @jax.jit
    def loss(logits, labels):
        log_probabilities = jax.nn.log_softmax(jnp.where(CAUSAL, logits, -jnp.inf))  # decoy
        picked = jnp.take_along_axis(log_probabilities, labels[:, None], axis=1)  # origin
        return -picked.mean()

    return loss, (table(), np.array([0, 1, 4, 2]))


@fault("bad_input", "input")
def missing_feature_beside_missing_labels():
    @jax.jit
    def loss(weights, batch):
        known = ~jnp.isnan(batch["labels"])  # decoy
        labels = jnp.where(known, batch["labels"], 0.0)
        predictions = batch["features"] @ weights  # origin
        return (known * (predictions - labels) ** 2).sum()

    features, labels = table(1), table(2)
    features[3, 1] = labels[0, 0] = labels[1, 2] = np.nan
    return loss, (table(), {"features": features, "labels": labels})


@fault("empty_reduction", op="mean")
def mean_over_no_element():
    @jax.jit
    def loss(x):
        top = jnp.max(x, where=CAUSAL, initial=-jnp.inf)  # decoy
        outliers = jnp.mean(x, where=x > 10)  # origin
        return top + outliers

    return loss, (table(),)


@fault("misused_sentinel", op="mul")
def entropy_of_a_masked_policy():
    @jax.jit
    def entropy(logits):
        log_probabilities = jax.nn.log_softmax(jnp.where(CAUSAL, logits, -jnp.inf))
        total = jax.nn.logsumexp(jnp.where(CAUSAL & ~CAUSAL.T, logits, -jnp.inf), axis=1)  # decoy
        terms = jnp.exp(log_probabilities) * log_probabilities  # origin
        return -terms.sum() + jnp.exp(total).sum()

    return entropy, (table(),)


@fault("cast_overflow", op="convert_element_type")
def scale_too_large_for_float16():
    @jax.jit
    def quantise(x):
        masked = jnp.where(CAUSAL, x, -1e9)  # decoy
        scaled = jnp.maximum(masked, 0) * 1e5  # origin
        return jnp.round(scaled)

    return quantise, (table().astype(np.float16),)
