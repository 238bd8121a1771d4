import torch
from torch import nn

torch.manual_seed(550)
encoder = nn.Sequential(nn.Linear(10, 48), nn.GELU(), nn.Linear(48, 16), nn.LayerNorm(16)).to(torch.bfloat16)
decoder = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 4)).to(torch.bfloat16)
codebook = torch.randn(128, 16)
frames = torch.randn(400, 10).to(torch.bfloat16)
with torch.no_grad():
    latent = encoder(frames)
    distances = (latent.float()[:, None] - codebook).square().sum(-1)
    codes = distances.argmin(-1)
    rebuilt = decoder(codebook[codes].to(latent.dtype))
print(rebuilt)
