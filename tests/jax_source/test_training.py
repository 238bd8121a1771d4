"""What the guard sees of a JAX run besides a NaN in its results: hidden state, lost updates, spikes and health."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import tensorsan as ts
from jax_source.programs import table
from tensorsan._frontends.jax import private_trace

STATE = {}
weights = None


def in_a_global_dict(x):
    STATE["w"] = STATE["w"] - x / x
    return STATE["w"].sum()


def in_a_global_of_a_helper(x):
    def update():
        global weights
        weights = weights - x / x

    update()
    return x.sum()


def test_state_in_a_global_a_closure_or_an_inner_object_is_checked_and_put_back():
    global weights
    STATE["w"] = weights = local = ones = jnp.ones(2)
    outer = types.SimpleNamespace(inner=types.SimpleNamespace(w=ones))

    def in_a_closure(x):
        nonlocal local
        local = local - x / x
        return x.sum()

    def in_an_inner_object(x):
        outer.inner.w -= x / x
        return x.sum()

    for step in in_a_global_dict, lambda x: in_a_global_of_a_helper(x), in_a_closure, in_an_inner_object:
        assert ts.guard(on_fault="skip")(step)(jnp.zeros(2)) is None
        with pytest.raises(ts.NumericsError, match="division_by_zero"):
            ts.guard()(step)(jnp.zeros(2))
    assert STATE["w"] is weights is local is outer.inner.w is ones


def test_state_that_is_donated_from_an_attribute_comes_back():
    update = jax.jit(lambda w, x: w + jnp.log(x), donate_argnums=0)

    @ts.guard(on_fault="skip")
    def step(trainer, batch):
        trainer.w = update(trainer.w, batch.pop("x"))

    trainer = types.SimpleNamespace(w=jnp.zeros(2))
    for x in -1.0, 1.0, -1.0, 1.0:
        step(trainer, {"x": x})
    assert trainer.w.tolist() == [0, 0]


def test_a_deliberate_nan_hides_no_later_accident_in_its_place():
    loss = ts.guard()(jax.jit(lambda x, warm_up: jnp.where(warm_up, jnp.nan, (x / x).sum())))
    loss(jnp.ones(2), True)
    with pytest.raises(ts.NumericsError, match="division_by_zero"):
        loss(jnp.zeros(2), False)


def test_a_constant_nan_costs_one_replay(monkeypatch):
    step = ts.guard()(jax.jit(lambda x: {"y": x + 1, "unused": jnp.full((), jnp.nan)}))
    step(table())
    monkeypatch.delattr(private_trace, "intercepting")
    step(table())


def test_locate_does_not_call_a_function_clean_that_was_compiled_ahead_of_time():
    compiled = jax.jit(lambda x: (x / x).argmax()).lower(jnp.zeros(2)).compile()
    report = ts.locate(lambda x: compiled(x + 0) + 1, (jnp.zeros(2),))
    assert report.verdict == "incomplete" and "ahead of time" in report.unchecked[0].what


def test_a_clipping_norm_that_overflows_is_a_fault():
    step = jax.jit(lambda w, g: w - optax.clip_by_global_norm(1.0).update(g, ())[0])
    with pytest.raises(ts.NumericsError, match="overflow"):
        ts.guard()(step)(jnp.ones(4), jnp.full(4, 1e20))
    assert ts.guard()(step)(jnp.ones(4), jnp.zeros(4)).tolist() == [1] * 4


WIDE = np.random.default_rng(0).normal(size=(4, 256)).astype(np.float32)


def loss_of(params, x):
    return jnp.mean((x @ params["w"].astype("float32") - 1) ** 2)


@jax.jit
def train_step(state, x):
    loss, gradients = jax.value_and_grad(loss_of)(state.params, x)
    return state.apply_gradients(grads=gradients), loss


CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))


def run(step, batches, optimizer=CLIPPED, dtype="float32", state=None, **options):
    """The last state, and the kind, the step and the cause or the warning of each event that has a report."""
    events = []
    guarded = ts.guard(callback=events.append, **options)(step)
    state = state or TrainState.create(apply_fn=None, params={"w": jnp.asarray(WIDE, dtype)}, tx=optimizer)
    for batch in batches:
        state = (guarded(state, batch) or [state])[0]
    reports = [(event, event.report) for event in events if event.report]
    return state, [(e.kind, e.step, r.findings[0].cause if r.findings else r.warnings[0].what) for e, r in reports]


BATCHES = [table(seed) for seed in range(60)]


def with_batch(scale):
    return [*BATCHES[:50], scale * table(), *BATCHES[50:]]


def test_an_overflowing_norm_is_seen_behind_adam_s_momentum():
    state, told = run(train_step, with_batch(1e12), on_fault="skip", spikes=False)
    assert told == [("fault", 50, "absorbed_overflow")]
    assert (state.params["w"] == run(train_step, BATCHES)[0].params["w"]).all()
    # Plain Python is not replayed for a suspicion, since it may draw a batch.
    _, ((kind, step, warning),) = run(lambda state, x: train_step(state, x), with_batch(1e12), spikes=False)
    assert (kind, step) == ("health", 50) and "no trace of a gradient" in warning


def test_a_spike_is_skipped_and_dumped_or_else_a_warning(tmp_path):
    state, told = run(train_step, with_batch(1e3), on_fault="skip", dump=tmp_path)
    assert told == [("spike", 50, "bad_batch")] and state.step == 60
    np.testing.assert_array_equal(np.load(tmp_path / "step-000050/arguments.npz")["x"], 1e3 * table())
    state, told = run(train_step, with_batch(1e3))
    assert told == [("spike", 50, "bad_batch")] and state.step == 61
    assert not run(train_step, with_batch(1e3), on_fault="skip", spikes=False)[1]


def test_a_change_of_the_data_is_not_skipped_for_ever():
    state, _ = run(train_step, [*BATCHES, *(100 * batch for batch in BATCHES)], on_fault="skip")
    assert state.step >= 110


def with_aux(state, x):
    gradients, aux = jax.grad(lambda p: (loss_of(p, x), jnp.abs(x @ p["w"]).max()), has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients), aux


@pytest.mark.parametrize(
    ("step", "steps"),
    [
        (jax.jit(lambda state, x: (train_step(state, x)[0], jnp.abs(x).sum())), 61),
        (jax.jit(with_aux), 61),
        (lambda state, x: (train_step(state, x)[0], float(np.abs(x).sum())), 61),
        (lambda state, x: (lambda new, loss: (new, {"loss": float(loss), "rate": 0.1}))(*train_step(state, x)), 60),
        (jax.jit(lambda state, x: (state, {"loss": loss_of(state.params, x)})), 0),
    ],
)
def test_only_what_is_known_to_be_the_loss_of_a_training_step_gets_it_skipped(step, steps):
    state, told = run(step, with_batch(1e3), on_fault="skip")
    assert state.step == steps and (steps or not told)


def test_steps_keep_their_numbers_across_a_resume():
    state, _ = run(train_step, BATCHES[:3])
    assert run(train_step, [np.nan * table()], state=state, on_fault="skip")[1] == [("fault", 3, "bad_input")]
    assert run(train_step, [np.nan * table()], state=state, on_fault="skip", first_step=9)[1][0][1] == 9
    with pytest.raises(ts.NumericsError, match="step 3"):
        ts.guard()(lambda moments, x: jnp.log(x))(state.opt_state, table())


def test_an_update_that_is_lost_to_rounding_is_found():
    _, ((kind, _, cause),) = run(train_step, BATCHES[:50], optax.adam(2e-4), "bfloat16")
    assert (kind, cause) == ("health", "update_lost")
    _, ((_, _, warning),) = run(train_step, BATCHES[:50], optax.adam(lambda _: 2e-4), "bfloat16")
    assert "warming up" in warning


def test_a_healthy_run_is_quiet_and_the_same_bit_for_bit():
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-2, 20, 60), b2=0.95)
    step = jax.jit(train_step.__wrapped__, donate_argnums=0)
    state, told = run(step, BATCHES, optimizer, on_fault="skip")
    plain = functools.reduce(lambda state, x: step(state, x)[0], BATCHES, run(step, [], optimizer)[0])
    assert not told and jax.tree.all(jax.tree.map(np.array_equal, state, plain))
