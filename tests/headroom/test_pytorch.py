"""`ts.headroom` on PyTorch models."""

import collections
import copy
import dataclasses
import re

import pytest
import torch
from torch import nn

import tensorsan as ts
from onnx_source.sentences import GIVEN
from tensorsan._headroom.torch_random import same_draws
from tensorsan._render import plain_text

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def between_layers(function, scale=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), Step(function), nn.Dropout(), nn.Linear(16, 16, bias=False))
    model[0].weight.data *= scale
    return model


def norm(x):
    return x * x.pow(2).mean(-1, keepdim=True).rsqrt()


def right(report):
    assert ts.Report.from_json(report.to_json()) == report
    assert report.headroom.error <= report.headroom.tolerance, plain_text(report)
    assert not report.unchecked
    return report


def test_the_module_that_overflows_is_kept_and_the_model_is_untouched():
    model = between_layers(norm, 1000)
    before = copy.deepcopy(model.state_dict())
    report = right(ts.headroom(model, [(X,), (-X,)]))
    assert (report.findings[0].origin.module, report.findings[0].cause) == ("1", "absorbed_overflow")
    assert (report.headroom.keep, report.headroom.held_out, report.headroom.converted) == (("1",), 1, 1)
    (square,) = (each for each in report.headroom.layers if each.op == "aten.pow")
    assert square.max_abs == pytest.approx(max(model[0](x).pow(2).max().item() for x in (X, -X)))
    assert model.training
    assert all("forward" not in vars(module) for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_magnitudes_are_only_evidence():
    report = right(ts.headroom(between_layers(lambda x: norm(x.float()).to(x.dtype), 1000), [X]))
    assert max(each.max_abs for each in report.headroom.layers) > 1e6
    assert (report.verdict, report.headroom.keep) == ("clean", ())
    assert [each.op for each in report.headroom.layers if each.wide][:2] == ["aten.pow", "aten.mean"]
    assert "(power)" not in plain_text(report)
    assert re.search(r"float32 .* 1 \(power\)", plain_text(report, verbose=True))


def test_a_float32_result_that_is_cast_down_is_among_the_largest():
    report = ts.headroom(between_layers(lambda x: x.float().pow(2).to(x.dtype), 1000), [X])
    assert not any(each.wide for each in report.headroom.layers)
    assert re.search(r"largest .* 1 \(power\)", plain_text(report))


@pytest.mark.parametrize("conversion", ["cast", "autocast"])
def test_a_product_that_overflows(conversion):
    report = right(ts.headroom(between_layers(norm, 1e5), [(X,)], conversion=conversion))
    assert report.findings[0].origin.module == "0"
    assert report.headroom.keep == ("0",)
    assert right(ts.headroom(between_layers(norm, 1e5), [(X,)], dtype=torch.bfloat16)).verdict == "clean"


def test_a_weight_that_does_not_fit():
    report = right(ts.headroom(between_layers(norm, 1e6), [(X,)]))
    assert (report.findings[0].cause, report.findings[0].origin.tensor) == ("cast_overflow", "0.weight")
    assert [each.name for each in report.headroom.constants] == ["0.weight"]


@pytest.mark.parametrize(
    "masked",
    [
        lambda x, shut: x.masked_fill(shut, torch.finfo(x.dtype).min),
        lambda x, shut: x + shut.to(x.dtype) * torch.finfo(x.dtype).min,
        lambda x, shut: torch.where(shut, torch.tensor(torch.finfo(x.dtype).min, dtype=x.dtype), x),
        lambda x, shut: x.masked_fill(shut, -torch.inf),
    ],
)
def test_masks_are_harmless(masked):
    report = right(ts.headroom(between_layers(lambda x: masked(x, X > 1).softmax(-1)), [(X,)]))
    assert (report.verdict, report.headroom.keep) == ("clean", ())
    assert all(each.mask for each in report.headroom.layers if each.max_abs > 65504)


def test_masked_logits_may_be_returned():
    model = nn.Sequential(between_layers(norm), Step(lambda x: x.masked_fill(X > 1, torch.finfo(x.dtype).min)))
    assert right(ts.headroom(model, [(X,)])).verdict == "clean"


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.masked_fill(X > 1, -1e9).softmax(-1), "cast_overflow"),
        (lambda x: x @ torch.eye(16), "unknown"),
        (lambda x: x * {torch.float32: 1}[x.dtype], "unknown"),
    ],
)
def test_a_conversion_that_raises(function, cause):
    report = right(ts.headroom(between_layers(function), [(X,)]))
    assert (report.findings[0].origin.module, report.findings[0].cause, report.headroom.keep) == ("1", cause, ("1",))


