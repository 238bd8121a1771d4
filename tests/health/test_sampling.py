"""Sampling changes nothing, holds nothing, and copes with every kind of parameter."""

import gc
import random
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from health import programs
from health.programs import BF16, FAULTS, FP16, HEALTHY, Run, regression
from health.watching import PLACE, Watcher
from tensorsan._frontends.torch import health_readback
from tensorsan._trace.thresholds import FIRST_SAMPLED_UPDATES, SAMPLE_PERIOD
from tensorsan._tracers.health import TrainingHealth


def numbered(weights):
    return [f"w{number}" for number in range(len(weights))]


def steps_on_noise(optimizer, steps=4, health=None):
    health = health or TrainingHealth(numbered)
    for step in range(steps):
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad = torch.randn_like(weight)
        health.before_update(optimizer, step, lambda: PLACE)
        optimizer.step()
        health.after_update(optimizer, 1.0)
    health.flush()
    return health.news()


def outcome(run):
    state = [value for each in run.optimizer.state.values() for value in each.values()]
    tensors = [*run.model.parameters(), *(each for each in state if torch.is_tensor(each)), torch.get_rng_state()]
    return [each.tolist() for each in tensors], random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("name", ["float16 autocast with a scaler", "sparse embedding", "pure bfloat16"])
def test_a_watched_run_is_the_plain_run_to_the_bit(name):
    plain = HEALTHY[name]()
    plain.train(3)
    assert outcome(plain) == outcome(Watcher(HEALTHY[name]()).train(3).run)


def test_a_dispatch_mode_sees_no_op_of_it():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen[-1].append(op)
            return op(*args, **kwargs or {})

    seen = []
    for health in (None, TrainingHealth(numbered)):
        run = regression(autocast=FP16)
        if health:
            run.optimizer.register_step_pre_hook(lambda o, *_, h=health: h.before_update(o, 0, lambda: PLACE))
            run.optimizer.register_step_post_hook(lambda o, *_, h=health: h.after_update(o, 1.0))
        seen.append([])
        with Ops():
            run.train(2)
    health.flush()
    assert "gradient_flushed" in health.news().figures
    assert seen[0] == seen[1]


def test_few_updates_are_sampled():
    sampled = Watcher(regression()).train(2 * SAMPLE_PERIOD + 1).figures
    assert list(sampled) == [*range(FIRST_SAMPLED_UPDATES), SAMPLE_PERIOD, 2 * SAMPLE_PERIOD]


def test_it_holds_no_optimizer_and_leaves_no_patch():
    gc.collect()
    backward, health, run = torch.autograd._engine_run_backward, TrainingHealth(numbered), regression()
    run.train(1)
    health.before_update(run.optimizer, 0, lambda: PLACE)
    health.after_update(run.optimizer, 1.0)
    health.before_update(run.optimizer, 1, lambda: PLACE)
    alive = weakref.ref(run.optimizer), weakref.ref(run.model[0].weight)
    del run
    assert [each() for each in alive] == [None, None]
    assert torch.autograd._engine_run_backward is not backward
    del health
    assert torch.autograd._engine_run_backward is backward


def test_an_update_that_was_called_off_is_not_judged():
    health, run = TrainingHealth(numbered), regression(dtype=BF16)
    run.train(1)
    for step in range(4):
        health.before_update(run.optimizer, step, lambda: PLACE)
        health.cancel(run.optimizer)
        health.after_update(run.optimizer, 1.0)
    assert not health.news()


def test_samples_that_arrive_late_are_judged_at_a_later_call(monkeypatch):
    def late(readback, wait=False):
        asked[readback] = asked.get(readback, 0) + 1
        return wait or asked[readback] > 2

    asked = {}
    monkeypatch.setattr(health_readback.Readback, "has_arrived", late)
    watcher = Watcher(regression(autocast=FP16, changes={SAMPLE_PERIOD + 1: programs.set_loss_factor(1e-9)}))
    watcher.run.train(SAMPLE_PERIOD + 50)
    assert watcher.causes == ["gradient_underflow"]


@pytest.mark.parametrize(
    "weight",
    [
        torch.ones(()),
        torch.ones(40, 50).t(),
        torch.ones(4, 8, 3, 3).to(memory_format=torch.channels_last),
        torch.ones(5000)[7:],
    ],
    ids=["scalar", "transposed", "channels last", "offset"],
)
def test_any_dense_layout_is_sampled(weight):
    odd = [torch.ones(0, 3), torch.ones(3, dtype=torch.complex64), torch.ones(8, 8)[:, ::2]]
    for dtype, causes in ((BF16, ["update_lost"]), (torch.float64, [])):
        news = steps_on_noise(torch.optim.Adam(map(nn.Parameter, [weight.to(dtype), *odd]), 1e-4))
        assert ([finding.cause for finding in news.findings], news.warnings) == (causes, ())
        assert news.figures


