"""A NaN that is born in a jitted call is found however it leaves: as an index, a boolean or a callback's argument."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from jax import lax
from jax.experimental import io_callback

import tensorsan as ts
from jax_source.test_trace import count_calls, recorded
from tensorsan._frontends.jax import ops
from tensorsan._frontends.jax.program import replay
from tensorsan._frontends.jax.program.replay import ReplayInterpreter
from tensorsan._frontends.jax.program.rewriting import rewriter_of

GOOD, BAD = np.float32([[4, 9], [1, 2]]), np.float32([[4, -1], [1, 2]])
MIXING = np.ones((2, 2), np.float32)
NUMBER = jax.ShapeDtypeStruct((), np.float32)


def logits(x):
    return jnp.sqrt(x) @ MIXING


def torch_logits(x):
    return x.sqrt() @ torch.ones(2, 2, requires_grad=True)


def choice(x):
    return logits(x).argmax()


def outcome(report):
    return report.verdict, [(each.origin.op.removeprefix("aten."), each.symptom.kind) for each in report.findings]


def halvings(x):
    return lax.while_loop(lambda state: state[0] > 1, lambda state: (state[0] / 2, state[1] + 1), (logits(x).sum(), 0))[
        1
    ]


BOTH = {
    "argmax": (choice, lambda x: torch_logits(x).argmax(), "choice"),
    "top_k": (lambda x: lax.top_k(logits(x), 1)[1], lambda x: torch_logits(x).topk(1)[1], "choice"),
    "comparison": (lambda x: (logits(x) > 0).mean(), lambda x: (torch_logits(x) > 0).float().mean(), "choice"),
    "cast": (lambda x: logits(x).astype(int), lambda x: torch_logits(x).long(), "cast"),
    "loop's condition": (halvings, lambda x: bool(torch_logits(x).sum() > 1), None),
    "filter": (lambda x: jnp.sqrt(x) > 0, lambda x: x.sqrt() > 0, None),
}


@pytest.mark.parametrize("length", [4, 4096])
@pytest.mark.parametrize("compile", [jax.jit, lambda function: function])
@pytest.mark.parametrize("pools", [False, True])
def test_nan_that_xla_leaves_out_of_a_maximum(length, compile, pools):
    def largest(x):
        return (
            lax.reduce_window(jnp.sqrt(x), -jnp.inf, lax.max, (4,), (4,), "VALID").sum() if pools else jnp.sqrt(x).max()
        )

    x = np.arange(length, dtype=np.float32)
    assert recorded(lambda: print(compile(largest)(x))).verdict == "clean"
    assert [each.origin.op for each in recorded(lambda: print(compile(largest)(x - 1))).findings] == ["sqrt"]
    assert [each.origin.op for each in ts.locate(compile(largest), (x - 1,)).findings] == ["sqrt"]


@pytest.mark.parametrize("name", BOTH)
def test_verdict_is_pytorch_s(name):
    function, twin, kind = BOTH[name]
    ours, theirs = recorded(lambda: print(jax.jit(function)(BAD))), recorded(lambda: print(twin(torch.tensor(BAD))))
    assert outcome(ours) == outcome(theirs) == (("findings", [("sqrt", kind)]) if kind else ("clean", []))
    assert len(ours.warnings) == len(theirs.warnings) == (not kind)


def counting(x):
    return lax.while_loop(lambda total: total < x[0], lambda total: total + 2 + choice(x), 0)


AROUND = {
    "scan": lambda: jax.jit(lambda x: lax.scan(lambda total, row: (total + choice(row), total), 1, x, reverse=True)),
    "scan outside jit": lambda: lambda x: lax.scan(lambda total, row: (total + choice(row), total), 1, x),
    "cond": lambda: jax.jit(lambda x: lax.cond(x[0, 0] > 0, choice, lambda x: 7, x)),
    "mapped while": lambda: jax.jit(jax.vmap(counting)),
    "remat": lambda: jax.jit(jax.grad(jax.checkpoint(lambda x: x[0, choice(x[0])] ** 2))),
    "ahead of time": lambda: jax.jit(lambda x: {"best": choice(x)}, donate_argnums=0).lower(GOOD).compile(),
}


@pytest.mark.filterwarnings("ignore:Some donated")
@pytest.mark.parametrize("name", AROUND)
def test_exit_is_found_inside_and_healthy_calls_are_as_before(name):
    expected = str(AROUND[name]()(GOOD))
    with ts.trace(on_fault="record", sync=True) as trace:
        function, given = AROUND[name](), []
        assert count_calls(ReplayInterpreter.replay, lambda: given.append(str(function(GOOD)))) == 0
        function(BAD)
    assert (given, outcome(trace.report)) == ([expected], ("findings", [("sqrt", "choice")]))


CALLBACKS = {
    "print": lambda x: jax.debug.print("{}", x),
    "debug": lambda x: jax.debug.callback(lambda x: None, x),
    "io": lambda x: io_callback(lambda x: None, None, x, ordered=True),
    "pure": lambda x: jax.pure_callback(lambda x: np.nansum(x), NUMBER, x),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_nan_that_only_a_callback_gets_is_a_finding(name):
    function = jax.jit(lambda x: CALLBACKS[name](logits(x)))
    assert outcome(recorded(lambda: function(GOOD))) == ("clean", [])
    assert outcome(recorded(lambda: function(BAD))) == ("findings", [("sqrt", "read")])


@pytest.mark.parametrize("callback", [jax.pure_callback, io_callback])
def test_replay_takes_a_callback_s_answers_and_does_not_call_it(callback):
    answers = [1, 2, 3, 4, 5, -6, 7]

    def ask(x):
        return callback(lambda _: np.float32(answers.pop(0)), NUMBER, x)

    def program():
        step = jax.jit(lambda x: lax.scan(lambda last, _: (ask(last), None), ask(x), length=2)[0] ** 0.5)
        print(step(0.0), step(0.0))
        ask(jnp.float32(-jnp.inf))

    (finding,) = recorded(program).findings
    assert (finding.origin.op, "-6" in finding.evidence, answers) == ("pow", True, [])


def test_mask_that_meets_a_choice_is_not_replayed_and_hides_no_nan():
    sample = jax.jit(lambda x: jax.random.categorical(jax.random.key(0), jnp.where(x != 9, logits(x), -jnp.inf)))
    with ts.trace(on_fault="record", sync=True) as trace:
        assert count_calls(ReplayInterpreter.replay, lambda: sample(GOOD)) == 0
        sample(BAD)
    assert outcome(trace.report) == ("findings", [("sqrt", "choice")])


HALF = np.float16([[300, 400], [500, 300]])
OVERFLOWS = {
    "norm": (lambda x: x / jnp.linalg.norm(x), "absorbed"),
    "power, in a training step": (jax.grad(lambda x: (x * (x * x).mean() ** -0.5).sum()), "absorbed"),
    "clip": (lambda x: jnp.clip(x * x, max=65000), "absorbed"),
    "kernel": (lambda x: jnp.exp(-(x * x) / 60000), "absorbed"),
    "bound": (lambda x: jnp.minimum(x * x / 60000, 5), "absorbed"),
    "like the mask": (lambda x: jnp.where(np.eye(2, dtype=bool), jnp.inf, x * x).argmin(1), "choice"),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_overflow_that_leaves_finite_results_is_found(name):
    function, kind = jax.jit(OVERFLOWS[name][0]), OVERFLOWS[name][1]
    with ts.trace(on_fault="record", sync=True) as trace:
        assert count_calls(ReplayInterpreter.replay, lambda: function(HALF / 100)) == 0
        assert np.isfinite(function(HALF)).all()
    assert [each.symptom.kind for each in trace.report.findings] == [kind]


def test_density_that_drops_a_nan_is_probed():
    density = jax.jit(lambda x: jax.scipy.stats.uniform.pdf(logits(x), 0, 9))
    assert outcome(recorded(lambda: print(density(BAD)))) == ("findings", [("sqrt", "choice")])


def test_call_on_several_hosts_is_unchecked_if_it_needs_probes(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert recorded(lambda: jax.jit(lambda x: x + 1)(GOOD)).verdict == "clean"
    (unchecked,) = recorded(lambda: jax.jit(lambda x: choice(x))(BAD)).unchecked
    assert "several hosts" in unchecked.why


def test_new_combination_of_explained_probes_costs_no_replay():
    scrub = jax.jit(lambda x, y: lax.map(lambda pair: [jnp.isnan(jnp.sqrt(row)).sum() for row in pair], (x, y)))
    with ts.trace(on_fault="record", sync=True):
        pairs = (BAD, GOOD), (GOOD, BAD), (BAD, BAD), (BAD, -GOOD)
        assert [count_calls(ReplayInterpreter.replay, lambda pair=pair: scrub(*pair)) for pair in pairs] == [1, 1, 0, 1]


def test_guarded_value_costs_one_replay_and_hides_no_worse_one():
    scrub = jax.jit(lambda x: jnp.nan_to_num(jnp.sqrt(x)))
    with ts.trace(on_fault="record", sync=True) as trace:
        for x, replays, verdict in (BAD, 1, "clean"), (BAD.T, 0, "clean"), (-GOOD, 1, "findings"):
            assert count_calls(ReplayInterpreter.replay, lambda x=x: scrub(x)) == replays
            assert trace.report.verdict == verdict


@pytest.mark.parametrize(("wrap", "last"), [(jax.jit, 1), (lambda function: function, 1), (jax.jit, -1)])
def test_long_replay_ends_once_it_has_met_what_each_probe_did(wrap, last, monkeypatch):
    def step(total, row):
        return total + (jnp.log(row - 2) > 0).sum() + choice(row), None

    monkeypatch.setattr(replay, "_OPS_OF_A_LONG_REPLAY", 0)
    rows = np.float32([[3, 3], [1, 3], [1, 3], [1, 3], [3, last], [3, 3]])
    with ts.trace(on_fault="record", sync=True) as trace:
        iterations = count_calls(ReplayInterpreter._layer, lambda: wrap(lambda x: lax.scan(step, 0, x))(rows))
    expected = (2, ("clean", [])) if last > 0 else (5, ("findings", [("sqrt", "choice")]))
    assert (iterations, outcome(trace.report)) == expected


def test_usual_training_step_has_one_probe_and_its_moments_need_no_other_check():
    adam = optax.adam(0.1)

    def loss(w, x):
        hidden = jnp.maximum(jax.nn.leaky_relu(jax.nn.relu(x @ w)[:1]), 0.1)[:, ::2]
        return optax.softmax_cross_entropy_with_integer_labels(hidden, np.array([0])).mean()

    def step(w, state, x):
        updates, state = adam.update(jax.grad(loss)(w, x), state)
        return w + updates, state[0].mu, state[0].nu

    rewriting = rewriter_of({"jaxpr": jax.make_jaxpr(step)(GOOD, adam.init(GOOD), GOOD)}).current
    assert (len(rewriting.probes), rewriting.implied, rewriting.failure) == (1, {1, 2}, None)


def test_implied_result_keeps_its_origin():
    step = jax.jit(lambda x: (lambda y: (y, y * 2))(logits(x) + 1))
    assert outcome(recorded(lambda: print(step(BAD)[0]))) == ("findings", [("sqrt", "read")])


def test_result_that_xla_may_bypass_is_not_implied():
    step = jax.jit(lambda x: (lambda y: (y, jnp.log(y)))(jnp.exp(x)))
    assert outcome(recorded(lambda: print(step(GOOD * 20)[0]))) == ("findings", [("exp", "read")])


def test_xla_keeps_bad_values_where_the_table_says_so():
    unary = "neg abs sqrt square log log1p exp expm1 tanh logistic erf erfc rsqrt sin cos"
    functions = {name: getattr(lax, name) for name in unary.split()}
    functions |= {name: lambda x, name=name: getattr(lax, name)(x, x.T) for name in ("add", "sub", "mul", "max", "min")}
    functions |= {"div": lambda x: x / 3, "reduce_sum": jnp.sum, "dot_general": lambda x: x @ jnp.zeros_like(x)}
    shown = jax.jit(lambda x: {name: ~jnp.isfinite(function(x)).all() for name, function in functions.items()})
    for bad, keeping in (
        (np.nan, ops.KEEP_NAN | ops.KEEP_NON_FINITE),
        (np.inf, ops.KEEP_NON_FINITE),
        (-np.inf, ops.KEEP_NON_FINITE),
    ):
        x = np.ones((128, 128), np.float32)
        x[70, 3] = bad
        assert {name for name, is_bad in shown(x).items() if is_bad} >= keeping & functions.keys()


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.from_dlpack(logits(BAD)).sum(),
        lambda: torch.tensor(np.asarray(logits(BAD))).sum(),
        lambda: jnp.from_dlpack(torch_logits(torch.tensor(BAD)).detach()).sum(),
    ],
)
def test_nan_that_goes_to_the_other_framework_is_one_finding(program):
    assert outcome(recorded(lambda: print(program()))) == ("findings", [("sqrt", "read")])
    unrelated = recorded(lambda: print(program(), torch.from_numpy(BAD * np.nan).sum()))
    assert sorted(each.cause for each in unrelated.findings) == ["bad_input", "domain_error"]
