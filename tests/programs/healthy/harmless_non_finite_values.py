"""Non-finite values that a healthy program holds and even prints."""

import torch
from _digest import digest
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), 0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
for step in range(5):
    opt.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.randn(2, 4)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.unscale_(opt)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(opt)
    scaler.update()
    print(step, norm.item(), scaler.get_scale())
print(digest(*model.parameters()))

# The allocator hands this memory out again, NaNs and all.
litter = [torch.full((64,), float("nan")) for _ in range(50)]
del litter
buffer = torch.empty(64)
buffer[:32] = 1
print("half written", buffer[:32].sum().item(), buffer[:32].tolist()[:1])
buffer = torch.empty(64)
torch.add(torch.ones(64), 1, out=buffer)
print("out", buffer.sum().item())
for _ in range(3):
    litter = torch.full((64,), float("nan"))
    del litter
    buffer = torch.empty(64)
    buffer[:32] = 1.0
    print("reused", buffer[:32].sum().item())

unread, ones = torch.full((1, 2, 2), float("nan")), torch.ones(1, 2, 2)
print("beta=0", torch.baddbmm(unread, ones, ones, beta=0).sum().item())
x = torch.tensor([1.0, float("nan")])
print("missing", x.nanmean().item(), torch.where(x.isnan(), 0, x).tolist())
torch.use_deterministic_algorithms(True)
buffer = torch.empty(4)
buffer[:2] = 1
print("filled with NaN", buffer[:2].tolist())
print("sentinel", torch.tensor(float("inf")).item())
scores = torch.randn(3, 3).masked_fill(torch.ones(3, 3).triu(1).bool(), float("-inf"))
print("mask", digest(scores.softmax(-1)))

shared = torch.ones(2)
array = shared.numpy()
array[0] = float("nan")
array[0] = 3
print("repaired by NumPy", shared.sum().item())
