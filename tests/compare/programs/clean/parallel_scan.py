import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(108)
WIDTH, LENGTH = 16, 32


def stepwise(keep, fresh):
    state, states = torch.zeros_like(fresh[:, 0]), []
    for a, b in zip(keep.unbind(1), fresh.unbind(1)):
        state = a * state + b
        states.append(state)
    return torch.stack(states, 1)


def doubling(keep, fresh):
    for shift in (1, 2, 4, 8, 16):
        fresh = fresh + keep * F.pad(fresh, (0, 0, shift, -shift))
        keep = keep * F.pad(keep, (0, 0, shift, -shift), value=1.0)
    return fresh


scan = stepwise if "--reference" in sys.argv else doubling
embed, head = nn.Embedding(40, WIDTH), nn.Linear(WIDTH, 8)
layers = [(nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(4)]
with torch.no_grad():
    x = embed(torch.randint(40, (2, LENGTH)))
    for project, out in layers:
        gate, value = project(F.rms_norm(x, (WIDTH,))).chunk(2, -1)
        keep = torch.sigmoid(gate + 1)
        x = x + out(scan(keep, (1 - keep) * value))
    logits = head(x)
print(logits)
