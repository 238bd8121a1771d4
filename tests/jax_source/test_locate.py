"""What `ts.locate` sees of a JAX call, what it owns up to, and how it picks the source."""

import dataclasses
import subprocess
import sys
import tracemalloc
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorsan as ts
from jax_source.programs import CAUSAL, table


def finding_of(*call, **options):
    (finding,) = ts.locate(*call, **options).findings
    return finding


def source_of(finding):
    return next(frame.source for frame in reversed(finding.stack) if frame.user)


@dataclasses.dataclass
class Output:
    y: object


class Plain:
    def __init__(self, y):
        self.y = y


@pytest.mark.parametrize(
    "wrap", [Output, Plain, lambda y: types.SimpleNamespace(y=y), np.asarray, lambda y: y.tolist()]
)
def test_any_result_is_looked_into(wrap):
    assert finding_of(lambda: wrap(jnp.log(table()))).origin.op == "log"


def test_python_may_branch_on_values_and_runs_once():
    calls = []

    def program(x):
        calls.append(float(x.sum()))
        return jnp.sqrt(x) if x.min() < 0 else x

    assert finding_of(program, (jnp.asarray(table()),)).origin.op == "sqrt"
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("use", "kind"),
    [
        (lambda y: print(y), "read"),
        (lambda y: jax.debug.print("{}", y), "read"),
        (lambda y: y.argmax(), "choice"),
        (lambda y: y.astype(int), "cast"),
        (ts.check, "check"),
        (jax.jit(lambda y: ts.check(y).shape), "check"),
    ],
)
def test_symptoms(use, kind):
    finding = finding_of(lambda: use(jnp.log(table())))
    assert (finding.symptom.kind, finding.origin.op) == (kind, "log")


def test_a_check_under_jit_refuses_a_mask_too():
    report = ts.locate(jax.jit(lambda x: ts.check(jnp.where(CAUSAL, x, -jnp.inf))), (table(),))
    assert report.findings[0].symptom.kind == "check"
    ts.flush()


@pytest.mark.parametrize(("function", "number"), [(jnp.log, 0.0), (jax.grad(jnp.sqrt), 0.0), (jnp.exp, np.nan)])
def test_a_number_as_an_argument_is_data(function, number):
    assert ts.locate(function, (number,)).findings


def test_a_derivative_of_lax_and_in_forward_mode():
    def tangent(x):
        return jax.jvp(lambda x: jax.lax.sqrt(x), (x,), (x,))[1]

    finding = finding_of(tangent, (jnp.asarray(CAUSAL, float),))
    assert (finding.cause, finding.origin.op) == ("singular_derivative", "sqrt")


def test_a_gradient_through_a_scan_is_blamed_on_its_own_iteration():
    def loss(x):
        def cell(total, row):
            first = jnp.where(row > 0, jnp.log(jax.lax.stop_gradient(row)), 0.0)
            second = jnp.sqrt(jnp.abs(row))
            return total + first + second, None

        return jax.lax.scan(cell, jnp.zeros(4), x)[0].sum()

    x = table()
    x[2, 1] = 0
    finding = finding_of(jax.jit(jax.grad(loss)), (x,))
    assert (finding.cause, source_of(finding)) == ("singular_derivative", "second = jnp.sqrt(jnp.abs(row))")
    assert finding.evidence == "0.5 / 0 at [1], in iteration 2 of the loop"
    assert [frame.function for frame in finding.stack[-3:]] == ["finding_of", "loss", "cell"]


def test_equal_eigenvalues():
    finding = finding_of(jax.grad(lambda x: jnp.linalg.eigh(x)[1].sum()), (np.eye(4, dtype=np.float32),))
    assert (finding.cause, finding.origin.op) == ("singular_derivative", "eigh")


