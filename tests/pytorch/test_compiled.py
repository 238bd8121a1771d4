"""Inside `torch.compile`, `torch.cond` and `flex_attention`. Each compilation takes seconds, so tests share graphs."""

import runpy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention

import tensorsan as ts
from tensorsan._frontends.torch.inductor import calls, explanation, private, watchers
from tensorsan._frontends.torch.inductor.fx_graph import Graph, Observer, Rounding
from tensorsan._trace.options import TraceOptions
from tensorsan._tracers.replay import replay
from tensorsan._tracers.torch import Tracer
from tracing import blamed, clean


@pytest.fixture(autouse=True)
def compiles_once(hook):
    if hook == "python" and torch.__version__ < "2.9":
        pytest.skip("under a dispatch mode, PyTorch 2.8 compiles anew at each call")


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(4, 4)

    def forward(self, x, keep, shift):
        hidden = self.encode(x)
        weights = hidden.masked_fill(~keep, float("-inf"))
        weights = weights.softmax(-1)  # origin
        return distance(hidden, shift) + (weights * hidden).sum()


def distance(hidden, shift):
    squares = (hidden * shift).square().sum()
    return squares.sqrt()  # origin


pool = Pool()
compiled_pool = torch.compile(pool, fullgraph=True)


@pytest.fixture
def step(device):
    pool.to(torch.get_default_device())

    def step(x=None, *, masked_row=False, shift=1.0):
        keep = torch.ones(3, 4, dtype=torch.bool).tril(-1 if masked_row else 0)
        inputs = torch.linspace(0, 1, 12).view(3, 4) if x is None else x, keep, torch.tensor(shift)
        pool.zero_grad()
        # The mode that sets the default device hides the lines of what is compiled outside a trace.
        with torch.overrides._pop_mode_temporarily():
            loss = compiled_pool(*inputs)
        loss.backward()
        return loss.item(), pool.encode.weight.grad.tolist()

    return step


@pytest.fixture
def no_copies(monkeypatch):
    monkeypatch.setattr(watchers, "GPU_BYTES", 0)
    monkeypatch.setattr(watchers, "CPU_BYTES", -1)


def test_a_healthy_step_is_clean_and_the_same_to_the_bit(step):
    plain = step()
    with clean() as trace:
        assert [step(), step()] == [plain, plain]
    assert step() == plain
    assert not trace.report.warnings


@pytest.fixture
def trials(monkeypatch):
    made, trial = [], explanation.Trial
    monkeypatch.setattr(explanation, "Trial", lambda *args: made.append(args[1]) or trial(*args))
    return made


def test_a_mask_is_replayed_only_once(device, trials):
    with clean():
        for _ in range(3):
            masked(torch.rand(8)).softmax(0).tolist()
    assert len(trials) == 1


@torch.compile
def masked(x):
    return x.masked_fill(x < x.max(), -torch.inf)


def test_a_compiled_mask_is_known_as_deliberate_where_it_is_misused(device):
    with blamed("misused_sentinel"):
        masked(torch.rand(8)).softmax(0).tolist()
        (masked(torch.rand(8)) * 0).tolist()  # origin


def test_the_line_and_the_op_are_named(step):
    with blamed("masked_row", phase="forward") as trace:
        step()
        step(masked_row=True)
    (finding,) = trace.report.findings
    assert (finding.origin.op, finding.uncertain, trace.report.unchecked) == ("aten._softmax", None, ())
    assert 'float("-inf")' in finding.chain[0].source


@torch.compile
def gated(x, weight):
    return (x @ weight).sigmoid() * x


