"""`ts.trace` watches JAX as `tensorsan run` does: calls run as compiled, and only a bad one is replayed."""

import _thread
import copy
import os
import pickle
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorsan as ts
from tensorsan._analyses.blame import jax_program
from tensorsan._frontends.jax import compiling
from tensorsan._frontends.jax.program.replay import ReplayInterpreter

X = np.array([4.0, -1.0], np.float32)


def root(x):
    return jnp.sqrt(x) + 1


ROOT = root.__code__.co_firstlineno + 1, "sqrt"


def recorded(program, **options):
    with ts.trace(on_fault="record", **options) as trace:
        program()
    return trace.report


def origins(report):
    assert not report.unchecked
    return [(finding.origin.line, finding.origin.op) for finding in report.findings]


def count_calls(function, program):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code is function.__code__ and calls.append(1))
    try:
        program()
    finally:
        sys.setprofile(None)
    return len(calls)


OLDER = jax.jit(root, donate_argnums=0)
FORMS = {
    "eager": lambda: root,
    "jitted": lambda: jax.jit(root),
    "jitted before the trace": lambda: OLDER,
    "donating": lambda: jax.jit(root, donate_argnums=0),
    "copied": lambda: copy.deepcopy(jax.jit(root)),
    "mapped": lambda: jax.vmap(jax.jit(root)),
    "compiled ahead of time": lambda: jax.jit(root, donate_argnums=0).lower(X).compile(),
}


@pytest.mark.parametrize("form", FORMS)
def test_value_born_in_one_call_does_harm_in_a_later_one(form):
    def program():
        function, double = FORMS[form](), jax.jit(lambda y, *, by: y * by, static_argnames="by")
        for x in (X * X, X * X, X):
            total = float(double(function(jnp.array(x)), by=2).sum())
        assert np.isnan(total)

    assert origins(recorded(program)) == [ROOT]


@pytest.mark.parametrize("read", [float, str, np.asarray, jax.device_get, pickle.dumps, lambda x: x.item()])
def test_any_read_raises_there(read):
    went_on = []
    with pytest.raises(ts.NumericsError) as caught, ts.trace():
        read(OLDER(jnp.array(X))[1])
        went_on.append(True)
    assert (origins(caught.value.report), went_on) == ([ROOT], [])


def test_healthy_step_is_not_replayed_and_gives_the_same_bits():
    def train():
        step = jax.jit(lambda ws: [w - 0.1 * jnp.tanh(w @ w) for w in ws], donate_argnums=0)
        weights = [jnp.array(np.full((3, 3), 0.1 * at, np.float32)) for at in range(6)]
        for _ in range(5):
            weights = step(weights)
        ends.append(np.stack(weights).tobytes())

    ends = []
    train()
    with ts.trace() as trace:
        assert count_calls(ReplayInterpreter.replay, train) == 0
    assert (trace.report.verdict, ends[0]) == ("clean", ends[1])


def test_one_bad_result_among_many_is_found():
    step = jax.jit(lambda xs: [*(x + 1 for x in xs), root(xs[0]), xs[0].astype(jnp.bfloat16)])
    assert origins(recorded(lambda: print(step([X] * 5)))) == [ROOT]


def test_mask_costs_one_replay_and_does_not_hide_an_accident():
    step = jax.jit(lambda x, keep: jnp.where(keep, root(x), -jnp.inf))

    def healthy():
        for keep in ([True, False], [False, True], [True, False]):
            print(step(X * X, np.array(keep)))

    with ts.trace(on_fault="record") as trace:
        assert count_calls(ReplayInterpreter.replay, healthy) == 1
        assert trace.report.verdict == "clean"
        print(step(X, np.array([False, True])))
    assert origins(trace.report) == [ROOT]


def test_array_that_a_function_closes_over_keeps_its_origin():
    def program():
        table = root(jnp.array(X))
        print(jax.jit(lambda i: table[i] * 2)(1))

    assert origins(recorded(program)) == [ROOT]