def test_the_parameters_of_a_large_model_take_turns_and_stand_for_the_rest():
    frozen = [nn.Parameter(torch.ones(8, dtype=BF16)) for _ in range(180)]
    moving = [nn.Parameter(torch.zeros(12, dtype=BF16)) for _ in range(16)]
    news = steps_on_noise(torch.optim.SGD(frozen + moving, 1e-5))
    assert news.figures["update_lost"] == pytest.approx(180 * 8 / (180 * 8 + 16 * 12), abs=0.05)


def test_a_closure_is_followed():
    model, x = nn.Linear(8, 1).to(BF16), torch.randn(16, 8, dtype=BF16)
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)
    watcher = Watcher(Run(model, optimizer, None, None))
    for _ in range(3):
        optimizer.zero_grad()
        optimizer.step(lambda: model(x).square().mean().backward())
    watcher.health.flush()
    assert watcher.causes == ["update_lost"]


def test_the_local_shards_of_dtensors_are_sampled():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (2,))
        shards = {(128, 4): torch.randn(64, 4, dtype=BF16), (1, 4): torch.ones(0, 4, dtype=BF16)}
        weights = [
            nn.Parameter(DTensor.from_local(shard, mesh, [Shard(0)], shape=torch.Size(shape), stride=(4, 1)))
            for shape, shard in shards.items()
        ]
        optimizer, health = torch.optim.AdamW(weights, 1e-6), TrainingHealth(numbered)
        for step in range(3):
            for weight in weights:
                weight.grad = weight.detach().clone()
            health.before_update(optimizer, step, lambda: PLACE)
            optimizer.step()
            health.after_update(optimizer, 1.0)
    finally:
        torch.distributed.destroy_process_group()
    news = health.news()
    assert ([finding.origin.tensor for finding in news.findings], news.warnings) == (["w0"], ())


def test_a_failure_of_its_own_is_one_warning():
    news = steps_on_noise(regression().optimizer, health=TrainingHealth(lambda weights: []))
    assert [note.what.partition(":")[0] for note in news.warnings] == ["The health of training is not checked"]


def test_numpy_may_be_set_to_raise():
    with np.errstate(all="raise"):
        assert Watcher(FAULTS["float16 fused AdamW"].make()).train(2).harmful


# The GPU tests do not need bitsandbytes.
GPU_RUNS = {
    name: fault
    for name, fault in FAULTS.items()
    if fault.make.func is programs.language_model and not fault.begins and "8-bit" not in name
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_RUNS)
def test_a_fault_is_found_on_a_gpu(name):
    assert GPU_RUNS[name].cause in Watcher(GPU_RUNS[name].make(device="cuda")).train(12).causes


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in HEALTHY if name not in ("PPO", "sparse embedding")])
def test_a_healthy_run_on_a_gpu_has_no_finding(name):
    watcher = Watcher(HEALTHY[name](device="cuda")).train(90)
    assert not watcher.findings
    assert not [each for each in watcher.warnings if "frozen" not in each]
    assert 2 * SAMPLE_PERIOD in watcher.figures or name == "float16 autocast with a scaler"


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}, {"fused": True, "capturable": True}])
def test_a_gpu_is_never_waited_for_and_little_memory_is_taken(options):
    weights = [nn.Parameter(torch.randn(512, 512, device="cuda", dtype=BF16)) for _ in range(200)]
    rate = torch.tensor(1e-6, device="cuda") if "capturable" in options else 1e-6
    optimizer, health = torch.optim.AdamW(weights, rate, **options), TrainingHealth(numbered)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    extra = []

    def unwaited(call):
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        extra.append(torch.cuda.max_memory_allocated() - usual)

    usual = torch.cuda.memory_allocated()
    for step in range(4):
        unwaited(partial(health.before_update, optimizer, step, lambda: PLACE))
        optimizer.step()
        unwaited(partial(health.after_update, optimizer, 1.0))
    health.flush()
    news = health.news()
    assert ([finding.cause for finding in news.findings], news.warnings) == (["update_lost"], ())
    assert max(extra) < 16 << 20
