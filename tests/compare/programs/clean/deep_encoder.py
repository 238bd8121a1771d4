import torch
from torch import nn

torch.manual_seed(411)
WIDTH = 32
layers = [nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, "gelu", batch_first=True, norm_first=True) for _ in range(36)]
model = nn.Sequential(nn.Embedding(100, WIDTH), *layers, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 20))
model = model.to(torch.bfloat16)
tokens = torch.randint(100, (2, 16))
with torch.no_grad():
    logits = model(tokens)
print(logits)
