"""Zeros, settings and infinities: which of them spoil a checkpoint, and which are meant."""

import json
from math import inf, nan

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from safetensors.torch import save_file

import tensorsan as ts
from files.stored import write_onnx
from tensorsan._render.html import html_page
from tensorsan._report import Report

ONES, ZEROS = torch.ones(4, 4), torch.zeros(4, 4)
CAUSAL = torch.full((4, 4), -inf).triu(1)


def scan(folder, *contents, **options):
    for step, content in enumerate(contents, 1):
        torch.save(content, folder / f"step_{step}.pt")
    return ts.scan(folder, **options)


def found(report):
    return [(finding.cause, finding.origin.tensor) for finding in report.findings]


def assert_not_healthy(report, headline):
    for each in (report, Report.from_json(report.to_json())):
        assert str(each).startswith(headline), str(each)
        assert "badge good" not in html_page(each)


def test_a_model_of_zeros(tmp_path):
    model = {"a.weight": ZEROS, "b.weight": ZEROS, "norm.weight": torch.ones(4)}
    report = scan(tmp_path, {"model": model, "optimizer": {"a.weight": ONES}})
    assert found(report) == [("zero_weight", "model.a.weight"), ("zero_weight", "model.b.weight")]
    assert_not_healthy(report, "Unhealthy: only zeros in 2 of 4 tensors")
    assert ts.scan(tmp_path, allow="model").verdict == "clean"


@pytest.mark.parametrize("name", ["b.weight", "q.lora_B.weight", "optimizer_state_dict.fp32_flat_groups.0"])
def test_one_weight_that_became_zero(tmp_path, name):
    report = scan(tmp_path, *({"a.weight": ONES, name: each} for each in (ONES, ZEROS, ZEROS)))
    assert found(report) == [("zero_weight", name)] * 2
    assert report.scan.resume_from == str(tmp_path / "step_1.pt")
    assert "2  all zero" in str(report) and "all zero" in html_page(report)


def test_a_whole_file_that_became_zero_whatever_its_names(tmp_path):
    assert found(scan(tmp_path, [torch.ones(9)], [torch.zeros(9)])) == [("zero_weight", "0")]


def test_a_layer_that_may_start_at_zero_is_no_finding_and_no_all_clear(tmp_path):
    report = scan(tmp_path, {"a.weight": ONES, "out.weight": ZEROS})
    assert (report.verdict, [note.tensor for note in report.warnings]) == ("clean", ["out.weight"])
    assert_not_healthy(report, "1 weight matrix is all zero")
    assert not ts.scan(tmp_path, include="out").findings


def test_zeros_that_are_healthy(tmp_path):
    def state(moment):
        model = {"a.weight": ONES, "a.bias": moment[0], "a.lora_A.weight": ONES, "a.lora_B.default.weight": ZEROS}
        return {"model": model, "optimizer": {"state": {"a.weight": {"exp_avg": moment}}}}

    save_file({"a.weight": ZEROS}, tmp_path / "optimizer.safetensors")
    save_file({"a.lora_up.weight": ZEROS, "b.lora_embedding_A": ZEROS.clone()}, tmp_path / "adapter.safetensors")
    report = scan(tmp_path, state(ZEROS), state(ONES), state(ZEROS))
    assert str(report).startswith("Healthy") and not report.warnings


def test_the_settings_of_a_real_optimizer_scheduler_and_scaler(tmp_path):
    optimizer = torch.optim.AdamW([weight := torch.nn.Parameter(ONES.clone())])
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

    def state():
        parts = {"optimizer": optimizer, "scheduler": scheduler, "scaler": torch.amp.GradScaler("cpu")}
        others = {"w": weight, "best_loss": nan, "loss": nan, "args": {"max_eps": inf, "missing": nan}}
        return {name: part.state_dict() for name, part in parts.items()} | others

    assert str(scan(tmp_path, state())).startswith("Healthy")
    optimizer.param_groups[0].update(lr=nan, betas=(0.9, np.float32(nan)), eps=inf, own=nan)
    scheduler._last_lr = [torch.tensor(inf)]
    torch.save(state() | {"scaler": {"scale": nan}}, tmp_path / "step_2.pt")
    report = ts.scan(tmp_path)
    group = {f"optimizer.param_groups.0.{name}" for name in ("lr", "betas.1", "eps", "own")}
    assert {name for _, name in found(report)} == {*group, "scaler.scale", "scheduler._last_lr.0"}
    assert report.scan.resume_from == str(tmp_path / "step_1.pt")
    assert_not_healthy(report, "Unhealthy: NaN or Inf in 1 of 3 tensors, and NaN or Inf in 5 settings")
    assert not ts.scan(tmp_path, allow=["optimizer", "scheduler"], exclude="scaler").findings