def test_bad_numpy_argument_is_named_although_the_result_is_an_integer():
    predict = jax.jit(lambda batch: (batch["x"] @ np.ones((2, 2), np.float32)).argmax())
    (finding,) = recorded(lambda: int(predict({"x": np.array([np.nan, 1.0])}))).findings
    assert (finding.cause, finding.origin.tensor, finding.symptom.kind) == ("bad_input", "batch['x']", "choice")


def test_bad_number_or_closure_is_named_although_the_result_is_an_integer():
    table = np.array([np.nan, 1], np.float32)
    for program in (
        lambda: int(jax.jit(lambda x, scale: (x * scale).argmax())(X, np.nan)),
        lambda: int(jax.jit(lambda x: (x * table).argmax())(X)),
    ):
        assert [(each.cause, each.symptom.kind) for each in recorded(program).findings] == [("bad_input", "choice")]


def test_shard_keeps_its_origin():
    assert origins(recorded(lambda: print(OLDER(jnp.array(X)).addressable_data(0)))) == [ROOT]


def test_replay_repeats_no_side_effect():
    seen = []

    def program():
        total = jax.new_ref(jnp.zeros(2))

        @jax.jit
        def step(x):
            jax.debug.callback(lambda x: seen.append(float(x.sum())), x)
            total[...] += root(x)

        step(X * X)
        step(X)
        seen.append(np.asarray(total[...])[0])

    assert origins(recorded(program)) == [ROOT]
    assert seen == [17, 3, 8]


def test_call_that_cannot_be_replayed_is_blamed_as_a_whole():
    shape = jax.ShapeDtypeStruct((2,), np.float32)
    step = jax.jit(lambda x: root(jax.experimental.io_callback(lambda x: x, shape, x))).lower(X).compile()
    report = recorded(lambda: print(step(X)))
    assert [finding.cause for finding in report.findings] == ["unseen_kernel"]
    assert "compiled before the trace" in report.unchecked[0].why


def test_deleted_argument_is_judged_first():
    def program():
        y = jax.jit(root)(x := jnp.array(X))
        x.delete()
        print(y)

    assert origins(recorded(program)) == [ROOT]


def test_program_may_set_a_mesh():
    def program():
        with jax.set_mesh(jax.make_mesh((1,), ("data",))):
            y = jax.jit(root)(jax.device_put(X, jax.P("data")))
        print(y)

    assert origins(recorded(program)) == [ROOT]


def test_new_thread_is_watched():
    def program():
        thread = threading.Thread(target=lambda: print(root(jnp.array(X))))
        thread.start()
        thread.join()

    assert origins(recorded(program)) == [ROOT]


def test_thread_that_threading_does_not_know_is_watched():
    def program():
        done = threading.Event()
        _thread.start_new_thread(lambda: (print(root(jnp.array(X))), done.set()), ())
        assert done.wait(60)

    assert origins(recorded(program)) == [ROOT]


def test_unused_value_that_outlives_the_block_is_a_finding():
    kept = []
    assert origins(recorded(lambda: root(X))) == []
    assert origins(recorded(lambda: kept.append(root(X)))) == [ROOT]


def test_suppressions_and_checks():
    def ignored():
        with ts.ignore():
            y = jnp.sqrt(X)
        print(y)

    assert origins(recorded(ignored)) == []
    assert origins(recorded(lambda: print(root(X)), ignore=[f"test_trace.py:{ROOT[0]}"])) == []
    with pytest.raises(ts.NumericsError) as caught, ts.trace():
        ts.check(root(X))
    assert origins(caught.value.report) == [ROOT]


def test_float16_mask_that_overflows_is_no_finding():
    def program():
        attend = jax.jit(lambda x: jnp.where(x > 0, x, jnp.array(-1e9, jnp.float16)))
        with np.errstate(over="ignore"):
            print(jax.nn.softmax(attend(X.astype(np.float16))))

    assert origins(recorded(program)) == []


def test_scaled_overflow_that_is_tested_but_applied_is_a_finding():
    @jax.jit
    def step(w):
        loss, grad = jax.value_and_grad(lambda w: (w.astype(jnp.float16) * w).sum() * 2.0**17)(w)
        return w - grad / 2.0**17, loss, jnp.isfinite(grad).all()

    def program():
        w = X
        for _ in range(2):
            w, loss, _ = step(w)
            print(loss)

    assert [finding.origin.phase for finding in recorded(program).findings] == ["backward"]


