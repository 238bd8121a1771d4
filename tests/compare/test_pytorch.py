"""`ts.compare` on PyTorch callables, on the CPU and on a GPU."""

import copy
import linecache
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsan as ts


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def source_of(report, cause):
    assert [finding.cause for finding in report.findings] == [cause], str(report)
    origin = report.findings[0].origin
    return linecache.getline(origin.file, origin.line)


def refusal(report):
    assert report.verdict == "incomplete" and "only rounding" not in str(report), str(report)
    return report.unchecked[0].why


def assert_clean(report):
    assert report.verdict == "clean", str(report)


def mlp(device):
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 16)).to(device)


class Attention(nn.Module):
    def __init__(self, fused, groups=4):
        super().__init__()
        self.fused, self.groups, self.scale = fused, groups, 0.25
        self.q, self.kv, self.out = nn.Linear(64, 64), nn.Linear(64, 32 * groups), nn.Linear(64, 64)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (-1, 16)).transpose(1, 2) for t in (self.q(x), *self.kv(x).chunk(2, -1)))
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale, enable_gqa=True)
        else:
            k, v = (t.repeat_interleave(4 // self.groups, 1) for t in (k, v))
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
            mixed = (q @ k.mT * self.scale).masked_fill(future, -torch.inf).softmax(-1) @ v
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def training(model, steps=2, make=lambda weights: torch.optim.AdamW(weights, lr=1e-2), autocast=None):
    optimizer = make(model.parameters())

    def train(x):
        for _ in range(steps):
            with torch.autocast(x.device.type, autocast or torch.bfloat16, enabled=bool(autocast)):
                loss = model(x.to(next(model.parameters()).dtype)).float().square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return train


def test_cancellation_is_named_and_proved(device):
    def spread(x):
        scaled = x * 1.5
        squares = scaled.square().mean(-1)
        return squares - scaled.float().mean(-1).square()

    x = (30 + torch.randn(16, 64, device=device)).bfloat16()
    report = ts.compare(spread, (x,), against="float32")
    assert "squares = " in source_of(report, "lost_precision")
    assert "the error falls from" in report.findings[0].difference.proof
    assert report.comparison.runs <= 5
    assert sum(point.is_origin for point in report.comparison.curve) == 1


def test_suppressed_line_is_not_blamed_and_hides_no_other(device):
    def two_faults(x):
        first = (x + 300) - 300
        second = (x.flip(0) + 200) - 200
        return first + second

    x = torch.randn(64, device=device).bfloat16()
    line = two_faults.__code__.co_firstlineno
    report = ts.compare(two_faults, (x,), against="float32", ignore=[f"{__file__}:{line + 1}"])
    assert "second = " in source_of(report, "lost_precision")
    both = [f"{__file__}:{line + offset}" for offset in (1, 2)]
    assert_clean(ts.compare(two_faults, (x,), against="float32", ignore=both))


def test_limits_of_the_format_are_widened_too(device):
    def guarded(x):
        return x.float().square().clamp(max=torch.finfo(x.dtype).max).sqrt()

    x = (400 * torch.randn(64, device=device)).half()
    assert "clamp" in source_of(ts.compare(guarded, (x,), against="float32"), "lost_precision")


def test_integers_have_shadows(device):
    table = torch.randn(4000, 8, device=device)

    def look_up(positions):
        index = positions.bfloat16().long()
        return table[index]

    report = ts.compare(look_up, (torch.arange(3000.0, 3064, device=device),), against="float32")
    assert "index = " in source_of(report, "lost_precision")


def test_masked_result_does_not_drown_an_error(device):
    def scores(x):
        shifted = (x + 300) - 300
        return shifted.masked_fill(torch.arange(64, device=x.device) > 40, -1e9)

    report = ts.compare(scores, (torch.randn(4, 64, device=device).bfloat16(),), against="float32")
    assert "shifted = " in source_of(report, "lost_precision")


@pytest.mark.parametrize("groups", [4, 2])
def test_fused_attention_and_its_gradients_have_shadows(device, groups):
    train = training(Attention(True, groups).to(device), autocast=torch.bfloat16)
    report = ts.compare(train, (torch.randn(2, 32, 64, device=device),), against="float32")
    assert_clean(report)
    errors = {each.kind: each.error for each in report.comparison.compared}
    assert 1e-4 < errors["gradient"] < 0.05 and {"loss", "update"} <= set(errors)


def test_errors_pass_through_attention_with_dropout(device):
    def attend(x):
        keys = (x + 40) - 40
        mixed = F.scaled_dot_product_attention(x, keys, keys, dropout_p=0.1)
        return torch.autograd.grad(mixed.float().square().sum(), x)

    x = torch.randn(2, 2, 32, 64, device=device).bfloat16().requires_grad_()
    assert_clean(ts.compare(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), (x,), against="float32"))
    assert "keys = " in source_of(ts.compare(attend, (x,), against="float32"), "lost_precision")


def test_dropout_convolutions_and_recurrent_layers_have_shadows(device):
    layers = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(14, 8), nn.LSTM(8, 8)
    model = nn.Sequential(*layers).to(device, torch.bfloat16)
    report = ts.compare(lambda x: model(x)[0], (torch.randn(6, 4, 16, device=device).bfloat16(),), against="float32")
    assert_clean(report)
    assert 1e-4 < report.comparison.compared[0].error < 0.03


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_updates_that_round_away_are_named(device, options):
    train = training(mlp(device).bfloat16(), make=lambda weights: torch.optim.AdamW(weights, lr=1e-5, **options))
    report = ts.compare(train, (torch.randn(8, 16, device=device),), against="float32")
    assert "optimizer.step()" in source_of(report, "lost_precision")
    assert "float32" in report.findings[0].fix


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_attention_is_only_rounding_until_its_scale_is_wrong(device, dtype):
    reference = nn.Sequential(Attention(False), Attention(False), Attention(False)).to(device)
    model = copy.deepcopy(reference).to(dtype)
    for layer in model:
        layer.fused = True
    x = torch.randn(2, 16, 64, device=device)
    assert_clean(ts.compare(lambda x: model(x.to(dtype)), (x,), against=reference))
    model[1].scale = 0.24
    report = ts.compare(lambda x: model(x.to(dtype)), (x,), against=reference)
    assert "scaled_dot_product_attention" in source_of(report, "different_computation")
    assert report.findings[0].origin.module == "1"
    assert "0.96 times" in report.findings[0].difference.how


@pytest.mark.parametrize(
    ("change", "how"),
    [
        (lambda y: y * 3, "3 times"),
        (lambda y: y + 0.25, "plus 0.25"),
        (lambda y: y.T, "transposed"),
        (lambda y: y.flip(0), "another order"),
        (
            lambda y: y * torch.where(torch.arange(16, device=y.device) == 5, 1.5, 1.0)[:, None],
            "1 of 16 rows differ: [5]",
        ),
    ],
)
def test_plain_relations_are_put_in_words(device, change, how):
    report = ts.compare(lambda x: change(x.tanh()), (torch.randn(16, 16, device=device),), against=torch.tanh)
    assert how in report.findings[0].difference.how, str(report)


def test_one_wrong_weight_is_a_finding_and_all_wrong_are_other_weights(device):
    reference, x = mlp(device), torch.randn(8, 16, device=device)
    model = copy.deepcopy(reference)
    with torch.no_grad():
        model[3].weight[0] *= 2
    origin = ts.compare(model, (x,), against=reference).findings[0].origin
    assert (origin.module, origin.tensor) == ("3", "3.weight")
    assert "different weights" in refusal(ts.compare(mlp(device), (x,), against=reference))


def test_one_wrong_token_among_many_counts(device):
    tokens = torch.randint(10**6, 10**7, (4096,), device=device)
    wrong = lambda tokens: tokens + (torch.arange(4096, device=device) == 7)  # noqa: E731
    assert ts.compare(wrong, (tokens,), against=lambda tokens: tokens + 0).verdict == "findings"


def test_transposed_gradient_of_the_same_weight_is_found(device):
    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight * 1)
        backward = staticmethod(lambda ctx, gradient: gradient.T * 1)

    weight, x = torch.randn(8, 8, device=device, requires_grad=True), torch.randn(4, 8, device=device)
    report = ts.compare(
        lambda: (x @ Wrong.apply(weight)).tanh().sum().backward(), against=lambda: (x @ weight).tanh().sum().backward()
    )
    assert "gradient.T" in source_of(report, "different_computation")


