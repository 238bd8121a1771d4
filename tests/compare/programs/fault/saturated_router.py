import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(124)
WIDTH, EXPERTS = 24, 8
embed, head = nn.Embedding(200, WIDTH).to(torch.bfloat16), nn.Linear(WIDTH, 10).to(torch.bfloat16)
router = nn.Linear(WIDTH, EXPERTS)
nn.init.normal_(router.weight, std=0.3)
nn.init.constant_(router.bias, 7.0)
up = (torch.randn(EXPERTS, WIDTH, 32) / 5).to(torch.bfloat16)
down = (torch.randn(EXPERTS, 32, WIDTH) / 4).to(torch.bfloat16)
with torch.no_grad():
    x = embed(torch.randperm(200)[:32])
    normed = F.rms_norm(x, (WIDTH,), eps=1e-6)
    norm_gap = normed.square().mean(-1) - 1
    logits = router(normed.float())
    affinity = torch.sigmoid(logits).to(x.dtype)
    best, chosen = affinity.topk(2)
    gates = torch.zeros_like(affinity).scatter(1, chosen, best / best.sum(-1, keepdim=True)).to(x.dtype)
    x = x + torch.einsum("te,etw->tw", gates, F.silu(normed @ up) @ down)
    outputs = head(x)
print(outputs)
