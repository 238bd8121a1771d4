"""Arrays that are sharded over several devices, which JAX must be told of before it starts."""

import os
import subprocess
import sys

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np, tensorsan as ts
from jax.sharding import AxisType

good = np.ones((4, 4), np.float32)
bad = good.copy()
bad[3, 1] = -1
for kind in (AxisType.Auto, AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=(kind,))):
        put = lambda x: jax.device_put(x, jax.P("data"))
        step = jax.jit(lambda w, x: ts.check(w) + jnp.log(x), donate_argnums=0)
        (finding,) = ts.locate(step, (put(good), put(bad))).findings
        assert (finding.origin.op, finding.values.first_bad) == ("log", (3, 1)), finding
        partly = lambda x, keep: jnp.where(keep, jnp.log(x), -jnp.inf)
        assert ts.locate(partly, (put(bad), put(bad > 0))).verdict == "clean"
        (finding,) = ts.locate(partly, (put(bad), put(bad < 0))).findings
        assert finding.origin.op == "log", finding
        nearest = lambda x, own: jnp.where(own, jnp.inf, jnp.exp(x * 99)).argmin(1)
        assert ts.locate(nearest, (put(good), put(bad < 0))).findings[0].origin.op == "exp"
        guarded = ts.guard(on_fault="skip")(step)
        weights = guarded(put(good), put(good))
        assert guarded(weights, put(bad)) is None
        assert len(weights.sharding.device_set) == 2 and not weights.is_fully_replicated
        assert (np.asarray(guarded(weights, put(good))) == 1).all()
        def adam(state, x):
            loss, g = jax.value_and_grad(lambda w: (w * jnp.log(x + 1)).sum())(state["params"])
            mu, nu = 0.9 * state["mu"] + 0.1 * g, 0.99 * state["nu"] + 0.01 * g * g
            return {"params": state["params"] - mu, "mu": mu, "nu": nu}, loss
        events, state = [], {name: put(good) for name in ("params", "mu", "nu")}
        ts.guard(callback=events.append)(jax.jit(adam))(state, put(good))
        assert [(event.kind, event.report) for event in events] == [("health", None)], events
first, second = (jax.device_put(x, device) for x, device in zip((good, bad), jax.devices()))
assert ts.guard(on_fault="skip")(lambda a, b: (a + 1, jnp.log(b)))(first, second) is None
(finding,) = ts.locate(jax.pmap(jnp.log), (bad[2:],)).findings
assert finding.cause == "unseen_kernel", finding
try:
    ts.guard()(jax.pmap(jnp.log))(bad[2:])
except ts.NumericsError as error:
    assert error.report.findings[0].cause == "unseen_kernel", error
else:
    raise AssertionError("not caught")
ts.flush()

add = lambda total, row: (total + jnp.log(row).argmax(), None)
choose = lambda x: jax.lax.scan(add, (x[:1, 0] * 0).astype(int), x)[0]
for kind in (AxisType.Auto, AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=(kind,))):
        mapped = jax.shard_map(choose, in_specs=jax.P("data"), out_specs=jax.P("data"))
        best = lambda x: jnp.log(x / jnp.linalg.norm(x)).argmax(1)
        if kind is AxisType.Explicit:
            best = jax.sharding.auto_axes(best, out_sharding=jax.P("data"))
        for function, verdict in (best, "findings"), (mapped, "incomplete"):
            for x, expected in (good, "clean"), (bad, verdict):
                with ts.trace(on_fault="record") as trace:
                    chosen = jax.jit(function)(put(x)).tolist()
                assert (trace.report.verdict, chosen) == (expected, jax.jit(function)(put(x)).tolist()), trace.report
"""

REPLICAS = """
import jax, jax.numpy as jnp, numpy as np, pytest, tensorsan as ts
from jax.sharding import AxisType

mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
def per_device(function, out_specs):
    specs = {"in_specs": jax.P("data", "model"), "out_specs": out_specs}
    return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=False, **specs))

good = np.ones((2, 4), np.float32)
for out_specs, size in (jax.P(), 2), (jax.P(None, "model"), 4):
    step = per_device(jnp.log, out_specs)
    assert ts.census(step(good)) == ts.census(np.asarray(step(good)))
    ts.check(ts.guard()(step)(good))
    for device, (row, column) in enumerate([(0, 1), (0, 3), (1, 1), (1, 3)]):
        bad = good.copy()
        bad[row, column] = -1
        result = step(bad)
        census = ts.census(result)
        assert (census.size, census.nan, census.first_bad) == (size, 1, (0, column % size)), census
        shown = not np.isfinite(np.asarray(result)).all()
        replica = "" if shown else f"replica on {mesh.devices.flat[device]}"
        assert "1 NaN" in ts.describe(result) and replica in ts.describe(result)
        with pytest.raises(ts.NumericsError, match=f"{replica}.*1 NaN in {size} values"):
            ts.check(result)
        ts.check(result, defer=True)
        with pytest.raises(ts.NumericsError, match=f"1 NaN in {size} values"):
            ts.flush()
        assert ts.guard(on_fault="skip")(step)(bad) is None
    assert ts.locate(step, (bad,)).findings[0].cause == "unseen_kernel"

# A mask in the replica that JAX shows does not hide a NaN in another.
masked = per_device(jnp.log, jax.P())(np.float32([[0, 0, 1, 1], [1, 1, 1, -1]]))
assert (ts.census(masked).nan, ts.census(masked).neginf) == (1, 0)
copy = per_device(lambda x: x, jax.P())
(finding,) = ts.locate(jnp.log, (copy(bad),)).findings
assert finding.origin.op == "log" and "replicas differ" in finding.evidence, finding
assert ts.census(ts.blas.vector(copy(good), 2)).size == 2
"""


def run(program, devices):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_locate_guard_and_check_on_shards():
    run(PROGRAM, 2)


def test_a_nan_in_any_replica_is_found_and_counted_once():
    run(REPLICAS, 4)