@pytest.mark.parametrize("device", ["late", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_large_product_is_proven_finite_or_else_counted(device, monkeypatch, no_copies):
    monkeypatch.setattr(calls, "_SMALL_BYTES", 0)
    x = torch.rand(4, 4) + 1
    with clean():
        gated(x, x + 1).tolist()
    with blamed("domain_error"):
        gated((-x).log(), x + 1).tolist()  # origin
    with ts.trace(on_fault="record") as trace:
        gated(x * 1e20, x * 1e20).tolist()
        (part,) = trace.report.unchecked
        assert "may have overflowed" in part.why
        gated(x * 1e20, x * 1e20).tolist()
    assert [each.op for each in (*trace.report.ignored, *(f.origin for f in trace.report.findings))] == ["aten.mm"]


def test_a_derivative_is_blamed_on_its_forward_line(step):
    with blamed("singular_derivative", phase="backward") as trace:
        step(shift=0.0)
    assert [frame.function for frame in trace.report.findings[0].stack[-2:]] == ["forward", "distance"]


def test_a_division_on_its_divisors_line_is_not_said_to_be_inside_a_function():
    with ts.trace(on_fault="record") as trace:
        torch.compile(lambda x: x / x.sum())(torch.randn(3) * 0).tolist()
    assert trace.report.findings[0].fix.startswith("Give the divisor clamp")


def test_an_input_keeps_its_origin(step):
    with blamed("domain_error"):
        step((-torch.rand(3, 4)).log())  # origin


def test_without_its_operands_a_kernel_is_named_with_its_candidates(step, device, no_copies):
    with ts.trace(on_fault="record") as trace:
        step()
        step(shift=0.0)
    (finding,) = trace.report.findings
    assert (finding.cause, finding.origin.phase, finding.rerun) == ("unseen_kernel", "backward", "--sync")
    assert "_fused_" in finding.explanation
    assert f":{distance.__code__.co_firstlineno + 2} (the division" in finding.uncertain
    with blamed("singular_derivative", sync=True):
        step(shift=0.0)


@pytest.mark.parametrize("device", ["late", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_fault_that_repeats_is_replayed_the_next_time(step, device, trials, monkeypatch):
    monkeypatch.setattr(watchers, "GPU_BYTES", 0)
    with ts.trace(on_fault="record") as trace:
        step(shift=0.0)
        step(shift=0.0)
    assert trace.report.findings[-1].origin.line == distance.__code__.co_firstlineno + 2
    assert len(trials) == 1


def test_eager_runs_no_kernel(step):
    tracer = Tracer(TraceOptions(eager=True))
    tracer.start()
    step(shift=0.0)
    report = tracer.stop()
    assert (report.findings[0].origin.op, report.unchecked) == ("aten.sqrt", ())


@torch.compile
def excess(x, square):
    return (square - x * x).sqrt()  # origin


def test_an_intermediate_in_float32_is_found_by_experiment(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSAN_TAPES", str(tmp_path))
    x = torch.rand(64).bfloat16()
    with blamed("compiler_mismatch") as trace:
        excess(x, x * x).tolist()
    (finding,) = trace.report.findings
    assert finding.origin.op == "aten.sqrt"
    assert "_fused_" in finding.explanation and "in float32" in finding.explanation
    (tape,) = map(replay, tmp_path.iterdir())
    assert tape.replayed == tape.saved


@pytest.mark.gpu
def test_a_fused_multiply_add_is_found_by_experiment():
    x = torch.rand(64, device="cuda")
    with blamed("compiler_mismatch") as trace:
        excess(x, x * x).tolist()
    assert "fused multiply-add" in trace.report.findings[0].explanation


@pytest.mark.parametrize(("rounding", "sign"), [(Rounding.EAGER, 0), (Rounding.FMA_FIRST, 1), (Rounding.FMA_LAST, -1)])
def test_a_graph_runs_with_a_product_left_unrounded(rounding, sign):
    x = torch.tensor(1 + 2**-12)
    text = make_fx(lambda x: x * x - x * x)(x).print_readable(print_output=False)
    assert Graph.parse(text, {}).run({}, rounding, Observer(), x).item() == sign * 2**-24


def test_a_guard_names_the_kernel_that_alone_fails():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())

    @ts.guard(model, optimizer)
    def step(x):
        (model(x.float()[:, None]) * excess(x, x * x)).sum().backward()
        optimizer.step()

    with pytest.raises(ts.NumericsError) as raised:
        step(torch.linspace(0, 1, 64).bfloat16())
    (finding,) = raised.value.report.findings
    assert (finding.cause, finding.origin.op) == ("compiler_mismatch", "aten.sqrt"), finding.explanation


def test_kernels_that_are_out_of_reach_are_listed(step, monkeypatch):
    monkeypatch.setattr(private, "namespaces_of", lambda compiled: [])
    with ts.trace(on_fault="record") as trace:
        step(shift=0.0)
    assert trace.report.unchecked[0].what.startswith("compiled code at")
    assert trace.report.findings[0].cause == "singular_derivative"


def test_a_cache_hit_names_the_line_as_it_is_now(tmp_path):
    source = "import torch\n{}@torch.compile\ndef {}(x):\n    y = x - 2\n    return y.log()  # origin\n"
    for name, blank_lines in (("first", 0), ("second", 5)):
        (path := tmp_path / f"{name}.py").write_text(source.format("\n" * blank_lines, name))
        function, hits = runpy.run_path(str(path))[name], counters["inductor"]["fxgraph_cache_hit"]
        with blamed("domain_error") as trace:
            function(torch.rand(4)).tolist()
        origin = trace.report.findings[0].origin
        assert (origin.file, origin.line) == (str(path), 5 + blank_lines)
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1


def test_a_compiled_optimizer_is_replayed_on_copies(device):
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.zeros(2)

    @torch.compile
    @torch.no_grad()
    def update():
        weight.sub_(weight.grad / (weight.grad.abs() * torch.tensor([1.0, 2], device=weight.device)))  # origin

    with blamed("division_by_zero", phase="optimizer", symptom="weight"):
        update()


def train(rows, width, bad_step):
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    @torch.compile(mode="reduce-overhead", dynamic=False)
    def loss(x, gain):
        hidden = model(x)
        return (hidden * gain).square().sum(1).sqrt().mean()  # origin

    for step in range(6):
        loss(torch.rand(rows, width, device="cuda"), torch.tensor(float(step != bad_step), device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width", "cause"), [(8, 16, "singular_derivative"), (8192, 1024, "unseen_kernel")])
def test_a_derivative_in_a_cuda_graph_is_blamed_on_its_line(rows, width, cause):
    with blamed(cause, phase="backward") as trace:
        train(rows, width, bad_step=4)
    assert trace.report.unchecked == ()


@pytest.mark.gpu
def test_masks_and_scratch_of_compiled_attention_raise_no_alarm():
    @torch.compile
    def attend(q, keep):
        mask = torch.zeros_like(keep, dtype=q.dtype).masked_fill(~keep, -torch.inf)
        return nn.functional.scaled_dot_product_attention(q, q, q, mask) + flex_attention(q, q, q, by_distance)

    q = torch.rand(2, 2, 37, 16, device="cuda", requires_grad=True)
    with clean():
        attend(q, torch.ones(37, 37, dtype=torch.bool, device="cuda").tril()).sum().backward()
        q.grad.tolist()


def branches(x):
    def root(x):
        return x.sqrt()  # origin

    return torch.cond(x.sum() < 0, root, torch.sin, (x,))


@pytest.mark.parametrize("wrap", [lambda function: function, torch.compile], ids=["eager", "compiled"])
def test_cond_is_seen_inside(wrap):
    with clean():
        wrap(branches)(torch.rand(2)).tolist()
    with blamed("domain_error"):
        wrap(branches)(-torch.rand(2)).tolist()


def by_distance(score, batch, head, query, key):
    score = torch.where(query >= key, score, -torch.inf)
    return score - (query - key).abs() / (head + 1)


def by_ratio(score, batch, head, query, key):
    return score * (key / query)  # origin


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_seen_inside():
    q = torch.rand(1, 2, 16, 16)
    with clean():
        traced = flex_attention(q, q, q, by_distance)
    assert torch.equal(traced, flex_attention(q, q, q, by_distance))
    with blamed("division_by_zero"):
        flex_attention(q, q, q, by_ratio).tolist()