def test_a_nan_that_ends_an_iterative_solver_s_loop_is_not_called_clean():
    def solve(x):
        diagonal = jnp.log(x)
        return jax.scipy.sparse.linalg.cg(lambda v: diagonal * v, x)[0]

    assert not solve(table()).any()
    (part,) = ts.locate(solve, (table(),)).unchecked
    assert part.why.startswith("a NaN went in and none came out")
    assert ts.locate(solve, (2 + abs(table()),)).verdict == "clean"


def test_an_argument_that_is_only_returned_is_no_unseen_kernel_s():
    assert not ts.locate(lambda labels: labels, (jnp.array([jnp.nan]),)).findings


def test_a_discarded_division():
    def loss(x):
        return jnp.where(CAUSAL, 1 / (x * CAUSAL), 0.0).sum()

    assert finding_of(jax.jit(jax.grad(loss)), (table(),)).cause == "discarded_branch"


def test_a_selection_is_blamed_on_what_it_took():
    def program(x):
        dropped = jnp.sqrt(x)
        kept = jnp.log(x)
        return jnp.where(x > 0, dropped, kept)

    assert source_of(finding_of(jax.jit(program), (table(),))) == "kept = jnp.log(x)"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "float8_e8m0fnu", "complex64"])
@pytest.mark.parametrize(
    ("taken", "blamed"),
    [
        (True, ["first"]),
        (False, ["second"]),
        ([True, True], ["first"]),
        ([False, False], ["second"]),
        ([False, True], []),
    ],
)
def test_a_selection_passes_on_only_the_input_that_it_took(dtype, taken, blamed):
    def choose(which, first, second):
        return jnp.square(jax.lax.select(which, first, second))

    first, second = (jnp.asarray(values, dtype) for values in ([np.nan, 1], [1, np.nan]))
    with jax.numpy_dtype_promotion("strict"):
        report = ts.locate(choose, (jnp.asarray(taken), first, second))
    assert [finding.origin.tensor for finding in report.findings] == blamed


def test_masked_scores_are_not_copied_to_numpy():
    attend = jax.jit(lambda scores: jax.nn.softmax(jnp.where(jnp.tri(1024, dtype=bool), scores, -jnp.inf)))
    scores = jnp.ones((4, 1024, 1024))
    ts.locate(attend, (scores,))
    tracemalloc.start()
    try:
        assert ts.locate(attend, (scores,)).verdict == "clean"
        assert tracemalloc.get_traced_memory()[1] < scores.nbytes / 8
    finally:
        tracemalloc.stop()


def test_a_median_is_not_the_origin_of_the_nan_that_it_finds():
    assert finding_of(lambda x: jnp.median(jnp.log(x)), (table(),)).origin.op == "log"


def test_a_mutable_array_keeps_the_origin():
    @jax.jit
    def program(x):
        cell = jax.new_ref(x)
        cell[...] = jnp.log(x)
        return cell[...]

    assert finding_of(program, (table(),)).origin.op == "log"


def test_what_the_call_leaves_behind():
    state, elsewhere = {}, []
    assert finding_of(lambda state: state.update(y=jnp.log(table())), (state,)).symptom.what == "NaN in state['y']"
    assert finding_of(lambda: elsewhere.append(jax.grad(jnp.sqrt)(-1.0))).symptom.kind == "state"


def test_a_bad_argument_is_named():
    params = {"first": jnp.asarray(table()), "second": jnp.full((4, 4), jnp.nan), "third": jnp.full((4, 4), jnp.nan)}
    finding = finding_of(jax.jit(lambda params, x: x @ params["third"]), (params, table()))
    assert (finding.cause, finding.origin.tensor) == ("bad_input", "params['third']")
    finding = finding_of(jax.jit(lambda x: x @ params["third"]), (table(),))
    assert (finding.cause, finding.origin.tensor) == ("bad_input", "params['third']")


