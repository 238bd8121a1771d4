"""The tape that a JAX program leaves in a comparison."""

import io
import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tensorsan._frontends.jax.results import JaxResults
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import EndOfRecording, Kind, Lane, Recording

X = np.random.default_rng(0).standard_normal((8, 16)).astype(np.float32)


def record(function, *args, **recording):
    writer = ResultWriter(Recording(**recording))
    frontend = JaxResults(writer)
    frontend.start()
    try:
        result = function(*args)
    finally:
        frontend.stop()
    frontend.returned([(f"[{index}]", leaf) for index, leaf in enumerate(jax.tree.leaves(result))])
    return pickle.loads(pickle.dumps(writer.finish())), result


def errors(tape, output=-1):
    """Of the real value and of each lane, against the shadow."""
    real, wide, *lanes = tape.sketches_of(tape.outputs[output])["sums"]
    return [np.linalg.norm(each - wide) / np.linalg.norm(wide) for each in (real, *lanes)]


def named(tape, op):
    return [result for result in tape.results if result.op == op]


def test_each_primitive_has_its_kind_parents_line_and_arguments():
    @jax.jit
    def model(params, x):
        hidden = x @ params["w"].T + 1e-5
        return jnp.argmax(hidden.astype(jnp.bfloat16), -1)

    params = {"w": jnp.asarray(X[:4])}
    tape, _ = record(lambda x: model(params, x), jnp.asarray(X))
    kinds = {result.op: result.kind for result in tape.results}
    assert kinds == {
        "input": Kind.INPUT,
        "transpose": Kind.VIEW,
        "dot_general": Kind.COMPUTE,
        "add": Kind.COMPUTE,
        "convert_element_type": Kind.MOVE,
        "argmax": Kind.CHOICE,
    }
    (add,), (product,) = named(tape, "add"), named(tape, "dot_general")
    assert add.arguments == (1e-5,)
    assert add.place.line.source.startswith("hidden =")
    assert [tape.results[parent].op for parent in product.parents] == ["input", "transpose"]
    assert list(tape.weights.values()) == ["w"]
    assert [(output.how, tape.results[output.result].op) for output in tape.outputs] == [("returned[0]", "argmax")]
    assert not tape.gaps


def control_flow(x):
    root = jax.custom_vjp(jnp.sqrt)
    root.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, gradient: (gradient / (2 * jnp.sqrt(x)),))
    total, rows = jax.lax.scan(lambda total, row: (total + row, total * row), x[0], x)
    total = jax.lax.cond(total[0] > 0, jnp.sin, jnp.sin, total)
    total = jax.lax.fori_loop(0, 2, lambda _, value: jax.nn.relu(value) / 3, total)
    return root(total + 1).sum() + rows.at[jnp.array([0, 0])].add(1).mean()


@pytest.mark.parametrize(("dtype", "shadow"), [("bfloat16", "float32"), ("float32", "float64")])
def test_the_shadow_is_what_the_wide_program_computes(dtype, shadow):
    x, function = jnp.asarray(X, dtype), jax.jit(jax.grad(control_flow))
    tape, result = record(function, x, shadow=shadow)
    assert result.dtype == dtype
    assert not tape.gaps
    with jax.enable_x64(shadow == "float64"):
        wide, _ = record(function, x.astype(shadow))
    expected, found = wide.sketches_of(wide.outputs[0])[0]["sums"], tape.sketches_of(tape.outputs[0])[1]["sums"]
    np.testing.assert_allclose(found, expected, atol=1e-5 if shadow == "float32" else 1e-6)
    assert 0 < errors(tape)[0] < 4 * jnp.finfo(dtype).eps
    assert any(line.endswith("backward") for line in tape.lines)
    assert tape.shadow_bytes > 0 < tape.spare_bytes


def test_without_a_shadow_the_program_gets_the_bits_of_compiled_code_and_prints_once(capfd):
    @jax.jit
    def function(x):
        jax.debug.print("{}", x[0, 0])
        return jnp.exp(x) * x + x / 3

    x = jnp.asarray(X)
    tape, result = record(function, x)
    jax.effects_barrier()
    assert capfd.readouterr().out.count("\n") == 1
    assert np.array_equal(result, function(x))
    assert [output.how for output in tape.outputs] == ["printed", "returned[0]"]
    assert tape.results[tape.outputs[1].result].kind is Kind.KERNEL
    assert not named(record(function, x, eager=True)[0], "compiled code")


def test_a_lane_makes_the_error_of_its_own_line_only():
    def function(x):
        scaled = x * 1.1
        shifted = scaled + 300
        return shifted - 300

    x = jnp.asarray(X, "bfloat16")
    lines = list(record(function, x, shadow="float32")[0].lines)
    assert len(lines) == 3
    lanes = Lane((lines[0],)), Lane((lines[1],)), Lane((lines[1],), inverted=True)
    tape, _ = record(function, x, shadow="float32", lanes=lanes)
    real, first, second, others = errors(tape)
    assert not tape.results
    assert max(first, others) < 0.01 < 0.3 < min(real, second)
    assert tape.lines[lines[1]].max_abs > 300
    assert 0 < tape.lines[lines[1]].error < 0.01


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.asarray(X + 300, jnp.bfloat16) - 300,
        lambda x: jnp.array((X + 300).tolist(), dtype=jnp.bfloat16) - 300,
        lambda x: (x * 0 + 1e-8) * 6e4 + 1e-4,
        jax.jit(lambda x: (x * 0 + 1e-8) * 6e4 + 1e-4),
    ],
)
def test_the_shadow_sees_the_casts_that_jax_leaves_to_numpy(function):
    x = jnp.asarray(X, "float16")
    tape, result = record(function, x, shadow="float32")
    assert errors(tape)[0] > 0.3
    assert np.array_equal(result, function(x))


