import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(424)
WIDTH = 16


@torch.library.custom_op("strided_kernel::peak", mutates_args=(), tags=torch.Tag.flexible_layout)
def peak(x: torch.Tensor) -> torch.Tensor:
    batch, channels, height, width = x.shape
    planes = x.as_strided((batch, channels, height * width), (channels * height * width, height * width, 1))
    return planes.amax(-1)


@peak.register_fake
def _(x):
    return x.new_empty(x.shape[:2])


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, WIDTH, 3, padding=1), nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, images):
        x = self.second(F.relu(self.first(images)))
        pooled = peak(x)
        return self.head(pooled)


model = torch.compile(Detector().eval())
with torch.no_grad():
    logits = model(torch.randn(4, 3, 8, 8))
print(logits)
