"""The scale comes from earlier batches, a larger batch exceeds the fp8 range, and the cast gives NaN with no Inf
stage (e4m3fnuz, because e4m3fn saturates in torch 2.13).

After meta-pytorch/float8_experimental#33.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
FP8 = torch.float8_e4m3fnuz


class Fp8Linear(nn.Linear):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.register_buffer("amax", torch.tensor(4.0))

    def forward(self, x):
        scale = torch.finfo(FP8).max / (2 * self.amax)
        scaled = x.detach() * scale
        packed = scaled.to(FP8)  # origin
        restored = packed.float() / scale
        self.amax.copy_(torch.maximum(0.9 * self.amax, x.detach().abs().max()))
        return F.linear(x + (restored - x).detach(), self.weight, self.bias)


model = nn.Sequential(Fp8Linear(16, 32), nn.GELU(), Fp8Linear(32, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step, gain in enumerate([1.0, 1.1, 0.9, 1.0, 1.2, 4.0, 1.0, 1.0]):
    x = torch.randn(32, 16) * gain
    loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
