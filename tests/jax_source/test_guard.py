"""`ts.guard` on JAX steps."""

import functools
import itertools
import queue
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorsan as ts
from jax_source.programs import FAULTS, table
from tensorsan._guard.jax import claims
from tensorsan._guard.jax.snapshot import Snapshot, root, spelt


def loss_of(params, x):
    return jnp.sqrt(jnp.abs(x @ params["w"])).mean()


def plain_step(params, x):
    loss, gradients = jax.value_and_grad(loss_of)(params, x)
    return {"w": params["w"] - 0.01 * gradients["w"]}, loss


STEPS = {
    "jitted": jax.jit(plain_step),
    "donating": (donating := jax.jit(plain_step, donate_argnums=0)),
    "donating inside Python": lambda params, x: donating(params, x),
}
POISON = np.zeros((4, 4), np.float32)


def train(step, batches):
    params = {"w": jnp.array(table())}
    for batch in batches:
        if (result := step(params, batch)) is not None:
            params = result[0]
    return np.asarray(params["w"])


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("place", [0, 2])
def test_a_run_that_skips_a_batch_is_that_of_one_that_never_saw_it(kind, place, caplog):
    batches = [table(seed) for seed in range(1, 5)]
    guarded = train(ts.guard(on_fault="skip")(STEPS[kind]), [*batches[:place], POISON, *batches[place:]])
    assert guarded.tobytes() == train(STEPS[kind], batches).tobytes()
    (record,) = (record for record in caplog.records if hasattr(record, "report"))
    (finding,) = record.report.findings
    assert (finding.cause, finding.origin.step) == ("singular_derivative", place)


def test_donation_holds_on_a_healthy_step_and_is_undone_on_a_fault():
    step, first = ts.guard()(donating), {"w": jnp.array(table())}
    second, _ = step(first, table(1))
    expected = second["w"].copy()
    with pytest.raises(ts.NumericsError, match=r"NaN in result\[0\]\['w'\]"):
        step(second, POISON)
    assert first["w"].is_deleted()
    np.testing.assert_array_equal(second["w"], expected)


def test_a_donated_array_that_is_handed_back_stays_alive():
    step, state = ts.guard()(jax.jit(lambda state: (state[0], state[1] + 1), donate_argnums=0)), (jnp.ones(2), 0.0)
    assert step(step(state))[0].tolist() == [1, 1]


def test_a_result_is_checked_although_it_held_integers_before():
    step = ts.guard()(jax.jit(lambda x: x // x))
    step(jnp.zeros(2, int))
    with pytest.raises(ts.NumericsError):
        step(jnp.zeros(2))


def test_a_donated_key_comes_back_too():
    step = jax.jit(lambda key, x: (jax.random.fold_in(key, 1), jnp.log(x)), donate_argnums=0)
    assert ts.guard(on_fault="skip")(step)(key := jax.random.key(3), table()) is None
    assert jax.random.key_data(key).tolist() == [0, 3]


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: lambda *args: step(*args)])
def test_state_that_starts_as_python_and_numpy_values_comes_back_too(wrap):
    step = jax.jit(lambda state, x: (state[0] + 1, state[1] + jnp.log(x)), donate_argnums=0)
    guarded, state = ts.guard(on_fault="skip")(wrap(step)), (0, table())
    for x in (1.0, 1.0, -1.0, 1.0):
        state = guarded(state, x) or state
    assert (int(state[0]), np.asarray(state[1]).tolist()) == (3, table().tolist())


def test_a_step_whose_argument_is_gone_is_not_skipped(tmp_path):
    def step(params, x):
        return (STEPS["jitted"] if x.any() else donating)(params, x)

    with pytest.raises(ts.NumericsError, match="no copy"):
        train(ts.guard(on_fault="skip", dump=tmp_path)(step), [table(1), POISON])
    assert list(np.load(tmp_path / "step-000001/arguments.npz")) == ["x"]


@pytest.mark.parametrize("slots", [("params",), ("__dict__",)])
def test_state_in_an_attribute_is_checked_and_put_back(slots, caplog):
    class Trainer:
        __slots__ = slots

        @ts.guard(on_fault="skip")
        def step(self, x):
            self.params, loss = STEPS["jitted"](self.params, x)
            return loss

    trainer = Trainer()
    trainer.params = {"w": jnp.asarray(table())}
    trainer.step(jnp.asarray(table(1)))
    before = trainer.params
    assert trainer.step(jnp.asarray(POISON)) is None
    assert trainer.params is before
    assert "NaN in self.params['w']" in caplog.text


def test_a_nan_that_a_step_only_logs_is_told_once(caplog):
    metrics = []

    @ts.guard()
    def step(x):
        metrics.append(x.sum() / x.max())
        return x

    for value, told in ((1.0, 0), (0.0, 1), (0.0, 1)):
        assert step(jnp.full(2, value)) is not None
        assert caplog.text.count("it has put a NaN in metrics[1]") == caplog.text.count("put a NaN") == told


