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
        guarded = ts.guard(on_fault="skip")(step)
        weights = guarded(put(good), put(good))
        assert guarded(weights, put(bad)) is None
        assert len(weights.sharding.device_set) == 2 and not weights.is_fully_replicated
        assert (np.asarray(guarded(weights, put(good))) == 1).all()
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
"""


def test_locate_guard_and_check_on_shards():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
