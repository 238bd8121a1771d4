import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(870)
WIDTH, VOCAB = 24, 40
embed, cell, head = nn.Embedding(VOCAB, WIDTH), nn.GRUCell(WIDTH, WIDTH), nn.Linear(WIDTH, VOCAB)
reference = "--reference" in sys.argv
nn.ModuleList([embed, cell, head]).to(torch.float32 if reference else torch.bfloat16)


def manual(x, hidden):
    a, b = F.linear(x, cell.weight_ih, cell.bias_ih), F.linear(hidden, cell.weight_hh, cell.bias_hh)
    reset, update = (a[:, : 2 * WIDTH] + b[:, : 2 * WIDTH]).sigmoid().chunk(2, -1)
    return torch.lerp(torch.tanh(a[:, 2 * WIDTH :] + reset * b[:, 2 * WIDTH :]), hidden, update)


tokens, draws = torch.randint(VOCAB, (3,)), torch.rand(16, 3, 1)
hidden, history = torch.zeros(3, WIDTH, dtype=head.weight.dtype), []
with torch.no_grad():
    for draw in draws:
        hidden = (cell if reference else manual)(embed(tokens), hidden)
        logits = head(hidden).float() * 4
        chances, order = logits.softmax(-1).sort(descending=True)
        chances = chances * (chances.cumsum(-1) - chances < 0.9)
        picked = (chances.cumsum(-1) < draw * chances.sum(-1, keepdim=True)).sum(-1, keepdim=True)
        tokens = order.gather(1, picked).squeeze(1)
        history.append(logits)
print(torch.stack(history))