def test_an_attribute_s_own_container_is_checked_and_put_back_with_the_list_that_grew():
    @ts.guard(on_fault="skip")
    def step(trainer, x):
        updated, loss = STEPS["jitted"](trainer.params, x)
        trainer.losses.append(loss)
        if trainer.trains:
            trainer.params.update(updated)
            return loss
        return updated

    trainer = types.SimpleNamespace(params={"w": jnp.asarray(table())}, losses=[], labels={1: 0, "a": 1}, trains=False)
    assert step(trainer, POISON) is None
    trainer.trains, params, weights = True, trainer.params, trainer.params["w"]
    assert step(trainer, POISON) is None
    assert trainer.params is params and params["w"] is weights and not trainer.losses
    assert trainer.losses == [step(trainer, table(1))]


def test_data_in_an_attribute_is_not_searched_and_state_of_any_size_is():
    loop, array = {}, jnp.ones(1)
    loop["self"] = loop
    data = {"rows": [[0] * 1000 for _ in range(100)], "records": [{"id": [n]} for n in range(500)]}
    trainer = types.SimpleNamespace(loop=loop, data=data, state={"layers": [-array]})
    snapshot = Snapshot({root("trainer"): trainer})
    assert list(snapshot.inert) == [id(data["records"])]
    assert claims([loop, trainer, array], {})
    trainer.state["layers"] = [*[None] * 20_000, array]
    (assignment,) = snapshot.assignments()
    assert list(map(spelt, assignment.arrays)) == ["trainer.state['layers'][20000]"]


def test_a_step_is_jax_s_by_an_attribute_and_not_by_a_batch_that_is_no_pytree():
    assert claims([types.SimpleNamespace(params=[jnp.ones(1)]), table()], {})
    assert not claims([types.SimpleNamespace(params=[table()]), {1: table(), "a": table()}], {})


def test_a_model_that_is_no_pytree_is_checked_however_it_holds_its_arrays():
    class Model:
        __slots__ = ("layers",)
        __call__ = None

        def __init__(self, w):
            self.layers = functools.reduce(lambda inner, _: [inner], range(40), w)

    with pytest.raises(ts.NumericsError, match=r"NaN in result\[0\].layers\[0\]"):
        ts.guard()(lambda x: (Model(jnp.log(x)), x.sum()))(jnp.asarray(table()))


def test_too_many_skips_in_a_row():
    with pytest.raises(ts.NumericsError, match="max_skips=1"):
        train(ts.guard(on_fault="skip", max_skips=1)(donating), [POISON, table(), POISON, POISON])


@pytest.mark.parametrize(
    "name", ["attention_over_left_padding", "hand_written_backward_of_softplus", "float16_adam_epsilon"]
)
def test_the_origins_are_those_of_locate(name):
    function, args = FAULTS[name].build()
    with pytest.raises(ts.NumericsError) as caught:
        ts.guard()(function)(*args)
    (finding,) = caught.value.report.findings
    assert (finding.origin.line, finding.cause) == (FAULTS[name].line, FAULTS[name].cause)


def test_deliberate_values_cost_one_replay_and_hide_no_accident():
    calls = []

    @ts.guard()
    def step(x):
        calls.append(x)
        return {"best": jnp.full((), jnp.inf), "large": jnp.full((4, 4), 3e38), "y": jnp.log(x)}

    for _ in range(3):
        step(jnp.abs(table()))
    assert len(calls) == 4
    with pytest.raises(ts.NumericsError, match="log"):
        step(jnp.asarray(table()))


def test_a_deliberate_nan_passes_with_one_warning(caplog):
    step = ts.guard()(jax.jit(lambda x: {"precision": jnp.where(x.min() > 0, 1.0, jnp.nan)}))
    assert np.isnan([step(table())["precision"] for _ in range(2)]).all()
    assert caplog.text.count("passes, though result['precision'] is not finite") == 1


def without_origin(step, scale=1.0):
    with pytest.raises(ts.NumericsError) as caught:
        ts.guard()(step)(jnp.asarray(scale * table()))
    (finding,) = caught.value.report.findings
    assert (finding.origin.line, finding.origin.tensor, finding.cause) == (None, "result", "unknown")
    return finding.explanation


def test_a_step_that_takes_its_batch_from_an_iterator_gets_no_origin():
    once, later = iter([table()]), itertools.chain([table()], itertools.repeat(np.abs(table())))
    assert "StopIteration" in without_origin(lambda x: jnp.log(next(once)))
    assert "second time" in without_origin(lambda x: jnp.log(next(later)))


