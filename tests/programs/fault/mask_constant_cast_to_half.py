"""The cast to float16 turns the -1e9 buffer into -Inf, and the mask then computes 0 * -Inf on every real token.

After NVIDIA/apex#93.
"""

import torch
from torch import nn

torch.manual_seed(0)


class AttentionPool(nn.Module):
    def __init__(self, vocab, dim):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.score = nn.Linear(dim, 1)
        self.classify = nn.Linear(dim, 3)
        self.register_buffer("mask_value", torch.tensor(-1e9))

    def forward(self, ids, mask):
        x = self.embed(ids)
        bias = (1 - mask.to(x.dtype)) * self.mask_value  # related
        weights = (self.score(x).squeeze(-1) + bias).softmax(-1)
        return self.classify((weights[..., None] * x).sum(1))


ids = torch.randint(1, 40, (3, 6))
mask = torch.arange(6) < torch.tensor([6, 4, 2])[:, None]
model = AttentionPool(40, 16).eval()

with torch.inference_mode():
    print("fp32", model(ids, mask).softmax(-1)[0].tolist())

model.half()  # origin
with torch.inference_mode():
    print("fp16", model(ids, mask).softmax(-1)[0].tolist())
