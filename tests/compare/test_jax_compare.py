"""JAX programs under `compare`, as a user runs them."""

import linecache
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.extend.core import Primitive
from jax.interpreters import mlir

import tensorsan as ts
from compare.calls import assert_clean

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 6, 16)).astype(np.float32)
WEIGHTS = {name: RNG.standard_normal((16, 16)).astype(np.float32) / 4 for name in ("q", "k", "v", "out")}


def source_of(finding):
    return linecache.getline(finding.origin.file, finding.origin.line).strip()


def in_pytorch(x, epsilon=1e-5, approximate="none", scale=0.25):
    weights = {name: torch.from_numpy(each) for name, each in WEIGHTS.items()}
    hidden = F.layer_norm(torch.from_numpy(x), (16,), eps=epsilon)
    query, key, value = (F.linear(hidden, weights[name])[:, None] for name in "qkv")
    mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)[:, 0]
    active = F.gelu(mixed, approximate=approximate)
    return F.linear(active, weights["out"])


def in_jax(x, epsilon=1e-5, approximate="none", scale=0.25):
    @jax.jit
    def model(params, x):
        centred = x - x.mean(-1, keepdims=True)
        hidden = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)
        query, key, value = (hidden @ params[name] for name in "qkv")
        scores = jnp.einsum("bqd,bkd->bqk", query, key) * scale
        mixed = jax.nn.softmax(jnp.where(jnp.tri(6, dtype=bool), scores, -jnp.inf)) @ value
        active = jax.nn.gelu(mixed, approximate=approximate == "tanh")
        return active @ params["out"]

    return model({name: jnp.asarray(each.T) for name, each in WEIGHTS.items()}, x)


@pytest.mark.parametrize(("target", "reference"), [(in_jax, in_pytorch), (in_pytorch, in_jax)])
@pytest.mark.parametrize(
    ("fault", "word"),
    [({}, None), ({"epsilon": 1e-3}, "epsilon"), ({"approximate": "tanh"}, "gelu"), ({"scale": 0.3}, "scale")],
)
def test_a_port_is_only_rounding_and_a_fault_in_it_is_named(target, reference, fault, word):
    report = ts.compare(lambda x: target(x, **fault), (X,), against=reference)
    if word is None:
        assert report.verdict == "clean"
    else:
        assert word in source_of(report.findings[0])


@pytest.mark.parametrize("against", ["float64", "itself", "eager"])
def test_a_healthy_model_is_only_rounding(against):
    assert ts.compare(in_jax, (X,), against=against).verdict == "clean"


@pytest.mark.parametrize(("dtype", "against", "offset"), [("bfloat16", "float32", 30), ("float32", "float64", 3e3)])
def test_the_line_that_loses_the_answer_is_named(dtype, against, offset):
    @jax.jit
    def variance(x):
        x = jnp.tanh(x) * 2
        spread = jnp.square(x + offset).mean(-1) - jnp.square((x + offset).mean(-1))
        return spread / 3

    (finding,) = ts.compare(variance, (jnp.asarray(X, dtype),), against=against).findings
    assert finding.cause == "lost_precision"
    assert source_of(finding).startswith("spread =")


def test_bfloat16_hides_no_fault_from_the_shadow():
    def gelu(approximate):
        return lambda x: jax.nn.gelu(jnp.asarray(x, "bfloat16"), approximate=approximate)

    def reference(x):
        return F.gelu(torch.from_numpy(x))

    assert ts.compare(gelu(False), (X,), against=reference).comparison.widened_error < 1e-7
    assert ts.compare(gelu(True), (X,), against=reference).verdict == "findings"


def test_a_wrong_lowering_is_a_compiler_mismatch():
    double = Primitive("double")
    double.def_impl(lambda x: x * 2)
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, mlir.lower_fun(lambda x: x * 2.1, multiple_results=False))
    report = ts.compare(jax.jit(lambda x: double.bind(x + 1)), (X,), against="eager")
    assert [each.cause for each in report.findings] == ["compiler_mismatch"]