def training(optimizer, loss, batches):
    @jax.jit
    def step(w, state, x):
        updates, state = optimizer.update(jax.grad(loss)(w, x), state, w)
        return optax.apply_updates(w, updates), state

    def program():
        w, state = jnp.array(X), optimizer.init(X)
        for x in batches:
            w, state = step(w, state, x)

    return program


def length(w, x):
    return jnp.sqrt(((w * x) ** 2).sum())


SKIPPING = optax.apply_if_finite(optax.sgd(0.1), 100)


@pytest.mark.parametrize("optimizer", [SKIPPING, optax.chain(optax.zero_nans(), optax.sgd(0.1, momentum=0.9))])
def test_step_that_keeps_dropping_its_gradients_is_a_finding(optimizer):
    report = recorded(training(optimizer, length, [X] * 2 + [X * 0] * 4))
    assert origins(report) == [(length.__code__.co_firstlineno + 1, "sqrt")]


def test_loss_scale_that_always_overflows_is_a_collapse(monkeypatch):
    monkeypatch.setattr(jax_program, "SKIPS_OF_A_COLLAPSE", 3)
    program = training(SKIPPING, lambda w, x: (w.astype(jnp.float16) * x).sum() * 2.0**17, [X] * 4)
    assert [finding.symptom.kind for finding in recorded(program).findings] == ["collapse"]


@pytest.mark.parametrize(("rate", "replays"), [(0.1, 0), (0.0, 1)])
def test_healthy_step_that_tests_its_gradients_is_replayed_only_if_frozen(rate, replays):
    program = training(optax.apply_if_finite(optax.sgd(rate), 3), length, [X] * 9)
    with ts.trace(sync=True) as trace:
        assert count_calls(ReplayInterpreter.replay, program) == replays
    assert trace.report.verdict == "clean"


def test_replay_is_not_held_to_the_transfer_guard():
    def program():
        x = jnp.array(X)
        with jax.transfer_guard("disallow"):
            jax.device_get(jax.jit(lambda x: root(x) * 3)(x))

    assert origins(recorded(program)) == [ROOT]


def test_save_is_finished_before_the_stop(tmp_path):
    with pytest.raises(ts.NumericsError) as caught, ts.trace():
        np.savez(tmp_path / "state.npz", bad=root(X), good=jnp.array(X))
        pytest.fail("the program went on")
    assert list(np.load(tmp_path / "state.npz")) == ["bad", "good"]
    assert "state.npz now holds the NaN" in caught.value.report.warnings[0].what


def test_locate_and_guard_work_inside():
    def program():
        assert origins(ts.locate(jax.jit(root), (X,))) == [ROOT]
        assert ts.guard(on_fault="skip")(jax.jit(root, donate_argnums=0))(jnp.array(X)) is None

    assert not recorded(program).unchecked


def test_kernels_of_a_replay_are_kept_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSAN_CACHE", str(tmp_path))

    def compiled_and_loaded():
        with compiling.replaying("step"):
            assert jax.jit(lambda x: x * 3)(X).tolist() == [12, -3]
            return compiling._current.replay.compiled, compiling._current.replay.loaded

    assert [compiled_and_loaded(), compiled_and_loaded()] == [(1, 0), (0, 1)]
    (file,) = (tmp_path / "jax").iterdir()
    os.truncate(file, 100)
    assert compiled_and_loaded() == (1, 0)


def test_slow_replay_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(compiling, "_LOG_SECONDS", 0)
    recorded(lambda: jax.jit(root)(X))
    assert "tensorsan: running root op by op: 2 ops" in capsys.readouterr().err


def test_scan_is_stacked_in_order():
    def count(start):
        steps = jax.lax.scan(lambda n, _: (n + 1, n), start, length=70)[1]
        assert steps.tolist() == list(range(70))

    assert ts.locate(count, (0.0,)).verdict == "clean"
