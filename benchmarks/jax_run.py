"""What `tensorsan run` costs a healthy jitted training step of JAX's, and whether it changes a bit of the result.

    python benchmarks/jax_run.py [--batch N] [--rounds N] [--probes]

A plain process and a watched one take turns, so that both meet the same load. The step trains a residual MLP with
Adam and donates its state. Its size depends on the device, for a step of a little over 10 ms. With `--probes` it
also takes an `argmax`, tests its gradients and corrects Adam's bias, so that `run` probes more than its norms.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import recording

STEPS = 20
CASES = {"the loss is read every 20 steps": "rarely", "the loss is read after each step": "always"}


def work(batch, probes):
    """Answers each line of its input with the seconds that a step takes."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    on_cpu = jax.default_backend() == "cpu"
    layers, width, dtype = (6, 128, jnp.float32) if on_cpu else (12, 1024, jnp.bfloat16)
    batch = batch or (128 if on_cpu else 8192)

    def loss_of(params, x):
        h = x
        for layer in params:
            layer = jax.tree.map(lambda weight: weight.astype(dtype), layer)
            normal = h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-5) * layer["gain"]
            h += jax.nn.relu(normal @ layer["up"] + layer["bias"]) @ layer["down"]
        accuracy = (h.argmax(-1) == 0).mean() if probes else None
        return ((h[:, 1:] - x[:, :-1]).astype(jnp.float32) ** 2).mean(), accuracy

    def train(state, x):
        params, mean, square, count = state
        (loss, accuracy), grads = jax.value_and_grad(loss_of, has_aux=True)(params, x)
        finite = jnp.stack([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all() if probes else None
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
        square = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, square, grads)
        corrected = jax.tree.map(lambda v: v / (1 - 0.99**count), square) if probes else square
        params = jax.tree.map(lambda p, m, v: p - 1e-5 * m / (v**0.5 + 1e-8), params, mean, corrected)
        return (params, mean, square, count + 1 if probes else None), loss, accuracy, finite

    step, random = jax.jit(train, donate_argnums=0), np.random.default_rng(0)
    shapes = {"gain": (width,), "up": (width, 4 * width), "bias": (4 * width,), "down": (4 * width, width)}
    layer = {name: 0.02 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    zeros = jax.tree.map(np.zeros_like, layer)
    state = jax.tree.map(
        lambda array: jax.device_put(array.copy()), tuple([each] * layers for each in (layer, zeros, zeros))
    )
    state += (jnp.ones((), int) if probes else None,)
    x = jax.device_put(random.standard_normal((batch, width), np.float32).astype(dtype))
    for _ in range(3):
        state, loss, *_ = step(state, x)
    leaves = jax.tree.leaves(jax.block_until_ready(state))
    model = (
        f"{sum(each.size for each in leaves) / 3e6:.1f}M weights, {len(leaves) + 1 + 2 * probes} results, batch {batch}"
    )
    model += ", with probes" * probes
    print(json.dumps([jax.default_backend(), recording.jax_device(), model]), flush=True)
    del leaves
    for line in sys.stdin:
        began, used = time.perf_counter(), time.process_time()
        for _ in range(STEPS):
            state, loss, *_ = step(state, x)
            if line.strip() == "always":
                float(loss)
        bits = float(loss).hex()
        print(
            json.dumps([(time.perf_counter() - began) / STEPS, (time.process_time() - used) / STEPS, bits]), flush=True
        )


def start(*command):
    # Both processes share one device. Left to tune their kernels, they could pick different ones.
    flags = f"--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}"
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": flags}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def ask(worker, case):
    print(case, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def main():
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--batch", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--probes", action="store_true")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.batch, options.probes)
    script = __file__, "--worker", "--batch", str(options.batch), *["--probes"] * options.probes
    workers = start(sys.executable, *script), start(sys.executable, "-m", "tensorsan", "run", "--strict", *script)
    backend, hardware, model = [json.loads(worker.stdout.readline()) for worker in workers].pop()
    recorder = recording.Recorder(__file__, options.results, hardware, "jax")
    for name, case in CASES.items():
        rounds = [[ask(worker, case) for worker in workers] for _ in range(options.rounds)]
        plain, watched = (1e3 * statistics.median(turn[side][0] for turn in rounds) for side in (0, 1))
        wall, cpu = (statistics.median(b[at] / a[at] for a, b in rounds) for at in (0, 1))
        same = "yes" if all(a[2] == b[2] for a, b in rounds) else "no"
        row = {"model": model, "case": name, "plain": f"{plain:.2f} ms", "under `run`": f"{watched:.2f} ms"}
        row |= {"ratio": f"{wall:.2f}", "ratio of CPU time": f"{cpu:.2f}", "same loss": same}
        recorder.row(f"step-{backend}", row, keys=2)
    for worker in workers:
        worker.stdin.close()
    return max(worker.wait() for worker in workers)


if __name__ == "__main__":
    sys.exit(main())