def test_slight_difference_is_a_warning_with_its_line(device):
    def program(x):
        return F.layer_norm(x, (32,), eps=1e-6)

    report = ts.compare(program, (torch.randn(8, 32, device=device),), against=lambda x: F.layer_norm(x, (32,)))
    assert_clean(report)
    assert [note.line for note in report.warnings] == [program.__code__.co_firstlineno + 1]


def test_program_that_is_right_but_too_narrow_loses_precision(device):
    def variance(x):
        return x.square().mean(-1) - x.mean(-1).square()

    x = 30 + torch.randn(16, 64, device=device)
    report = ts.compare(lambda x: variance(x.bfloat16()), (x,), against=lambda x: x.var(-1, correction=0))
    assert "x.square()" in source_of(report, "lost_precision")


def test_torchao_int8_is_only_rounding_until_a_layer_is_wrong():
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

    torch.manual_seed(0)
    reference, x = nn.Sequential(mlp("cpu"), mlp("cpu")), torch.randn(32, 16)
    for config in (Int8WeightOnlyConfig(), Int8DynamicActivationInt8WeightConfig()):
        model = copy.deepcopy(reference)
        quantize_(model, config)
        assert_clean(ts.compare(torch.no_grad()(model), (x,), against=reference))
        model[1][1].eps = 0.3
        assert ts.compare(torch.no_grad()(model), (x,), against=reference).findings[0].origin.module == "1.1"


