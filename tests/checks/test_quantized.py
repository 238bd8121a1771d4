"""The weights of bitsandbytes and torchao, as those libraries make them."""

import importlib
import json

import bitsandbytes as bnb
import pytest
import torch
from bitsandbytes.nn.parametrize import replace_parameter_4bit

import tensorsan as ts

INF = float("inf")


def weights(first):
    values = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    values[0, 0] = first
    return values


def four_bits(first=1.0, **options):
    layer = bnb.nn.Linear4bit(128, 128, bias=False, compute_dtype=torch.float32, quant_type="nf4", **options)
    layer.weight.data = weights(first)
    return torch.nn.Sequential(layer).to("cpu")


def eight_bits(first):
    layer = bnb.nn.Linear8bitLt(128, 128, bias=False, has_fp16_weights=False)
    layer.weight.data = weights(first)
    return layer.to("cpu")


def failures(x):
    try:
        ts.check(x)
    except ts.NumericsError as error:
        return [finding.origin.tensor for finding in error.report.findings]
    return []


def without_own_state(model):
    """As FSDP leaves it."""
    model[0].weight = torch.nn.Parameter(model[0].weight.data, requires_grad=False)
    return model


FORMS = {
    "module": lambda model: model,
    "weight": lambda model: model[0].weight,
    "parameters": lambda model: list(model.parameters()),
    "quant_state": lambda model: model[0].weight.quant_state,
    "state dict": lambda model: {"model": model.state_dict()},
    "replaced weight": without_own_state,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_four_bits(form, nested, storage):
    healthy, harmed = (four_bits(first, compress_statistics=nested, quant_storage=storage) for first in (1.0, INF))
    assert healthy[0].weight.data.isnan().any() == storage.is_floating_point
    assert failures(FORMS[form](healthy)) == []
    assert failures(FORMS[form](harmed))


@pytest.mark.parametrize("path", ["code", "offset", "state2.absmax", "state2.code"])
def test_each_scale_is_read_and_named(path):
    model = four_bits()
    scale = model[0].weight.quant_state
    for name in path.split("."):
        scale = getattr(scale, name)
    scale.view(-1)[0] = torch.nan
    assert failures(model) == [f"x.0.weight.quant_state.{path}"]
    assert failures(model[0].weight) == [f"x.quant_state.{path}"]
    assert len(failures(model.state_dict())) == 1


def test_the_settings_in_a_state_dict_must_be_json():
    key = "weight.quant_state.bitsandbytes__fp4"
    assert failures({key: torch.tensor(list(json.dumps({}).encode()), dtype=torch.uint8)}) == []
    with pytest.raises(ValueError, match="not the JSON"):
        ts.check({key: torch.tensor([1, 2], dtype=torch.uint8)})


def test_the_other_calls():
    healthy, harmed = (four_bits(first, compress_statistics=False, quant_storage=torch.bfloat16) for first in (1, INF))
    assert ts.census(healthy[0].weight).finite and ts.census(harmed[0].weight).posinf == 1
    assert "NaN" not in ts.describe(healthy) + ts.describe(healthy[0].weight)
    with pytest.raises(ts.NumericsError, match=r"input weight\.quant_state\.absmax"):
        ts.checked(lambda weight: None)(harmed[0].weight)


def test_a_module_in_compiled_code():
    @torch.compile(backend="eager", fullgraph=True)
    def step(model, x):
        ts.check(model)
        return x + 1

    model = four_bits(quant_storage=torch.bfloat16).append(eight_bits(1.0))
    step(model, torch.ones(1))
    ts.flush()
    model[0].weight.quant_state.offset.fill_(INF)
    model[1].weight.SCB.fill_(INF)
    step(model, torch.ones(1))
    with pytest.raises(ts.NumericsError, match=r"(?s)0\.weight\.quant_state\.offset.*1\.weight\.SCB"):
        ts.flush()


def test_a_weight_that_is_not_yet_quantized():
    assert failures(bnb.nn.Params4bit(weights(INF))) == failures(bnb.nn.Int8Params(weights(INF))) == ["x"]


@pytest.mark.parametrize("first", [1.0, INF])
def test_a_parametrized_weight(first):
    layer = torch.nn.Linear(128, 128)
    layer.weight.data = weights(first)
    replace_parameter_4bit(layer, "weight")
    assert failures(layer) == ["x.parametrizations.weight.original.quant_state.absmax"] * (first == INF)


@pytest.mark.parametrize("first", [1.0, INF])
def test_eight_bits_before_and_after_a_forward_pass(first):
    layer, expected = eight_bits(first), ["x.weight.SCB"] * (first == INF)
    assert failures(layer) == expected
    assert bool(failures(layer.weight)) == bool(expected)
    layer(torch.ones(1, 128, dtype=torch.float16))
    assert layer.weight.SCB is None
    assert failures(layer) == expected


@pytest.mark.parametrize("first", [1.0, float("nan")])
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "float8", "int8", "nf4"])
def test_torchao(kind, first):
    from torchao import quantization
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    # PyTorch 2.8 needs a torchao before 0.18, which has it elsewhere.
    nf4 = quantization if hasattr(quantization, "to_nf4") else importlib.import_module("torchao.dtypes")
    quantize = {
        "mxfp4": lambda w: MXTensor.to_mx(w, torch.float4_e2m1fn_x2, 32),
        "nvfp4": lambda w: NVFP4Tensor.to_nvfp4(w, is_swizzled_scales=True),
        "float8": quantization.Float8Tensor.from_hp,
        "int8": lambda w: quantization.Int8Tensor.from_hp(w, quantization.PerRow()),
        "nf4": lambda w: nf4.to_nf4(w, 64, 16),
    }[kind]
    layer = torch.nn.Linear(128, 128)
    layer.weight = torch.nn.Parameter(quantize(weights(first).bfloat16()), requires_grad=False)
    assert [bool(failures(x)) for x in (layer, layer.weight, layer.state_dict())] == [first != 1] * 3