def test_a_weight_is_what_a_model_holds_or_a_gradient_updates_whatever_its_name():
    class Layer(Plain):
        def __call__(self, x):
            return x @ self.y

    def step(batch, weights):
        return batch - 0.1 * jax.grad(lambda batch: jnp.square(weights @ batch).sum())(batch)

    good, bad = jnp.asarray(table()), jnp.full((4, 4), jnp.nan)
    for target, args, cause, name in [
        (Layer(bad).__call__, (good,), "bad_weight", "model.y"),
        (lambda a, b: a(b), (Layer(bad), good), "bad_weight", "a.y"),
        (lambda a, b: b @ a["params"], ({"params": bad}, good), "bad_weight", "a['params']"),
        (step, (bad, good), "bad_weight", "batch"),
        (step, (good, bad), "bad_input", "weights"),
    ]:
        finding = finding_of(target, args)
        assert (finding.cause, finding.origin.tensor) == (cause, name)


def test_a_gradient_is_blamed_on_a_forward_pass_that_failed_too():
    finding = finding_of(jax.jit(jax.grad(lambda x: jnp.where(CAUSAL, x, 0).sum() / 0.0)), (table(),))
    assert (finding.cause, finding.origin.phase) == ("division_by_zero", "forward")
    finding = finding_of(jax.grad(lambda x: (1 / x).sum()), (table() * CAUSAL,))
    assert (finding.origin.phase, finding.evidence) == ("forward", "1 / 0 at [0, 1]")


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
def test_a_value_that_reaches_the_loss_was_not_discarded(wrap):
    gradient = jax.grad(lambda x: jax.nn.logsumexp(jnp.sqrt(x), axis=1).sum())
    finding = finding_of(wrap(gradient), (table(),))
    assert (finding.cause, finding.origin.op, finding.origin.phase) == ("domain_error", "sqrt", "forward")
    assert "discarded" not in [link.role for link in finding.chain]


@jax.jit
def scoped(x):
    with jax.named_scope("encoder"), jax.named_scope("head"):
        return jax.checkpoint(jnp.log)(x)


def test_name_scopes_are_modules():
    assert finding_of(scoped, (table(),)).origin.module == "encoder.head"
    assert ts.locate(scoped, (table(),), ignore="encoder").verdict == "clean"


def test_an_ignore_block_holds_in_a_function_that_was_compiled_before():
    @jax.jit
    def program(x):
        with ts.ignore():
            return jnp.log(x)

    program(table())
    assert [birth.reason for birth in ts.locate(program, (table(),)).ignored] == ["declared deliberate"]


def test_nothing_is_donated_and_nothing_is_traced_again_afterwards():
    traces, x = [], jnp.asarray(table())
    step = jax.jit(lambda x: traces.append(1) or x + 1, donate_argnums=0)
    step(x.copy())
    assert ts.locate(step, (x,)).verdict == "clean"
    assert not x.is_deleted()
    step(x)
    assert (len(traces), x.is_deleted()) == (2, True)


def in_shard_map(function):
    return jax.shard_map(function, mesh=jax.sharding.Mesh(jax.devices()[:1], "d"), in_specs=jax.P(), out_specs=jax.P())


OUT_OF_SIGHT = {
    "a callback": lambda x: jax.pure_callback(lambda x: np.where(x < 0, np.nan, x).astype(x.dtype), x, x),
    "shard_map": in_shard_map(jnp.log),
    "shard_map in jit": jax.jit(in_shard_map(jnp.log)),
    "ahead of time": lambda x: jax.jit(jnp.log).lower(x).compile()(x),
    "another thread": lambda x: ThreadPoolExecutor(1).submit(jnp.log, x).result(),
}


@pytest.mark.parametrize("name", OUT_OF_SIGHT)
def test_what_is_out_of_sight_is_never_clean(name):
    x = jnp.asarray(table())
    assert finding_of(OUT_OF_SIGHT[name], (x,)).cause == "unseen_kernel"
    assert ts.locate(OUT_OF_SIGHT[name], (jnp.abs(x),)).verdict == "incomplete"