def test_another_fault_in_the_replay_is_not_passed_off_as_the_origin():
    batches = itertools.chain([(table(), np.abs(table()))], itertools.repeat((np.abs(table()), -table())))

    def step(x):
        first, second = next(batches)
        return jnp.log(first) + jnp.sqrt(second)

    assert "second time" in without_origin(step)


def test_a_step_that_fails_only_when_compiled():
    # XLA fuses the product and the difference, so the product is not rounded and the difference is not 0.
    squares = np.square(1.1 * table())
    step = jax.jit(lambda x: jnp.sqrt(-jnp.abs(x * x - squares)))
    assert "Only the compiled step fails" in without_origin(step, scale=1.1)


def test_state_that_cannot_be_put_back_is_not_blamed_as_input():
    hidden = queue.SimpleQueue()
    hidden.put(-jnp.ones((4, 4)))

    def step(x):
        hidden.put(state := jnp.log(hidden.get()))
        return state

    assert "no argument" in without_origin(step)


def test_a_mutable_array_is_checked_and_put_back(caplog):
    def write(cell, x):
        cell[...] = jnp.log(x)

    cell = jax.new_ref(jnp.ones((4, 4)))
    closing = jax.jit(lambda x: write(cell, x))
    ts.guard(on_fault="skip")(jax.jit(write))(cell, table())
    assert "NaN in cell" in caplog.text and "domain_error" in caplog.text
    for step in closing, lambda x: closing(x):
        with pytest.raises(ts.NumericsError, match="NaN in cell"):
            ts.guard()(step)(jnp.asarray(table()))
    assert (cell[...] == 1).all()


def test_static_arguments_and_python_numbers_in_the_result():
    @functools.partial(jax.jit, static_argnames="op")
    def apply(x, op):
        return getattr(jnp, op)(x).sum()

    step = ts.guard()(lambda x, op: float(apply(x, op=op)))
    assert step(jnp.ones((4, 4)), "log") == 0
    with pytest.raises(ts.NumericsError, match="log"):
        step(jnp.asarray(table()), op="log")


def test_a_step_that_is_given_only_numpy_arrays_is_checked_beside_pytorch():
    import torch

    class Trainer:
        def step(self, x):
            self.y = jnp.log(x)
            return torch.ones(1)

    with pytest.raises(ts.NumericsError, match="domain_error"):
        ts.guard()(lambda x: jnp.log(x))(-np.ones(2))
    with pytest.raises(ts.NumericsError, match=r"NaN in self\.y"):
        ts.guard()(Trainer.step)(Trainer(), -np.ones(2))
    # This turns off the hook through which a compiled call is noticed.
    with jax.debug_nans(False):
        jnp.log(np.ones(2))
    for wrap in (lambda y: y, lambda y: types.SimpleNamespace(y=y), np.asarray, lambda y: float(y[0])):
        step = ts.guard(on_fault="skip")(lambda x, wrap=wrap: wrap(jnp.log(x)))
        assert step(np.ones(2)) is not None
        assert step(-np.ones(2)) is None
    with pytest.raises(ts.NumericsError) as caught:
        ts.guard()(lambda x: torch.from_numpy(x).log())(-np.ones(2))
    assert caught.value.report.findings[0].origin.op == "aten.log"


@pytest.mark.parametrize(
    "step",
    [
        lambda x: jnp.where(jnp.log(x) > 0, x, -jnp.inf),
        lambda x: jax.lax.cond(jnp.log(x).sum() < 9, lambda: 1.0, lambda: jnp.inf),
        lambda x: (jnp.isfinite(jnp.log(x)).all(), jnp.full((), jnp.inf)),
    ],
)
def test_a_handled_accident_stops_a_step_whose_result_is_not_finite(step):
    with pytest.raises(ts.NumericsError, match="domain_error"):
        ts.guard()(jax.jit(step))(table())


def test_a_guard_that_could_see_nothing_says_so():
    with pytest.raises(ts.TensorsanError, match="nothing to check"):
        ts.guard()(lambda x: None)(jnp.ones(1))
    with pytest.raises(ts.TensorsanError, match=r"above @jax\.jit"):
        jax.jit(ts.guard()(jnp.log))(jnp.ones(1))


@pytest.mark.parametrize(
    ("step", "is_blind"),
    [
        (lambda x: (jnp.log(x).argmax() == 0).mean(), True),
        (lambda x: (jnp.log(x).argmax(), jnp.log(x).max()), False),
        (lambda x: (x > 0).argmax(), False),
    ],
)
def test_step_that_returns_only_choices_is_warned_of_once(step, is_blind, caplog):
    guarded = ts.guard()(jax.jit(step))
    for size in (2, 3):
        guarded(jnp.ones(size))
    assert caplog.text.count("cannot see a NaN in the scores") == is_blind