def test_a_script_is_compared_by_what_numpy_takes_from_it(tmp_path):
    (tmp_path / "scale.py").write_text(
        "import jax.numpy as jnp, numpy as np\n"
        "x = jnp.asarray(np.linspace(0, 1, 16), 'bfloat16') * 3\n"
        "print(np.asarray(x.astype('float32')).max())\n"
    )
    command = [sys.executable, "-m", "tensorsan", "compare", "--against", "float32", "scale.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "3.0\n")
    assert "only rounding" in done.stderr


def flax_and_torch(dtype, *, decay=1e-2):
    """Two steps of one model. Flax keeps its kernels transposed, and lists them in another order."""
    import flax.linen
    import optax

    torch.manual_seed(0)
    layers = {name: torch.nn.Linear(16, 16) for name in "qk"}
    start = {
        name: {"kernel": each.weight.detach().numpy().T.copy(), "bias": each.bias.detach().numpy().copy()}
        for name, each in layers.items()
    }

    def reference(x):
        optimizer = torch.optim.AdamW([each for layer in layers.values() for each in layer.parameters()], 1e-2)
        for _ in range(2):
            optimizer.zero_grad()
            loss = layers["k"](layers["q"](torch.from_numpy(x)).relu()).square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
            optimizer.step()
        return loss

    def port(x):
        dense = flax.linen.Dense(16, dtype=dtype)
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, weight_decay=decay))

        def loss_of(params):
            hidden = jax.nn.relu(dense.apply({"params": params["q"]}, x))
            return jnp.square(dense.apply({"params": params["k"]}, hidden).astype("float32")).mean()

        @jax.jit
        def step(params, state):
            loss, gradients = jax.value_and_grad(loss_of)(params)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, loss

        return step(*step(start, optimizer.init(start))[:2])[2]

    return ts.compare(port, (10 * torch.randn(256, 16).numpy(),), against=reference)


def test_training_with_transposed_kernels_is_only_rounding_and_a_small_fault_shows():
    report = flax_and_torch(jnp.bfloat16)
    assert_clean(report)
    assert max(each.error for each in report.comparison.compared) < 0.3
    assert flax_and_torch(jnp.float32, decay=1e-4).findings[0].origin.phase == "optimizer"


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_channels_last_port_is_blamed_where_it_flattens(dtype):
    torch.manual_seed(0)
    kernel, head, images = torch.randn(8, 3), torch.randn(5, 128), torch.randn(2, 3, 4, 4).numpy()

    def reference(images):
        return torch.einsum("bchw,oc->bohw", torch.from_numpy(images), kernel).tanh().flatten(1) @ head.T

    def port(order):
        def call(images):
            first, second = (each.numpy().T.astype(dtype).copy() for each in (kernel, head))
            hidden = jnp.tanh(jnp.asarray(images).transpose(0, 2, 3, 1).astype(dtype) @ first)
            flat = hidden.transpose(order).reshape(2, -1)
            return flat @ second

        return call

    assert_clean(ts.compare(port((0, 3, 1, 2)), (images,), against=reference))
    assert "flat =" in source_of(ts.compare(port((0, 1, 2, 3)), (images,), against=reference).findings[0])


@pytest.mark.parametrize(("mean", "verdict"), [(True, "clean"), (False, "findings")])
def test_accumulation_by_optax_is_one_step(mean, verdict):
    import optax

    def reference():
        weight = torch.tensor(WEIGHTS["q"], requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        for part in X:
            ((torch.from_numpy(part) @ weight).sin().mean() / 2).backward()
        optimizer.step()

    def port():
        weight, optimizer = jnp.asarray(WEIGHTS["q"]), optax.MultiSteps(optax.sgd(0.1), 2, use_grad_mean=mean)
        state = optimizer.init(weight)
        for part in X:
            gradient = jax.grad(lambda weight, part: jnp.sin(part @ weight).mean())(weight, part)
            update, state = optimizer.update(gradient, state)
            weight = optax.apply_updates(weight, update)

    assert ts.compare(port, against=reference).verdict == verdict


def test_constant_that_jax_rounds_in_another_layout_is_the_same_input():
    images = np.random.default_rng(1).standard_normal((4, 3, 8, 8)).astype(np.float32)

    @jax.jit
    def port():
        return jnp.sin(jnp.asarray(images.transpose(0, 2, 3, 1), jnp.bfloat16)).max((1, 2))

    assert_clean(ts.compare(port, against=lambda: torch.from_numpy(images).sin().amax((2, 3))))


def test_random_numbers_of_two_frameworks_are_different_data():
    report = ts.compare(
        lambda: jnp.tanh(X + jax.random.normal(jax.random.key(0), X.shape)),
        against=lambda: (torch.from_numpy(X) + torch.randn(X.shape)).tanh(),
    )
    assert report.verdict == "incomplete" and "two frameworks" in report.unchecked[0].why