@pytest.mark.filterwarnings("ignore:invalid value")
def test_numpy_is_not_called_clean():
    assert ts.locate(np.log, (table(),)).unchecked[0].why == "it ran no PyTorch op and no JAX op"
    assert "came from NumPy" in ts.locate(lambda x: np.log(jnp.tanh(x)), (table(),)).unchecked[0].why


def test_an_accident_that_only_numpy_reads_is_not_called_clean():
    (part,) = ts.locate(lambda x: str(np.mean(np.asarray(jnp.log(x)))), (table(),)).unchecked
    assert part.what.startswith(f"the NaN in the result of {__file__}:")
    assert ts.locate(lambda x: jnp.where(x > 0, jnp.log(x), 0.0), (table(),)).verdict == "clean"


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
@pytest.mark.parametrize(
    "constant",
    [
        lambda: jnp.full(4, 1e5, "float16"),
        lambda: jnp.float16(1e5),
        lambda: jnp.array([1, 1e5, 1, 1], "float16"),
        lambda: jnp.ones(4, "float16") * 100_000,
    ],
)
def test_a_constant_that_overflows_in_numpy_is_no_sentinel(constant, wrap):
    program = wrap(lambda x: x + constant())
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            finding = finding_of(program, (table().astype(np.float16),))
            assert (finding.cause, finding.origin.line) == ("cast_overflow", constant.__code__.co_firstlineno)


def test_a_mask_may_overflow_and_numpy_still_warns():
    with pytest.warns(RuntimeWarning, match="^overflow encountered in cast$"):
        report = ts.locate(lambda: jax.nn.softmax(jnp.triu(jnp.full((4, 4), -1e9, "float16"), 1)))
    assert report.verdict == "clean"


def test_the_log_determinant_of_a_singular_matrix():
    finding = finding_of(jnp.linalg.slogdet, (np.diag(np.float32([1, 0, 1, 1])),))
    assert (finding.origin.op, finding.cause, "singular" in finding.fix) == ("slogdet", "division_by_zero", True)


def test_an_error_is_passed_on_and_leaves_jax_as_it_was():
    with pytest.raises(TypeError, match="shapes"):
        ts.locate(lambda: jnp.ones(2) + jnp.ones(3))
    assert str(jax.make_jaxpr(lambda x: x + 1e-8)(np.float16(1))).count("convert") == 0
    with pytest.raises(ts.TensorsanError, match="outside of jit"):
        jax.jit(lambda x: ts.locate(jnp.log, (x,)))(1.0)


def test_a_framework_that_the_call_itself_imports_is_watched_and_no_other_is_loaded():
    program = """
import sys, numpy as np, tensorsan as ts
def with_jax(x):
    import jax.numpy as jnp
    return jnp.log(x)
def with_pytorch(x):
    import torch
    return torch.from_numpy(x).log()
x = -np.ones(2, np.float32)
assert ts.locate(lambda x: __import__("jax") and x, (x,)).verdict == "incomplete"
# A PyTorch program that merely has JAX loaded must not lose its GPU's memory to it.
assert not sys.modules["jax._src.xla_bridge"].backends_are_initialized()
assert ts.locate(with_jax, (x,)).findings[0].origin.op == "log"
assert "torch" not in sys.modules
for _ in range(2):
    assert [finding.origin.op for finding in ts.locate(with_pytorch, (x,)).findings] == ["aten.log"]
    assert ts.locate(with_pytorch, (-x,)).verdict == ts.locate(with_jax, (-x,)).verdict == "clean"
    assert [finding.origin.op for finding in ts.locate(with_jax, (x,)).findings] == ["log"]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_path_is_an_onnx_model(tmp_path):
    from onnx import parser, save

    text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Log(x) }'
    save(parser.parse_model(text), path := tmp_path / "log.onnx")
    x = -np.ones(2, np.float32)
    assert finding_of(path, kwargs={"x": x}).cause == finding_of(str(path), (x,)).cause == "domain_error"
    with pytest.raises(TypeError, match="not both"):
        ts.locate(path, (x,), {"x": x})
