"""One clip has fewer frames than its transcript has letters, so no alignment exists and the CTC loss is Inf."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(8, 12)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(6):
    log_probs = model(torch.randn(20, 4, 8)).log_softmax(-1)
    letters = torch.randint(1, 12, (4, 6))
    frames = torch.tensor([20, 18, 4 if step == 3 else 16, 20])
    loss = F.ctc_loss(log_probs, letters, frames, torch.full((4,), 6), blank=0)  # origin
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
