"""Optax and Flax."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax._src import tree_util

import tensorsan as ts
from jax_source.programs import table


class PytreeTypes:
    def __contains__(self, kind):
        return jax.tree_util.is_tree_node(kind)


# Flax 0.12.12 imports a private table that JAX 0.12.2 no longer has. It only asks the table which types are pytrees.
with pytest.MonkeyPatch.context() as patch:
    if not hasattr(tree_util, "_registry"):
        patch.setattr(tree_util, "_registry", PytreeTypes(), raising=False)
    nnx = importlib.import_module("flax.nnx")


ADAM = optax.adam(1e-2)


class Head(linen.Module):
    @linen.compact
    def __call__(self, x):
        return jnp.sqrt(jnp.abs(x @ self.param("kernel", lambda key: table(1))))


class Model(linen.Module):
    @linen.compact
    def __call__(self, x):
        return Head(name="head")(x)


def stepper(optimizer):
    @jax.jit
    def step(params, state, x):
        updates, state = optimizer.update(jax.grad(lambda p: Model().apply(p, x).mean())(params), state, params)
        return optax.apply_updates(params, updates), state

    return step


def test_linen_names_the_module():
    params, optimizer = {"params": {"head": {"kernel": table(1)}}}, optax.adamw(1e-3)
    step, state = stepper(optimizer), optimizer.init(params)
    assert ts.locate(step, (params, state, table())).verdict == "clean"
    (finding,) = ts.locate(step, (params, state, 0 * table())).findings
    assert (finding.origin.module, finding.origin.phase) == ("Model.head", "backward")


def test_a_birth_in_optax_is_the_optimizers():
    optimizer, weights = optax.adam(1e-3, eps=0.0), table()
    (finding,) = ts.locate(jax.jit(optimizer.update), (0 * weights, optimizer.init(weights))).findings
    assert (finding.cause, finding.origin.phase) == ("division_by_zero", "optimizer")


class Layer(nnx.Module):
    def __init__(self):
        self.kernel = nnx.Param(jnp.asarray(table(1)))


@nnx.jit
def nnx_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: jnp.sqrt(jnp.abs(x @ model.kernel[...])).mean())(model)
    optimizer.update(model, gradients)
    return loss


def test_nnx_updates_in_place(caplog):
    model = Layer()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    assert ts.locate(nnx_step, (model, optimizer, table())).verdict == "clean"
    guarded = ts.guard(on_fault="skip")(nnx_step)
    guarded(model, optimizer, table())
    assert optimizer.step[...] == 2
    assert guarded(model, optimizer, 0 * table()) is None
    (record,) = caplog.records
    assert (record.report.findings[0].cause, record.report.findings[0].origin.step) == ("singular_derivative", 2)
    assert optimizer.step[...] == 2


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_an_nnx_run_that_skips_a_fault_and_a_spike_is_that_of_one_that_never_saw_them(donated):
    @functools.partial(nnx.jit, donate_argnums=donated)
    def step(model, optimizer, x, y):
        loss, gradients = nnx.value_and_grad(lambda m: ((m.dropout(m.norm(m.linear(x))) - y) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    def train(step, batches):
        model = Network()
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        for batch in batches:
            step(model, optimizer, *batch)
        leaves = jax.tree.leaves((model, optimizer))
        return [np.asarray(jax.random.key_data(x) if "key" in str(x.dtype) else x).tobytes() for x in leaves]

    events, batches = [], [(table(seed), table(seed + 1)) for seed in range(50)]
    nan, spike = (table(), np.nan * table()), (table(), 1e3 * table())
    guarded = ts.guard(on_fault="skip", callback=events.append)(step)
    assert train(guarded, [nan, *batches[:45], nan, spike, *batches[45:]]) == train(step, batches)
    told = [(event.kind, event.step) for event in events if event.report]
    assert told == [("fault", 0), ("fault", 46), ("spike", 47)]
    assert any("update_lost" in event.figures for event in events)


def test_nnx_modules_in_a_trainer_s_attributes():
    class Trainer:
        def __init__(self):
            self.model = Layer()
            self.optimizer = nnx.Optimizer(self.model, optax.sgd(0.1), wrt=nnx.Param)

        @ts.guard()
        def step(self, x):
            return nnx_step(self.model, self.optimizer, x)

    (trainer := Trainer()).step(table())
    with pytest.raises(ts.NumericsError, match=r"(?s)NaN in self.model.*singular_derivative"):
        trainer.step(0 * table())
    assert trainer.optimizer.step[...] == 1
