"""Some clips are too short for their transcripts, and `zero_infinity` drops their loss and gradient as intended."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(8, 12)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
criterion = nn.CTCLoss(zero_infinity=True)
for step in range(4):
    log_probs = model(torch.randn(20, 4, 8)).log_softmax(-1)
    loss = criterion(log_probs, torch.randint(1, 12, (4, 6)), torch.tensor([20, 18, 4, 20]), torch.tensor([6, 2, 6, 4]))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
