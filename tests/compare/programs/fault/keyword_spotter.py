import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(755)
WIDTH = 12
convs = [nn.Conv1d(size, WIDTH, 3, padding=1) for size in (5, WIDTH, WIDTH)]
norms = [nn.BatchNorm1d(WIDTH).eval() for _ in convs]
for norm in norms:
    norm.running_mean.normal_(0, 0.2)
    norm.running_var.uniform_(0.2, 1.0)
    nn.init.normal_(norm.weight, 1.0, 0.2)
    nn.init.normal_(norm.bias, 0.0, 0.2)
head = nn.Linear(WIDTH, 6)


def fold(conv, norm):
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    weight = conv.weight * scale[:, None, None]
    bias = conv.bias - norm.running_mean * scale + norm.bias
    return weight, bias


x = torch.randn(6, 5, 24)
with torch.no_grad():
    for conv, norm in zip(convs, norms):
        if "--reference" in sys.argv:
            x = F.relu(norm(conv(x)))
        else:
            x = F.conv1d(x, *fold(conv, norm), padding=1).clamp_min(0)
    logits = head(x.amax(-1))
print(logits)