def test_an_input_that_does_not_fit_takes_only_the_first_layers():
    report = right(ts.headroom(between_layers(norm), [(X * 1e5,)]))
    assert (report.findings[0].cause, report.headroom.keep) == ("cast_overflow", ("0",))


def test_a_fused_transformer_layer_is_looked_into():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model.linear1.weight.data *= 2e5
    report = right(ts.headroom(model, [(X[None],)], conversion="autocast"))
    assert (report.findings[0].origin.module, report.headroom.keep[0]) == ("linear1", "linear1")
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_older_weight_norm():
    assert right(ts.headroom(nn.utils.weight_norm(nn.Linear(16, 4)), [(X,)])).verdict == "clean"


def test_underflow():
    report = right(ts.headroom(between_layers(lambda x: x * 1e-4 * 1e-4 * 1e4 * 1e4), [(X,)]))
    assert (report.findings[0].origin.module, report.headroom.keep) == ("1", ("1",))


def test_lost_precision_has_its_line_and_its_proof():
    (finding,) = right(ts.headroom(between_layers(lambda x: variance(x).repeat(4)), [(X,)])).findings
    assert (finding.cause, finding.origin.module, finding.symptom.kind) == ("lost_precision", "1", "error")
    assert "x.square().mean(-1)" in finding.stack[-1].source
    assert "With this line in float32, the error falls" in finding.difference.proof


def test_inputs_that_lose_their_digits_are_named():
    (finding,) = right(ts.headroom(Step(lambda x: x - 3000), [(X + 3000,)])).findings
    assert (finding.cause, finding.origin.module) == ("lost_precision", "(inputs)")


def test_a_weight_that_loses_its_digits_has_its_module():
    model = between_layers(lambda x: x)
    model[3].weight.data *= 1e-6
    model[0].weight.data *= 1e4
    (finding,) = right(ts.headroom(model, [(X,)])).findings
    assert (finding.cause, finding.origin.module) == ("lost_precision", "3")


def test_the_projects_ignore_table_does_not_apply(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.tensorsan]\nignore = ["1"]\n')
    monkeypatch.chdir(tmp_path)
    assert ts.headroom(between_layers(norm, 1000), [(X,)]).findings[0].cause == "absorbed_overflow"


def test_a_copy_of_part_of_a_tensor_is_measured_by_itself():
    x = torch.tensor([[0, 1e-9, 2, 3, 1e4]])
    report = ts.headroom(Step(lambda x: (x + 0)[:, :4].clone()), [(x,)])
    measured = {each.op: (each.max_abs, each.flushed) for each in report.headroom.layers}
    assert measured == {"aten.add": (1e4, 1 / 4), "aten.clone": (3, 1 / 3)}


def test_float8():
    report = right(ts.headroom(between_layers(lambda x: x * 3000), [(X,)], dtype="float8"))
    assert report.findings
    assert (report.headroom.keep, report.headroom.converted) == (("3",), 0.5)


def test_a_result_without_tensors_is_no_all_clear():
    assert ts.headroom(Step(lambda x: None), [(X,)]).verdict == "incomplete"
    assert ts.headroom(nn.Linear(16, 2), [(X[:0],)]).verdict == "incomplete"


@pytest.mark.parametrize("handed_out", [torch.Tensor.item, torch.Tensor.numpy])
def test_a_result_that_is_no_tensor_is_compared_too(handed_out):
    model = Step(lambda x: (x, handed_out((x * 1e-4 * 1e-5).sum())))
    assert right(ts.headroom(model, [(X,)])).findings[0].symptom.kind == "error"


class Box:
    def __init__(self, value):
        self.value, self.itself, self.label = value, self, "a box"


class Slotted:
    __slots__ = ("unset", "value")

    def __init__(self, value):
        self.value = value


def variance(x):
    """It cancels in float16, with no NaN or Inf."""
    x = x + 100
    return x.square().mean(-1) - x.mean(-1).square()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda value: torch.distributions.Normal(value, 1.0),
        lambda value: torch.distributions.Independent(torch.distributions.LogNormal(value, 1.0), 1),
        dataclasses.make_dataclass("Result", ["value"]),
        Box,
        Slotted,
        lambda value: lambda: value,
        lambda value: value.to_sparse(),
        lambda value: "wide" if value.sum() > 1 else "narrow",
    ],
    ids=["distribution", "transformed", "dataclass", "object", "slots", "closure", "sparse", "text"],
)
def test_a_result_of_any_type_is_compared(wrap):
    assert right(ts.headroom(Step(lambda x: (x, wrap(variance(x)))), [(X,)])).findings
    assert right(ts.headroom(Step(lambda x: (x, wrap(x.abs().sum(-1)))), [(X,)])).verdict == "clean"


