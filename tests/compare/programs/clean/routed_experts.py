import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(110)
WIDTH, EXPERTS = 24, 8


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 32) / 5)
        self.down = nn.Parameter(torch.randn(EXPERTS, 32, WIDTH) / 8)

    def dense(self, x):
        best, chosen = self.router(x).softmax(-1).topk(2)
        gates = x.new_zeros(len(x), EXPERTS).scatter(1, chosen, best / best.sum(-1, keepdim=True))
        return torch.einsum("te,etw->tw", gates, F.silu(x @ self.up) @ self.down)

    def grouped(self, x):
        best, chosen = self.router(x).float().topk(2)
        order = chosen.flatten().argsort(stable=True)
        parts = x[order // 2].split(chosen.flatten().bincount(minlength=EXPERTS).tolist())
        results = torch.cat([F.silu(part @ up) @ down for part, up, down in zip(parts, self.up, self.down)])
        return (results[order.argsort()].view(-1, 2, WIDTH) * best.softmax(-1)[..., None]).sum(1).to(x.dtype)


embed, head, layers = nn.Embedding(400, WIDTH), nn.Linear(WIDTH, 12), nn.ModuleList(Mixture() for _ in range(3))
reference = "--reference" in sys.argv
nn.ModuleList([embed, head, layers]).to(torch.float32 if reference else torch.bfloat16)
with torch.no_grad():
    x = embed(torch.randperm(400)[:320])
    for layer in layers:
        normed = F.rms_norm(x, (WIDTH,), eps=1e-6)
        x = x + (layer.dense(normed) if reference else layer.grouped(normed))
    logits = head(x)
print(logits)