def test_only_the_last_run_leaves_a_trace(device, capsys):
    def set_up():
        torch.manual_seed(1)
        model = nn.Sequential(mlp(device), nn.BatchNorm1d(16), nn.Dropout(0.5)).to(device)
        return model, training(model, autocast=torch.bfloat16), torch.randn(8, 16, device=device)

    model, train, x = set_up()
    train(x)
    expected = model.state_dict(), torch.rand(3, device=device)
    for against in ("float32", "itself"):
        model, train, x = set_up()
        assert_clean(ts.compare(lambda x, train=train: (train(x), print("once")), (x,), against=against))
        torch.testing.assert_close((model.state_dict(), torch.rand(3, device=device)), expected, rtol=0, atol=0)
        assert capsys.readouterr().out == "once\n"


def test_threads_are_recorded(device):
    def in_thread(x):
        results = []
        thread = threading.Thread(target=lambda: results.append((x + 300) - 300))
        thread.start()
        thread.join()
        return results[0] * 2

    report = ts.compare(in_thread, (torch.randn(64, device=device).bfloat16(),), against="float32")
    assert "x + 300" in source_of(report, "lost_precision")


def test_op_that_does_not_repeat_is_named(device):
    calls = iter(range(100))

    @torch.library.custom_op(f"compare_tests::racy_{device}", mutates_args=())
    def racy(x: torch.Tensor) -> torch.Tensor:
        return x + 1e-6 * next(calls)

    def program(x):
        y = racy(x.tanh())
        return y.exp()

    report = ts.compare(program, (torch.randn(64, device=device),), against="itself")
    assert "racy(" in source_of(report, "nondeterminism")
    assert ts.compare(torch.tanh, (torch.randn(64, device=device),), against="itself").comparison.identical


@pytest.mark.gpu
def test_atomic_sums_do_not_repeat():
    def program(values, index):
        totals = torch.zeros(16, device="cuda").index_add(0, index, values.tanh())
        return totals * 2

    arguments = torch.randn(1 << 20, device="cuda"), torch.randint(16, (1 << 20,), device="cuda")
    assert "index_add" in source_of(ts.compare(program, arguments, against="itself"), "nondeterminism")


@pytest.mark.gpu
def test_gpu_parts_from_the_cpu_only_where_it_computes_otherwise():
    torch.manual_seed(0)
    model, x = nn.Sequential(Attention(True), nn.LayerNorm(64)).cuda(), torch.randn(2, 32, 64, device="cuda")
    assert_clean(ts.compare(model, (x,), against="cpu"))
    assert_clean(ts.compare(training(model, autocast=torch.bfloat16), (x,), against="cpu"))

    @torch.library.custom_op("compare_tests::ported", mutates_args=(), device_types="cpu")
    def ported(x: torch.Tensor) -> torch.Tensor:
        return F.gelu(x)

    ported.register_kernel("cuda")(lambda x: F.silu(x))

    def program(x):
        y = ported(model(x))
        return y.tanh()

    with torch.no_grad():
        assert "ported(" in source_of(ts.compare(program, (x,), against="cpu"), "different_computation")


