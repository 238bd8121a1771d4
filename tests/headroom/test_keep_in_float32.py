"""`ts.keep_in_float32` gives the model that `headroom` judged."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn

import tensorsan as ts
from headroom.test_pytorch import X, between_layers, norm


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16)
        self.up.weight.data *= 1e5

    def forward(self, x):
        return self.down(input=norm(self.up(input=x).float()).to(x.dtype))


def fused():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model.linear1.weight.data *= 2e5
    return model


MODELS = {"healthy": lambda: between_layers(norm), "norm": lambda: between_layers(norm, 1000)}
MODELS |= {"keywords": ByKeyword, "fused": fused}


@pytest.mark.parametrize(
    "options", [{}, {"conversion": "autocast"}, {"dtype": torch.bfloat16}, {"dtype": "float8"}], ids=str
)
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_its_error_is_that_of_the_report(name, options):
    torch.manual_seed(0)
    model, x = MODELS[name]().eval(), X[None]
    headroom, reference = ts.headroom(model, [(x,)], **options).headroom, model(x).double()
    assert ts.keep_in_float32(model, headroom.keep, **options) is model
    error = (model(x).double() - reference).norm() / reference.norm()
    assert error.item() == pytest.approx(headroom.error, rel=1e-3, abs=3e-7)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("conversion", ["cast", "autocast"])
def test_the_model_can_be_copied_pickled_compiled_and_exported(conversion):
    model = ts.keep_in_float32(ByKeyword(), ["up"], conversion=conversion)
    assert list(inspect.signature(model.down.forward).parameters) == ["input"]
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    expected = model(X)
    assert torch.equal(torch.export.export(model, (X,)).module()(X), expected)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(X), expected)
    model.down.weight.data.zero_()
    assert all(torch.equal(each(X), expected) for each in copies)


def test_the_float32_weights_are_let_go():
    model = ByKeyword()
    weight = weakref.ref(model.down.weight)
    ts.keep_in_float32(model, ["up"])
    gc.collect()
    assert (weight(), model.down.weight.dtype, model.up.weight.dtype) == (None, torch.float16, torch.float32)


@pytest.mark.parametrize(
    ("model", "keep", "problem"),
    [
        (ByKeyword(), ["up", "upp"], "ByKeyword has no module 'upp'"),
        (ByKeyword(), "up", "keep is a list"),
        (ByKeyword(), ts.Report(), "report.headroom.keep, not Report"),
        (ByKeyword().half(), [], "up.weight is torch.float16"),
        ("model.onnx", [], "pass write="),
    ],
)
def test_wrong_calls(model, keep, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        ts.keep_in_float32(model, keep)