@pytest.mark.parametrize("close", [False, True])
def test_a_flipped_choice_is_followed_by_the_shadow_or_in_a_close_look_by_the_program(close):
    scores = jnp.array([1.0, 1.001, 0.5])
    tape, result = record(lambda x: jnp.argmax(x.astype(jnp.bfloat16)), scores, shadow="float32", close=close)
    assert result == int(close)
    assert [(flip.op, flip.flipped) for flip in tape.flips] == [("argmax", 1)]
    assert [output.kind for output in tape.outputs] == (["value"] if close else ["scores", "value"])
    assert len(set(tape.outputs[-1].sketches)) == 1


def test_integers_keep_their_own_shadow_unless_only_a_few_differ():
    def function(x):
        return x.astype(jnp.bfloat16).astype(jnp.int32).sum()

    assert errors(record(function, jnp.arange(1000.0, 1003.0), shadow="float32")[0])[0] > 0
    assert errors(record(function, jnp.array([1, 1.9999, 3]), shadow="float32")[0])[0] == 0


def test_random_numbers_are_drawn_once_and_a_solve_has_a_shadow():
    def function():
        matrix = jax.random.normal(jax.random.split(jax.random.key(0))[0], (4, 4))
        return jnp.linalg.solve(matrix, jnp.ones(4))

    tape, _ = record(function, shadow="float64")
    assert [result.kind for result in named(tape, "normal")] == [Kind.RANDOM]
    assert 0 < errors(tape)[0] < 1e-4
    assert not tape.gaps
    assert not tape.coarse


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "read",
    [
        str,
        repr,
        float,
        np.asarray,
        np.exp,
        jax.device_get,
        pickle.dumps,
        "{}".format,
        lambda x: x.item(),
        lambda x: x.tolist(),
        lambda x: np.save(io.BytesIO(), x),
    ],
)
def test_each_way_out_of_jax_is_one_output(read, dtype):
    def function(x):
        read(x + x)

    tape, _ = record(function, jnp.ones((), dtype))
    assert [tape.results[output.result].op for output in tape.outputs] == ["add"]


def test_what_jax_reads_for_itself_is_no_output_and_a_returned_copy_is_the_output():
    def function(x):
        return np.asarray(jnp.zeros(jnp.array(3) + 1) + x[jnp.array([True] + [False] * 7)][0, 0])

    assert [output.how for output in record(function, jnp.asarray(X))[0].outputs] == ["returned[0]"]


def in_a_thread(x):
    thread = threading.Thread(target=lambda: x * 2)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("function", "recording"),
    [
        (in_a_thread, {}),
        (lambda x: jax.jit(jnp.sin).lower(x).compile()(x), {}),
        (lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x), {}),
        (jnp.sin, {"shadow": "cpu"}),
    ],
)
def test_what_is_not_seen_is_unchecked(function, recording):
    assert record(function, jnp.asarray(X), **recording)[0].gaps


def test_a_fault_of_the_recorder_is_unchecked_and_one_of_the_program_is_raised(monkeypatch):
    with pytest.raises(TypeError, match="incompatible shapes"):
        record(lambda x: x + x.T, jnp.asarray(X))
    monkeypatch.setattr(ResultWriter, "add", None)
    tape, result = record(lambda x: x * 2, jnp.asarray(X), shadow="float64")
    assert np.array_equal(result, X * 2)
    assert "failed to record" in tape.gaps[0].why


def train(wrap, rate):
    optimizer = optax.sgd(rate)

    @wrap
    def step(params, state):
        gradients = jax.grad(lambda params: (params["b"] * params["w"]).sum())(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state

    params = {"b": jnp.asarray(X[0], "bfloat16"), "w": jnp.asarray(X, "bfloat16")}
    state = optimizer.init(params)
    for _ in range(3):
        params, state = step(params, state)


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step])
def test_optax_gives_gradients_and_updates_and_the_shadow_keeps_the_updates_that_are_lost(wrap):
    tape, _ = record(train, wrap, 1e-4, shadow="float32")
    each_step = [("gradient", "b"), ("gradient", "w"), ("update", "b"), ("update", "w")]
    assert [(each.when.step, each.kind, each.how) for each in tape.outputs] == [
        (step, *output) for step in range(3) for output in each_step
    ]
    assert errors(tape, -3)[0] < 0.01 < 0.5 < errors(tape, -1)[0]
    assert not tape.gaps
    with pytest.raises(EndOfRecording):
        record(train, wrap, 0.1, steps=2)


def test_an_inner_gradient_step_beside_an_optimizer_is_no_step():
    slope, optimizer, begun = jax.grad(lambda w: jnp.sin(w).sum()), optax.sgd(0.1), []

    def train(weight):
        for step in range(9):
            ahead = weight + 0.1 * slope(weight)
            weight = optax.apply_updates(weight, optimizer.update(slope(ahead), optimizer.init(weight))[0])
            begun.append(step)

    with pytest.raises(EndOfRecording):
        record(train, jnp.arange(4.0), steps=1)
    assert begun == [0]