@pytest.mark.parametrize(
    ("where", "mode"),
    [
        ("cpu", "default"),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("default", "reduce-overhead")),
    ],
)
def test_compiled_kernel_is_named(where, mode):
    @torch.library.custom_op(f"compare_tests::lies_{where}_{len(mode)}", mutates_args=())
    def lies(x: torch.Tensor) -> torch.Tensor:
        return table

    lies.register_fake(torch.empty_like)

    def faulty(x):
        y = lies(x) + x
        return y @ x.T

    # Inductor takes the op's result for its own, and overwrites it.
    x, table = torch.randn(2, 8, 64, device=where).unbind()
    x, table, compiled = x.clone(), table.clone(), torch.compile(faulty, mode=mode)
    model = torch.compile(nn.Sequential(nn.LayerNorm(64), nn.GELU()).to(where), mode=mode)
    with torch.no_grad():
        assert_clean(ts.compare(lambda x: model(x).clone(), (x,), against="eager"))
        report = ts.compare(lambda x: [compiled(x).clone() for _ in range(3)], (x,), against="eager")
    assert "lies(x)" in source_of(report, "compiler_mismatch")


def test_shadow_that_does_not_fit_says_so(monkeypatch):
    monkeypatch.setattr("tensorsan._frontends.torch.results.shadows.free_host_bytes", lambda: 1 << 20)
    x = torch.randn(8, 16).bfloat16()
    assert "does not fit in memory" in refusal(ts.compare(torch.tanh, (x,), against="float32"))
    report = ts.compare(lambda x: x.tanh() * 2, (x,), against=torch.tanh)
    assert report.findings and "does not fit in memory" in report.unchecked[0].why


def fails(x):
    raise KeyError("no such layer")


@pytest.mark.parametrize(
    ("program", "against", "why"),
    [
        (torch.tanh, fails, "the reference failed: it raised KeyError: 'no such layer'"),
        (lambda x: x.tanh()[:3], torch.tanh, "other shapes"),
        (lambda x: x.tanh().T, torch.tanh, "other shapes"),
        (lambda x: None, torch.tanh, "the program computed nothing"),
        (lambda x: [x.tanh(), None][1], torch.tanh, "gave out no value"),
        (torch.tanh, "float32", "against float64"),
        (torch.tanh, "eager", "no compiled code"),
        (torch.tanh, "cpu", "nothing on a GPU"),
        (lambda x: torch.arange(128.0).view(8, 16).sin(), lambda x: x.exp(), "nothing in common"),
        (
            lambda x: x + torch.randn(8, 16, generator=torch.Generator().manual_seed(1)),
            lambda x: x + torch.randn(8, 16, generator=torch.Generator().manual_seed(2)),
            "different random numbers, first in aten.randn",
        ),
        (
            lambda x: x + torch.from_numpy(np.random.default_rng(1).random((8, 16))),
            lambda x: x + torch.from_numpy(np.random.default_rng(2).random((8, 16))),
            "different data: a float64 input of shape [8, 16]",
        ),
        (lambda x: x + torch.from_numpy(np.random.default_rng().random(16)), "itself", "different data"),
    ],
)
def test_bad_input_is_refused(program, against, why):
    torch.manual_seed(0)
    assert why in refusal(ts.compare(program, (torch.randn(8, 16),), against=against))


def test_wrong_arguments_are_type_errors():
    with pytest.raises(TypeError, match="or one of float32, float64"):
        ts.compare(torch.tanh, (torch.ones(2),), against="float16")
    with pytest.raises(TypeError, match=r"write \(x,\)"):
        ts.compare(torch.tanh, torch.ones(2), against="float32")


def test_nan_in_either_run_is_reported_as_a_trace_would(device):
    x = torch.randn(64, device=device)
    first = ts.compare(torch.log, (x,), against=torch.tanh).findings[0]
    assert (first.origin.op, first.difference) == ("aten.log", None)
    first = ts.compare(torch.tanh, (x,), against=torch.log).findings[0]
    assert first.origin.op == "aten.log" and first.symptom.what.startswith("In the reference: NaN")
