"""The cost of guarding a jitted JAX training step, with spikes and health on, beside the plain step, interleaved.

python benchmarks/jax_guard.py             # sizes for a CPU
python benchmarks/jax_guard.py --large     # sizes for a GPU
python benchmarks/jax_guard.py --others    # also JAX's own checks, and ts.locate, which take minutes to compile
"""

import collections
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import recording
from jax.experimental import checkify

import tensorsan as ts
from tensorsan._guard.jax import step_check

# layers, width, sequences, length
SIZES = {"tiny": (2, 32, 1, 4), "small": (2, 64, 8, 32), "medium": (2, 256, 8, 128)}
LARGE_SIZES = {"medium": (2, 256, 8, 128), "large": (2, 1024, 16, 1024)}
VOCABULARY = 1024
FIRST_STEPS = 8
"""The guard samples each of its first few updates, and later only one in dozens."""

State = collections.namedtuple("State", "params mu nu")


def initial_state(layers, width):
    """On the host, so that nothing is compiled for it."""
    random = np.random.default_rng(0)
    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    blocks = [{n: 0.02 * random.standard_normal(shape, "f") for n, shape in shapes.items()} for _ in range(layers)]
    params = {"embedding": 0.02 * random.standard_normal((VOCABULARY, width), "f"), "blocks": blocks}
    return State(params, jax.tree.map(np.zeros_like, params), jax.tree.map(np.zeros_like, params))


def loss_of(params, tokens):
    x = params["embedding"][tokens]
    causal = jnp.tril(jnp.ones((tokens.shape[1],) * 2, bool))
    for block in params["blocks"]:
        q, k, v = jnp.split((jax.nn.standardize(x) @ block["qkv"]).reshape(*tokens.shape, -1, 96), 3, axis=-1)
        scores = jnp.where(causal, jnp.einsum("bqhd,bkhd->bhqk", q, k) / 32**0.5, -jnp.inf)
        x += jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    log_probabilities = jax.nn.log_softmax(x[:, :-1] @ params["embedding"].T)
    return -(log_probabilities * jax.nn.one_hot(tokens[:, 1:], VOCABULARY)).sum(axis=-1).mean()


def step(state, tokens):
    loss, gradients = jax.value_and_grad(loss_of)(state.params, tokens)
    mu = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.mu, gradients)
    nu = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, state.nu, gradients)
    params = jax.tree.map(lambda p, m, s: p - 1e-4 * m / (jnp.sqrt(s) + 1e-8), state.params, mu, nu)
    return State(params, mu, nu), loss


PLAIN, DONATING = jax.jit(step), jax.jit(step, donate_argnums=0)


def reading_the_loss(state, tokens):
    """No guard that raises at the bad call can cost less than this wait."""
    result = PLAIN(state, tokens)
    float(result[1])
    return result


def contenders(events):
    return {
        "plain": PLAIN,
        "float(loss) at each step": reading_the_loss,
        "ts.guard": ts.guard(callback=events.append)(PLAIN),
        "plain, donating": DONATING,
        "ts.guard, donating": ts.guard()(DONATING),
        "ts.guard around Python": ts.guard()(lambda state, tokens: PLAIN(state, tokens)),
    }


def other_checks():
    all_finite = jax.jit(lambda tree: jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all())
    checkified = jax.jit(checkify.checkify(step, checkify.nan_checks))
    debugged = jax.jit(lambda state, tokens: step(state, tokens))

    def by_hand(state, tokens):
        result = PLAIN(state, tokens)
        assert all_finite(result)
        return result

    def with_debug_nans(state, tokens):
        with jax.debug_nans(True):
            return debugged(state, tokens)

    def with_checkify(state, tokens):
        error, result = checkified(state, tokens)
        error.throw()
        return result

    return {
        "ts.check under jit": jax.jit(lambda state, tokens: ts.check(step(state, tokens))),
        "isfinite by hand": by_hand,
        "jax_debug_nans": with_debug_nans,
        "checkify": with_checkify,
    }


def timed(run, state, tokens, steps, clock):
    """The seconds for each step, and the last state."""
    start = clock()
    for _ in range(steps):
        state, _ = run(state, tokens)
    jax.block_until_ready(state)
    return (clock() - start) / steps, state


