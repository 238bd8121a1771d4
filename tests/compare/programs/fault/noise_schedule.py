import torch
from torch import nn

torch.manual_seed(100)
WIDTH = 12
net = nn.Sequential(nn.Conv2d(3, WIDTH, 3, padding=1), nn.GroupNorm(3, WIDTH), nn.SiLU(), nn.Conv2d(WIDTH, 3, 1))
net = net.eval().to(torch.bfloat16)
images, noise = torch.randn(2, 8, 3, 8, 8).to(torch.bfloat16)
steps = torch.tensor([20, 45, 60, 80, 95, 120, 150, 200])
betas = torch.linspace(1e-4, 0.02, 1000)
alphas = (1 - betas).to(images.dtype)
kept = alphas.cumprod(0).float()
signal, spread = kept.sqrt()[steps, None, None, None], (1 - kept).sqrt()[steps, None, None, None]
with torch.no_grad():
    noisy = (signal * images + spread * noise).to(images.dtype)
    guess = net(noisy)
    mirrored = net(noisy.flip(-1).flip(-1) * 1.001)
    guided = guess + 0.1 * (guess - mirrored)
    restored = (noisy - spread * guided) / signal
print(restored)