def test_a_setting_in_a_file_of_its_own(tmp_path):
    for step in (1, 2, 3):
        (folder := tmp_path / f"step_{step}").mkdir()
        torch.save({"a.weight": ONES}, folder / "model.pt")
        torch.save({"_last_lr": [nan if step == 2 else 0.1]}, folder / "scheduler.pt")
        (folder / "config.json").write_text(json.dumps({"rms_norm_eps": nan if step == 3 else 0.1, "limit": inf}))
    report = ts.scan(tmp_path)
    assert [each.cause for each in report.scan.checkpoints] == [None, "bad_setting", "bad_setting"]
    assert [finding.origin.step for finding in report.findings] == [2, 3]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_gpytorchs_constraints(tmp_path):
    import gpytorch

    kernel = gpytorch.kernels.RBFKernel(lengthscale_constraint=gpytorch.constraints.LessThan(9.0))
    model = torch.nn.ModuleList([gpytorch.kernels.ScaleKernel(kernel), gpytorch.likelihoods.GaussianLikelihood()])
    report = scan(tmp_path, model.state_dict())
    assert str(report).startswith("Healthy") and len(report.warnings) == 3
    assert scan(tmp_path, model).verdict == "clean"
    kernel.raw_lengthscale.data.fill_(inf)
    assert found(scan(tmp_path, model.state_dict())) == [("bad_weight", "0.base_kernel.raw_lengthscale")]


def test_an_observer_before_and_after_an_overflow(tmp_path):
    observer = torch.ao.quantization.MinMaxObserver()
    assert scan(tmp_path, observer.state_dict()).verdict == "clean"
    observer(torch.tensor([0, inf]))
    assert found(scan(tmp_path, observer.state_dict())) == [("bad_weight", "max_val")]


def test_masks_are_told_from_overflows(tmp_path):
    meant = {"attn.bias": CAUSAL[None], "future_mask": CAUSAL + ONES, "attn.masked_bias": torch.tensor(-1e9).half()}
    overflown = {
        "mask_head.weight": CAUSAL,
        "mask_token": torch.tensor([0.5, -inf]),
        "head.bias": torch.tensor([0, -inf]),
        "mask": -CAUSAL,
        "other_mask": CAUSAL * 0,
        "upper_bound": torch.tensor(-inf),
        "optimizer.exp_avg.mask": CAUSAL,
    }
    report = scan(tmp_path, meant | overflown)
    assert [note.tensor for note in report.warnings] == list(meant)
    assert [name for _, name in found(report)] == list(overflown)


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.register_buffer("future", CAUSAL.clone())

    def forward(self, x):
        scores = self.linear(x).masked_fill(x > 0, -inf).clamp(-inf, 5.0) + self.future
        return (scores + torch.full((x.shape[0], x.shape[0]), -inf).triu(1)).softmax(-1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_what_pytorch_exports_to_onnx(tmp_path, dynamo):
    torch.onnx.export(Attention().eval(), (ONES,), path := tmp_path / "m.onnx", dynamo=dynamo, verbose=False)
    report = ts.scan(path)
    assert str(report).startswith("Healthy") and len(report.warnings) >= 2, str(report)
    model = onnx.load(path)
    (bias,) = (each for each in model.graph.initializer if each.name == "linear.bias")
    bias.CopyFrom(numpy_helper.from_array(np.float32([0, 0.5, -inf, 0]), bias.name))
    onnx.save(model, path)
    assert found(ts.scan(path)) == [("bad_weight", "linear.bias")]


@pytest.mark.parametrize(
    ("values", "uses", "verdict"),
    [
        (-inf, [], "clean"),
        (-inf, ["Cast c", "Where x y x"], "clean"),
        ([1, inf], ["Clip x x c"], "clean"),
        ([0, -inf], ["Add x c"], "clean"),
        (-inf, ["fill x c"], "clean"),
        (-inf, ["fill c x"], "findings"),
        (-inf, ["Add x c"], "findings"),
        (inf, ["Mul x c"], "findings"),
        (-inf, ["Where x c x", "Cast c", "Mul x y"], "findings"),
        ([0.5, -inf], ["Where x c x"], "findings"),
        ([0.5, inf], [], "findings"),
        (nan, ["Where x c x"], "findings"),
    ],
)
def test_an_onnx_constant_is_judged_by_its_uses(tmp_path, values, uses, verdict):
    nodes = [helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(np.array(values, "f4")))]
    nodes += [helper.make_node(op, inputs, ["y" if op == "Cast" else "z"]) for op, *inputs in map(str.split, uses)]
    body = [helper.make_node("Where", ["a", "b", "a"], ["out"])]
    function = helper.make_function("own", "fill", ["a", "b"], ["out"], body, [])
    assert ts.scan(write_onnx(tmp_path / "m", nodes=nodes, functions=[function])).verdict == verdict


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_bitsandbytes_own_files(tmp_path, storage):
    import bitsandbytes

    torch.manual_seed(0)
    layer = bitsandbytes.nn.Linear4bit(128, 128, bias=False, quant_type="nf4", quant_storage=storage).to("cpu")
    save_file(layer.state_dict(), tmp_path / "m.safetensors")
    assert scan(tmp_path, layer, layer.state_dict()).verdict == "clean"
    layer.weight.quant_state.offset.fill_(nan)
    save_file(layer.state_dict(), tmp_path / "m.safetensors")
    assert found(ts.scan(tmp_path)) == [("bad_weight", "weight.nested_offset")]


def test_trees_that_split_off_missing_values(tmp_path):
    import joblib
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.tree import DecisionTreeClassifier

    features, labels = [[np.nan], [np.nan], [1], [2]], [0, 0, 1, 1]
    trees = DecisionTreeClassifier(), HistGradientBoostingClassifier(max_iter=1, min_samples_leaf=1)
    joblib.dump([tree.fit(features, labels) for tree in trees], tmp_path / "trees.joblib")
    report = ts.scan(tmp_path)
    assert report.verdict == "clean"
    assert str(report).count("a bound holds 1 Inf") == 2
