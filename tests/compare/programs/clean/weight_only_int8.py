import sys

import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

torch.manual_seed(728)
WIDTH, HEADS = 32, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.ff = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(F.layer_norm(x, (WIDTH,))).unflatten(-1, (3, HEADS, 16)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.ff(x)


model = nn.Sequential(nn.Embedding(60, WIDTH), *(Block() for _ in range(6)), nn.Linear(WIDTH, 30)).eval()
tokens = torch.randint(60, (2, 14))
if "--reference" not in sys.argv:
    quantize_(model.to(torch.bfloat16), Int8WeightOnlyConfig())
with torch.no_grad():
    logits = model(tokens)
print(logits)
