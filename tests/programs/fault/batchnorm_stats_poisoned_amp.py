"""One loud batch overflows the fp16 stem; GradScaler skips the step so training looks healthy, but the BatchNorm
running stats stay NaN and only eval shows it.

After pytorch/pytorch#88474.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(16, 32)
        self.bn = nn.BatchNorm1d(32)
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        h = self.stem(x)  # origin
        h = self.bn(h)  # related
        return self.head(F.gelu(h))


data = torch.randn(30, 32, 16)
labels = data[..., :4].argmax(-1)
data[13, 5] = data[13, 5].sign() * 60000

model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.2)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
for step, (x, y) in enumerate(zip(data, labels, strict=True)):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(model(x), y)
    opt.zero_grad()
    scaler.scale(loss).backward()  # decoy
    scaler.step(opt)
    scaler.update()
    if step % 10 == 9:
        print("train", step, loss.item())

model.eval()
x = torch.randn(64, 16)
with torch.no_grad():
    print("val", F.cross_entropy(model(x), x[:, :4].argmax(-1)).item())
