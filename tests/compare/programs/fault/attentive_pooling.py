import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(576)
WIDTH = 20
stem, score, head = nn.Conv1d(8, WIDTH, 1), nn.Conv1d(WIDTH, 4, 1), nn.Linear(4 * WIDTH, 6)
mix = nn.Conv1d(WIDTH, WIDTH, 1)
frames = torch.randn(10, 12, 8)


def trained(frames):
    x = F.relu(stem(frames.mT))
    x = x + torch.tanh(mix(x))
    weights = score(x).mT.softmax(1)
    return head((x @ weights).flatten(1))


def dense(conv, x):
    return x @ conv.weight[..., 0].T + conv.bias


def streaming(frames):
    x = dense(stem, frames.transpose(0, 1).contiguous()).relu()
    x = x + dense(mix, x).tanh()
    scores = dense(score, x)
    weights = scores.softmax(1)
    pooled = (x[..., None] * weights[:, :, None]).sum(0)
    return head(pooled.flatten(1))


with torch.no_grad():
    embedding = (trained if "--reference" in sys.argv else streaming)(frames)
print(embedding)
