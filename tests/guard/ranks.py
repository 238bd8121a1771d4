"""For torchrun: `ranks.py cpu|cuda [trainers] [kill]`. Each rank writes what every case gave it to RANK.json."""

import gc
import json
import logging.handlers
import os
import signal
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensorsan as ts

DEVICE = sys.argv[1]
dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
MESH = init_device_mesh(DEVICE, (SIZE,))


def make(way):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2)).to(DEVICE)
    if way == "fsdp":
        fully_shard(model[0], mesh=MESH)
        fully_shard(model, mesh=MESH)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=DEVICE == "cuda")

    def step(x, fault):
        if fault == "in place":
            x.log_()
        y = model(x)
        loss = y.square().mean() / (fault != "forward")  # forward
        loss = loss + (y.square() * (fault != "backward")).sqrt().mean()  # backward
        loss.backward()
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return model, optimizer, step


def batch(number):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(number * SIZE + RANK)).to(DEVICE)


def state(model, optimizer):
    tensors = [*model.state_dict().values(), *(each for own in optimizer.state.values() for each in own.values())]
    return [(tensor.to_local() if hasattr(tensor, "to_local") else tensor).tolist() for tensor in tensors]


def planted(fault, number):
    return fault if (RANK, number) == (SIZE - 1, 2) else None


def raising(way, fault):
    model, optimizer, step = make(way)
    step = ts.guard(model, optimizer, dump=f"{way}-{fault}")(step)
    for number in range(4):
        try:
            step(batch(number), planted(fault, number))
        except ts.NumericsError as error:
            return {"raised at": number, "report": error.report.to_json()}
    return {}


def skipping(way, fault):
    model, optimizer, step = make(way)
    for number in (0, 1, 3, 4):
        step(batch(number), None)
    plain = state(model, optimizer)
    model, optimizer, step = make(way)
    step = ts.guard(model, optimizer, on_fault="skip")(step)
    dropped = [number for number in range(5) if step(batch(number), planted(fault, number)) is None]
    return {"dropped": dropped, "as if never seen": state(model, optimizer) == plain}


def collectives_of_a_healthy_step(way):
    model, optimizer, step = make(way)
    sent, all_reduce = [], dist.all_reduce
    dist.all_reduce = lambda tensor, *args, **kwargs: (sent.append(tensor.nbytes), all_reduce(tensor, *args, **kwargs))[
        1
    ]
    ts.guard(model, optimizer)(step)(batch(0), None)
    dist.all_reduce = all_reduce
    return sent


class Averaged(nn.Module):
    def forward(self, x):
        dist.all_reduce(mean := x.detach().mean())
        return x + 0 * mean


def spike(*first):
    """One row of the last rank's batch is far too large."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*first, nn.Linear(8, 4), nn.Linear(4, 1)).to(DEVICE))
    optimizer, events = torch.optim.SGD(model.parameters(), 0.01), []
    with ts.guard(model, optimizer, on_fault="skip", callback=events.append):
        for number in range(14):
            x = batch(number)
            x[1] *= 1e4 if (RANK, number) == (SIZE - 1, 12) else 1
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    found = [(event.step, event.report.findings[0]) for event in events if event.skipped]
    return [(step, each.origin.rank, each.origin.module, each.evidence) for step, each in found]


def trainers():
    from guard.test_integrations import fit, make_trainer, weights_after
    from guard.training import batches
    from tensorsan.integrations import guard_trainer

    def transformers(numbers, decorate, bad=None):
        return weights_after(decorate(make_trainer("out", "cpu", numbers, bad, ddp_backend="gloo")))

    def lightning(data, decorate):
        return fit(data, "cpu", decorate, "accumulating", strategy="ddp", devices=SIZE, use_distributed_sampler=False)

    gc.freeze()
    log.flush()
    data = batches(6, **({"backward": 2} if RANK else {}))
    same = [
        transformers(range(12), partial(guard_trainer, on_fault="skip"), bad=5)
        == transformers([*range(4), *range(8, 12)], lambda trainer: trainer),
        lightning(data, partial(guard_trainer, on_fault="skip"))
        == lightning(data[:2] + data[4:], lambda trainer: trainer),
    ]
    origins = [record.report.findings[0].origin for record in log.buffer]
    return {"as if never seen": same, "origins": [(each.op, each.rank, each.step) for each in origins]}


def harmed_trainers():
    """The weights go bad on every rank, and the buffer on the last alone."""
    from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

    from guard import harming

    def refusal(function, *args):
        try:
            function(*args)
        except ts.NumericsError as error:
            return error.report.findings[0].origin.rank
        return None

    found = []
    for name, harm in (("weight", "weight"), ("buffer", "mean" if RANK else None)):
        folder = Path(f"harmed-{name}")
        first = harming.hugging_face(folder / "first", harm, 3, ddp_backend="gloo")
        callbacks = [ModelCheckpoint(folder / "second", "{step}", every_n_train_steps=1)]
        callbacks += [OnExceptionCheckpoint(folder / "second")] * (name == "weight")
        second = harming.lightning_trainer(callbacks, 3, "skip", strategy="ddp", devices=SIZE)
        found.append([refusal(first.train), refusal(second.fit, harming.Module(harm))])
        alone = None if RANK else refusal(first.save_model, f"alone-{name}")
        dist.barrier()
        found[-1] += [sorted(path.name for path in folder.glob("*/*")), alone]
    return found


def sharded_save():
    """Only the last rank's shard goes bad."""
    import torch.distributed.checkpoint as dcp

    model, optimizer, step = make("fsdp")
    step = ts.guard(model, optimizer)(step)
    step(batch(0), None)
    if RANK == SIZE - 1:
        model[0].weight.data.to_local()[0] = torch.nan
    try:
        dcp.save(model.state_dict(), checkpoint_id="sharded")
    except dcp.CheckpointException as error:
        return [[rank, type(failure).__name__] for rank, (failure, _) in error.failures.items()]
    return None


logging.getLogger("tensorsan").addHandler(log := logging.handlers.BufferingHandler(100))
gc.freeze()  # writing up a finding walks the heap
results = {}
for way in ("ddp", "fsdp"):
    results[way] = collectives_of_a_healthy_step(way)
    for fault in ("forward", "backward", "in place"):
        results[f"{way} {fault}"] = raising(way, fault) | skipping(way, fault)
results["spike"], results["spike with a collective"] = spike(), spike(Averaged())
if "trainers" in sys.argv:
    results["trainers"] = trainers()
    results["harmed trainers"] = harmed_trainers()
results["sharded save"] = sharded_save()
Path(f"{RANK}.json").write_text(json.dumps(results))
if "kill" in sys.argv:
    # Else torchrun would race the guard to end the others.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raising("ddp", "kill")
dist.destroy_process_group()