def breakdown(guarded, state, tokens, steps):
    """Where the host spends a guarded step. The device is idle from the answer until the next step reaches it."""
    marks, queue, now = [], step_check.queue, time.perf_counter

    def marking(*args):
        marks[-1].append(now())
        wait = queue(*args)
        marks[-1].append(now())
        return lambda: (marks[-1].append(now()), wait(), marks[-1].append(now()))[1]

    step_check.queue = marking
    for _ in range(steps):
        marks.append([now()])
        result = guarded(state, tokens)
        marks[-1].append(now())
        state, _ = result
        marks[-1].append(now())
    step_check.queue = queue
    parts = (
        "the step's dispatch, and Python around it",
        "the check's dispatch",
        "Python before the wait",
        "the wait",
        "Python after the wait",
        "freeing the old state",
    )
    rows = dict(zip(parts, np.median(np.diff(marks), axis=0), strict=True))
    leaves, alone = jax.tree.leaves(state), []
    for _ in range(steps):
        start = now()
        result = PLAIN(state, tokens)
        dispatched = now()
        jax.block_until_ready(result[1])
        done = now()
        float(result[1])
        read = now()
        queue(leaves, [], None)()
        checked = now()
        loss = PLAIN(state, tokens)[1]
        while not loss.is_ready():
            pass
        alone.append(np.diff([start, dispatched, done, read, checked, now()]))
    parts = "the step's dispatch", "the wait for it", "reading its loss", "a check, from dispatch to answer"
    parts += ("the step and a wait that spins",)
    return rows | {f"alone: {part}": seconds for part, seconds in zip(parts, np.median(alone, axis=0), strict=True)}


def measure(name, size, options, recorder):
    layers, width, sequences, length = size
    clock, events = time.process_time if options.cpu_time else time.perf_counter, []
    initial = initial_state(layers, width)
    tokens = jax.device_put(np.random.default_rng(1).integers(VOCABULARY, size=(sequences, length), dtype="i"))
    guards, others = contenders(events), other_checks() if options.others else {}
    runs = guards | others
    # Each goes on from its own state, since a run that started over would look like a spike.
    states = {label: timed(run, jax.device_put(initial), tokens, FIRST_STEPS, clock)[1] for label, run in runs.items()}
    same = {
        label: jax.tree.all(jax.tree.map(np.array_equal, state, states[base_of(label)]))
        for label, state in states.items()
    }
    again = timed(PLAIN, jax.device_put(initial), tokens, FIRST_STEPS, clock)
    repeats = jax.tree.all(jax.tree.map(np.array_equal, again[1], states["plain"]))
    steps, times = max(3, round(0.1 / again[0])), collections.defaultdict(list)
    for _ in range(options.rounds):
        for label, run in runs.items():
            seconds, states[label] = timed(run, states[label], tokens, steps, clock)
            times[label].append(seconds)
    ts.flush()
    mebibytes = sum(leaf.nbytes for leaf in jax.tree.leaves(initial)) / 2**20
    print(f"\n{name}: {layers} layers of width {width}, {sequences}x{length} tokens, {mebibytes:.0f} MiB of state")
    print(f"  {len(events)} samples of health, {sum(bool(event.report) for event in events)} reports")
    other_bits = ", ".join(label for label in times if not same[label]) or "none"
    print(f"  other bits than the plain step: {other_bits}" if repeats else "  the plain step does not repeat its bits")

    def against_plain(label, compare):
        return np.median(compare(times[label], times[base_of(label)]))

    def ratios(labels):
        return {label: f"{against_plain(label, np.divide):.2f}" for label in labels if not label.startswith("plain")}

    row = {
        "model": f"width {width:,}, {sequences}x{length} tokens",
        "plain": recording.milliseconds(statistics.median(times["plain"])),
    }
    added = {"ts.guard adds": f"{1000 * against_plain('ts.guard', np.subtract):.2f} ms"}
    recorder.row(f"guard-{jax.default_backend()}", row | ratios(guards) | added)
    for part, seconds in breakdown(runs["ts.guard"], states["ts.guard"], tokens, max(steps, 10)).items():
        print(f"    {part:44}{1000 * seconds:8.3f} ms")
    if others:
        row |= ratios(others)
        for label in ("ts.locate, first call", "ts.locate, again"):
            start = clock()
            assert ts.locate(PLAIN, (states["plain"], tokens)).verdict == "clean"
            row[label] = f"{clock() - start:.2f} s"
        recorder.row(f"others-{jax.default_backend()}", row)


def base_of(label):
    return "plain, donating" if "donating" in label else "plain"


if __name__ == "__main__":
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--others", action="store_true")
    parser.add_argument("--only", choices=[*SIZES, "large"], help="one of the sizes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a machine that is busy")
    options = parser.parse_args()
    recorder = recording.Recorder(__file__, options.results, recording.jax_device(), "jax")
    sizes = LARGE_SIZES if options.large else SIZES
    for name, size in ({options.only: (SIZES | LARGE_SIZES)[options.only]} if options.only else sizes).items():
        measure(name, size, options, recorder)
