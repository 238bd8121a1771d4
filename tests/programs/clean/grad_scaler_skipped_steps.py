"""The loss scale starts high, the first gradients overflow and the logged grad norm is non-finite, but GradScaler
skips those steps and training converges.

After espnet/espnet#3237.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1))
opt = torch.optim.AdamW(model.parameters(), lr=0.03)
scaler = torch.amp.GradScaler("cpu")
truth = torch.randn(16, 1)

for step in range(40):
    x = torch.randn(32, 16)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.mse_loss(model(x), x @ truth)
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(opt)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    scaler.step(opt)
    scaler.update()
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.3f} grad_norm {norm.item():.3f} scale {scaler.get_scale()}")
