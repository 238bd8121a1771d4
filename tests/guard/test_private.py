"""Fails when PyTorch moves what _guard/torch/private.py uses."""

import importlib

import safetensors.torch
import torch

from guard.training import Run, batches
from tensorsan._guard.torch import private


def test_tensors_and_modules():
    tensor, module = torch.zeros(2), torch.nn.BatchNorm1d(2)
    private.copy_all([tensor], [torch.ones(2)])
    assert (tensor.tolist(), private.version(tensor)) == ([1, 1], 1)
    assert private.buffer_table(module)["running_mean"] is module.running_mean
    module.register_buffer("scratch", tensor, persistent=False)
    assert private.unsaved_buffers(module) == {"scratch"}
    assert vars(safetensors.torch).keys() & private.SAFETENSORS_FLATTEN
    assert private.never_traced(lambda: 1)() == 1


def test_compiler_of_graphs():
    module, kind, method = private.GRAPH_COMPILER
    assert callable(getattr(getattr(importlib.import_module(module), kind), method))


def test_scaler():
    run, scaler = Run(), torch.amp.GradScaler("cpu", 8.0)
    scaler.scale(run.loss(*batches(1))).backward()
    assert (private.scale_of(scaler).item(), private.has_unscaled(scaler)) == (8, False)
    scaler.unscale_(run.optimizer)
    assert private.has_unscaled(scaler)
    private.forget_step(scaler)
    assert not private.has_unscaled(scaler)


def test_flag_calls_a_fused_update_off(device):
    run, (batch,) = Run(device, "fused"), batches(1, device)
    run.step(batch)
    run.guard()
    assert private.takes_found_inf(run.optimizer)
    run.loss(batch).backward()
    before = run.state()
    run.optimizer.found_inf = torch.ones((), device=device)
    private.step_without_hooks(run.optimizer)
    assert run.state() == before
    del run.optimizer.found_inf
    private.step_without_hooks(run.optimizer)
    assert run.state() != before