def test_a_result_that_cannot_be_compared_is_no_all_clear():
    report = ts.headroom(Step(lambda x: {"x": x, "rows": iter([variance(x)])}), [(X,)])
    assert (report.verdict, report.unchecked[0].what) == ("incomplete", "the list_iterator at result['rows']")


@pytest.mark.parametrize(
    "sample",
    [
        torch.randn_like,
        lambda x: torch.randn_like(x[:, :5]).sum(1, keepdim=True),  # the CPU's kernels draw in blocks of 16
        lambda x: torch.randn(x.shape, dtype=x.dtype),
        lambda x: torch.normal(x, 2.0),
        lambda x: torch.empty_like(x).normal_(1, 2),
        torch.rand_like,
        lambda x: torch.rand(x.shape, dtype=x.dtype),
        lambda x: torch.empty_like(x).uniform_(-2),
    ],
)
def test_a_model_that_samples_draws_the_same_numbers_in_every_run(sample):
    model, state = between_layers(lambda x: x + sample(x)), torch.get_rng_state()
    assert right(ts.headroom(model, [(X,)])).verdict == "clean"
    assert torch.equal(state, torch.get_rng_state())


def test_a_uniform_draw_that_is_rounded_stays_below_its_upper_bound():
    torch.manual_seed(0)
    with same_draws({torch.device("cpu")}):
        assert torch.rand(10_000, dtype=torch.bfloat16).max() < 1
        assert torch.empty(10_000, dtype=torch.bfloat16).uniform_(2, 3).max() < 3


@pytest.mark.parametrize(
    "kind",
    [
        collections.namedtuple("Pair", "x"),
        dataclasses.make_dataclass("Batch", ["x"], frozen=True),
        collections.OrderedDict,
        collections.UserDict,
    ],
)
def test_inputs_are_cast_inside_their_containers(kind):
    def inside(batch):
        return batch.x if hasattr(batch, "x") else batch["x"]

    batch = kind(x=X)
    assert right(ts.headroom(nn.Sequential(Step(inside), nn.Linear(16, 2)), [(batch,)])).verdict == "clean"
    assert inside(batch) is X


@pytest.mark.parametrize(
    ("target", "options", "problem"),
    [
        (norm, {}, "torch.nn.Module, not function"),
        (nn.Linear(16, 2).half(), {}, "weight is torch.float16"),
        (nn.Linear(16, 2), {"write": "mixed.onnx"}, "write saves an ONNX model"),
        (nn.Linear(16, 2), {"conversion": "half"}, '"cast" or "autocast"'),
    ],
)
def test_wrong_calls(target, options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        ts.headroom(target, [(X,)], **options)


def t5(name, sentences):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    start = {"decoder_input_ids": torch.tensor([[0, 644]])}
    batches = [{**tokenizer(text, return_tensors="pt"), **start} for text in sentences]
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), batches


@pytest.mark.parametrize("conversion", ["cast", "autocast"])
def test_flan_t5_needs_its_output_projections(conversion):
    model, batches = t5("google/flan-t5-small", GIVEN[:1])
    report = right(ts.headroom(model, batches, conversion=conversion))
    assert report.findings[0].origin.module == "encoder.block.6.layer.1.DenseReluDense.wo"
    assert "encoder.block.6.layer.1.DenseReluDense.wo" in report.headroom.keep
    assert report.headroom.converted > 0.9
    assert re.search(r"largest .* encoder.block.6.layer.1.DenseReluDense.wo", plain_text(report))
    with torch.no_grad():
        reference = model(**batches[0]).logits
        logits = ts.keep_in_float32(model, report.headroom.keep, conversion=conversion)(**batches[0]).logits
    assert (logits - reference).norm() / reference.norm() <= report.headroom.error * 1.001
    assert model.generate(batches[0]["input_ids"], max_new_tokens=2).shape == (1, 3)


def test_t5_has_no_finding():
    report = right(ts.headroom(*t5("google-t5/t5-small", GIVEN[:2])))
    assert max(each.max_abs for each in report.headroom.layers if not each.mask) > 1e8
    assert report.verdict == "clean"
