import sys

import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

torch.manual_seed(14)
WIDTH = 32
stem, head = nn.Linear(12, WIDTH), nn.Linear(WIDTH, 8)
blocks = nn.ModuleList(
    nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)) for _ in range(3)
)
inputs = torch.randn(24, 12)
with torch.no_grad():
    for block in blocks:
        block[0].weight.uniform_(0.5, 4.0)
        block[0].bias.normal_(0, 0.4)
    if "--reference" not in sys.argv:
        for norm, up, *_ in blocks:
            factors = norm.weight.abs().sqrt()
            norm.weight.div_(factors)
            up.weight.mul_(factors)
        quantize_(blocks, Int8WeightOnlyConfig())
    x = stem(inputs)
    for block in blocks:
        x = x + block(x)
    logits = head(x)
print(logits)
