"""An accident is found although it is absorbed, or looks like a mask or like a value that a replay has explained."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorsan as ts
from jax_source.test_trace import count_calls
from tensorsan._frontends.jax.program import calls, codes, replay
from tensorsan._frontends.jax.program.replay import ReplayInterpreter
from tensorsan._frontends.jax.program.rewriting import Rewriting, rewriter_of

X = np.float32([[4, 9], [1, 2]])
KEEP = np.array([[True, False], [True, True]])
ONES = np.ones((2, 2), np.float32)
BIAS, LABELS = (np.where(KEEP, 0, bad).astype(np.float32) for bad in (-np.inf, np.nan))
HUGE, FAR_APART = 2e19 * ONES, np.float32([[1, 1], [3e38, -3e38]])


def unit(x):
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True))


def adam(gradient):
    square = 0.999 * ONES + 0.001 * gradient * gradient
    return ONES - gradient / jnp.sqrt(square / (1 - 0.999 ** ONES.sum())), square


def two_norms(x):
    return jax.grad(lambda w: (unit(x) * w + unit(X) * w).sum())(ONES)


def carried_divisor(x):
    return lax.scan(lambda size, row: ((row * row).sum(), row / jnp.sqrt(size)), 1.0, x)[1]


def beside_larger(x):
    size = jnp.where(KEEP, jnp.where(x[0, 0] > 1, 1, 1e19), HUGE)
    return 1e38 * (x / x) / (1 + size * size)


def into_ref(x):
    ref = jax.new_ref(jnp.asarray(BIAS))
    ref[0, 0] = jnp.log(x[0, 0])
    return ref[...]


# A function, what makes a bad argument of X, the op that is to blame, and the replays that healthy calls cost.
CASES = {
    "norm in a training step": (two_norms, lambda x: x * 1e20, "mul", 0),
    "norm in bfloat16": (lambda x: two_norms(x.astype(jnp.bfloat16)), lambda x: x * 1e20, "mul", 0),
    "Adam's corrected moment": (adam, lambda x: x * 1e19, "div", 0),
    "divisor from the iteration before": (carried_divisor, lambda x: x * 1e20, "mul", 0),
    "born in a masked array": (lambda x: (jnp.where(KEEP, -9.0, -jnp.inf) * x).argmax(), lambda x: x + 1e38, "mul", 0),
    "mask in the result": (lambda x: jnp.log(x) + BIAS, lambda x: x - 1, "log", 1),
    "born in a masked result": (lambda x: (BIAS - 9) * x, lambda x: x * 1e37 + 1e38, "mul", 1),
    "selected at last": (lambda x: jnp.where(KEEP, jnp.log(9 - x), -jnp.inf), lambda x: x.T, "log", 1),
    "missing labels": (lambda x: (jnp.sqrt(x) @ ONES - LABELS > 1).mean(), lambda x: x - 2, "sqrt", 1),
    "sentinel": (lambda x: jnp.where(x.sum() > 0, jnp.nan, jnp.sqrt(x).sum()), lambda x: -x, "sqrt", 1),
    "kernel in float32": (lambda x: jnp.exp(-x * x / 5e37), lambda x: x * 2.1e18, "mul", 0),
    "bound on a logarithm": (lambda x: jnp.minimum(jnp.log(1 + jnp.exp(x)), 100), lambda x: x * 10, "exp", 0),
    "bound that is an array": (lambda x: jnp.minimum(jnp.log(1 + jnp.exp(x)), 2 * x), lambda x: x * 10, "exp", 0),
    "in a masked log_softmax": (lambda x: jax.nn.log_softmax(x + BIAS), lambda x: FAR_APART, "log_softmax", 1),
    "harmless for a small numerator": (lambda y: y / (1 + HUGE * (HUGE + 0 * y)), lambda y: y * 3e37, "mul", 1),
    "harmless beside a larger quotient": (beside_larger, lambda x: 1 / x, "mul", 2),
    "Adafactor's root": (lambda g: g * (g * g + 1e-30) ** -0.5, lambda g: np.where(KEEP, g, 1e20), "mul", 0),
    "harmless for a small width": (lambda s: jnp.exp(-HUGE * (HUGE + 0 * s) / s), lambda s: s * 3e37, "mul", 1),
    "mask in a Ref": (into_ref, lambda x: x - 4, "log", 1),
}


def blamed(trace):
    assert not trace.report.unchecked
    return [finding.origin.op for finding in trace.report.findings]


def check(function, spoil, op, replays):
    """All calls have one stack, since a call from another would be replayed whatever its probes say."""
    outcomes = []
    with ts.trace(on_fault="record", sync=True) as trace:
        for given in [X] * 3, [spoil(X)]:
            count = count_calls(ReplayInterpreter.replay, lambda given=given: [print(function(x)) for x in given])
            outcomes.append((count, blamed(trace)))
    assert (outcomes[0], blamed(trace)) == ((replays, []), [op])


@pytest.mark.parametrize("name", CASES)
def test_accident_is_found_and_healthy_calls_are_not_replayed_again(name):
    function, *rest = CASES[name]
    check(jax.jit(function), *rest)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_same_on_a_gpu(name):
    function, *rest = CASES[name]
    with jax.default_device(jax.devices("gpu")[0]):
        check(jax.jit(lambda x: function(x)), *rest)


def test_probe_that_reads_the_stored_moment_finds_the_same(monkeypatch):
    monkeypatch.setattr(codes, "is_on_cpu", lambda: False)
    monkeypatch.setattr(codes, "SMALL", 0)
    for name in "Adam's corrected moment", "norm in a training step":
        function, *rest = CASES[name]
        check(jax.jit(lambda x, function=function: function(x)), *rest)


def test_harmless_overflow_does_not_hide_one_that_shares_its_probe():
    step = jax.jit(lambda x: (1 / (1 + jnp.exp(X * 20)), x / jnp.sqrt(x * x + x), 1 / (1 + jnp.exp(X * 30))))
    check(step, lambda x: x * 1e20, "mul", 2)


@pytest.mark.parametrize("filler", [np.inf, np.nan])
def test_padding_of_another_size_costs_no_replay_and_hides_nothing(filler):
    padded, x = jax.jit(lambda x, n: jnp.where(jnp.arange(5) < n, 1 / x, filler)), np.ones(5, np.float32)
    with ts.trace(on_fault="record", sync=True) as trace:
        for given in [(x, n) for n in range(1, 5)], [(np.float32([1, 0, 1, 1, 1]), 3)]:
            assert count_calls(ReplayInterpreter.replay, lambda given=given: [print(padded(*g)) for g in given]) == 1
    assert blamed(trace) == ["div"]


@pytest.mark.parametrize("cube", [lambda x: x**3, lambda x: x * x * x, lambda x: jnp.power(x, 3.0)])
def test_attention_and_gelu_written_by_hand_get_no_probes(cube):
    def block(x):
        scores = jnp.where(KEEP, 50 * jnp.tanh(x @ x.T / jnp.sqrt(2) / 50), -jnp.inf)
        x = jax.nn.softmax(scores) @ x
        return x * (1 + jnp.tanh(jnp.sqrt(2 / jnp.pi) * (x + 0.044715 * cube(x))))

    assert rewriter_of({"jaxpr": jax.make_jaxpr(block)(X)}).current == Rewriting()


def test_divisor_inside_an_eager_function_of_jax_s():
    with ts.trace(on_fault="record") as trace:
        assert np.isfinite(jax.nn.standardize(np.float32([-3e19, 3e19]))).all()
    assert [finding.symptom.kind for finding in trace.report.findings] == ["absorbed"]


def test_overflow_beside_a_mask_in_an_eager_op():
    scores = jnp.asarray(BIAS - 9)
    check(lambda x: scores * x, lambda x: x + 1e38, "mul", 1)


def masked_log(x):
    return jnp.log(x) + BIAS


def scanned(_, row):
    return None, masked_log(row)


@pytest.mark.parametrize("form", ["ahead of time", "scan outside jit", "printing"])
def test_each_kind_of_call_gets_new_probes_and_pending_calls_are_probed_again(form, monkeypatch):
    monkeypatch.setattr(calls, "_is_ready", lambda _: False)
    printed = []

    def printing(x):
        jax.debug.callback(printed.append, x[0, 0])
        return masked_log(x)

    for last, origins in (X, []), (X - 1, ["log"]):
        with ts.trace(on_fault="record") as trace:
            function = {
                "ahead of time": lambda: jax.jit(lambda x: masked_log(x)).lower(X).compile(),
                "scan outside jit": lambda: lambda x: lax.scan(scanned, None, x)[1],
                "printing": lambda: jax.jit(lambda x: printing(x)),
            }[form]()

            def program(function=function, last=last):
                print([function(x) for x in (X, X, last)])

            assert count_calls(ReplayInterpreter.replay, program) == 1 + len(origins)
        assert blamed(trace) == origins
    assert len(printed) == (6 if form == "printing" else 0)


def test_iterations_that_a_replay_left_out_are_probed_again(monkeypatch):
    monkeypatch.setattr(replay, "_OPS_OF_A_LONG_REPLAY", 0)

    def step(total, row):
        return total + (jnp.sqrt(row[0]) + jnp.sqrt(row[1]) @ ONES > 0).sum(), None

    rows = np.float32([[[[1, -1], [1, 1]], ONES]] * 4)
    function = jax.jit(lambda rows: lax.scan(step, 0, rows)[0])
    with ts.trace(on_fault="record", sync=True) as trace:
        assert count_calls(ReplayInterpreter._layer, lambda: print(function(rows))) == 1
    assert blamed(trace) == []
    rows[3, 1, 1, 0] = -1
    with ts.trace(on_fault="record", sync=True) as trace:
        print(jax.jit(lambda rows: lax.scan(step, 0, rows)[0])(rows))
    assert blamed(trace) == ["sqrt"]

    with ts.trace(on_fault="record", sync=True) as trace:
        start = jax.new_ref(jnp.int32(0))
        print(jax.jit(lambda rows: lax.scan(step, start[...], rows)[0])(rows[:3]))
    assert "only the first iterations" in trace.report.unchecked[0].why
