"""Fails when PyTorch moves a part of its private API that the tracer stands on."""

import functools
import importlib
import sys

import pytest
import torch

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.inductor import private as inductor
from tensorsan._trace.ops import listed_names


@pytest.mark.parametrize(
    "target",
    [
        *private.SHARING,
        private.BACKWARD,
        private.NEXT_BATCH,
        private.RECEIVE_BATCH,
        private.PIN_BATCH,
        private.WORKER_BEGINS,
        private.EXPORT_SAVE,
        *private.SCRIPT_SAVES,
        inductor.CALL,
        inductor.GRAPH_RUN,
        inductor.COPY_INPUTS,
    ],
)
def test_what_is_wrapped_is_there(target):
    module, path = target
    assert callable(functools.reduce(getattr, path.split("."), importlib.import_module(module)))


def test_the_frames_that_are_looked_for_are_on_the_stack():
    codes = set()

    def note(*_):
        frame = sys._getframe()
        while frame:
            codes.add(frame.f_code)
            if frame.f_code is private.MODULE_CALL:
                assert frame.f_locals["self"] is module
            frame = frame.f_back

    module = torch.nn.Linear(1, 1)
    module.register_forward_hook(note)
    module.weight.register_hook(note)
    torch.optim.SGD(module.parameters()).step(lambda: module(torch.ones(1)).sum().backward())
    assert {private.MODULE_CALL, private.MODULE_ENTRY, private.RUN_BACKWARD, private.OPTIMIZER_STEP} <= codes


def test_a_node_has_the_number_that_its_op_saw():
    y = torch.ones(1, requires_grad=True).sin()
    seen = [private.next_node_number() - 1]
    y.register_hook(lambda _: seen.append(private.node_number(private.running_node())))
    y.backward()
    assert seen[0] == seen[1]
    assert private.running_node() is None


def test_a_storage_keeps_an_attribute_and_its_views_share_it():
    x = torch.ones(4)
    x.untyped_storage().note = 1
    assert x[1:].untyped_storage().note == 1


def test_composites_are_told_from_kernels():
    aten = torch.ops.aten
    assert private.is_composite(aten.linear.default)
    assert not private.is_composite(aten.mm.default)
    assert private.is_higher_order(torch.ops.higher_order.cond)


def test_tensors_without_data_have_no_parts():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    shrunk = torch.ones(4)
    shrunk.untyped_storage().resize_(8)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    for tensor in (freed, shrunk, fake, torch._efficientzerotensor(2)):
        assert private.dense_parts(tensor) == []
    assert private.dense_parts(torch.ones(2, device="meta")) == []
    assert private.dense_parts(torch.eye(2).to_sparse())[0].tolist() == [1, 1]


def test_every_op_of_the_table_exists():
    newer = {"_cudnn_attention_backward"} if torch.__version__ < "2.9" else set()
    names = set(listed_names()) - newer
    assert not [name for name in names if not (hasattr(torch.ops.aten, name) or hasattr(torch.ops.aten, f"{name}_"))]


def test_modules_show_their_parts():
    model = torch.nn.Sequential(torch.nn.ReLU())
    half_built = torch.nn.ReLU.__new__(torch.nn.ReLU)
    assert private.children_of(model) == {"0": model[0]} and private.children_of(half_built) == {}
    assert private.is_built(model) and not private.is_built(half_built)
    assert list(private.children_of(torch.compile(model, backend="eager"))) == [private.COMPILED_CHILD]
