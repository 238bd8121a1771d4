"""A program for two ranks: `ranks.py ddp|fsdp|by-hand healthy|faulty`."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

way, health = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
if way == "fsdp":
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
elif way == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=way != "fsdp")
best = torch.tensor(float("inf"))
dist.broadcast(best, 0)
assert best.item() > 0
torch.manual_seed(rank)
for step in range(4):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
        y = model(torch.randn(4, 8)).float()
    # The scaled gradients overflow on one rank only.
    loss = (y - (1000 if (rank, step) == (1, 1) else 0)).square().mean()
    if health == "faulty" and (rank, step) == (1, 2):
        loss = loss + (y * 0).sqrt().sum()  # origin
    scaler.scale(loss).backward()
    if way == "by-hand":
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
dist.destroy_process_group()
