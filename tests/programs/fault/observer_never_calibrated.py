"""One expert saw no calibration data, so its observer still holds its starting values when it is converted."""

import torch
from torch import nn

torch.manual_seed(0)


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("low", torch.tensor(float("inf")))  # related
        self.register_buffer("high", torch.tensor(float("-inf")))

    def forward(self, x):
        self.low.copy_(torch.minimum(self.low, x.min()))
        self.high.copy_(torch.maximum(self.high, x.max()))
        return x

    def zero_point(self):
        scale = (self.high - self.low) / 255
        offset = -self.low / scale  # origin
        return offset.round().to(torch.int32)


observers = nn.ModuleList(Observer() for _ in range(3))
for observer in observers[:2]:
    observer(torch.randn(64))
print([observer.zero_point().item() for observer in observers])
