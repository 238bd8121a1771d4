import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(168)
WIDTH = 20
front = nn.Sequential(nn.Linear(13, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU())
lstm, head = nn.LSTM(WIDTH, WIDTH, batch_first=True), nn.Linear(WIDTH, 7)
frames = torch.randn(3, 14, 13)


def cell(x, hidden, memory):
    weight = torch.cat([lstm.weight_ih_l0, lstm.weight_hh_l0], 1)
    gates = F.linear(torch.cat([x, hidden], 1), weight, lstm.bias_ih_l0 + lstm.bias_hh_l0)
    forget, admit, fresh, emit = gates.chunk(4, 1)
    memory = forget.sigmoid() * memory + admit.sigmoid() * fresh.tanh()
    return emit.sigmoid() * memory.tanh(), memory


with torch.no_grad():
    features = front(frames)
    if "--reference" in sys.argv:
        states = lstm(features)[0]
    else:
        hidden, memory, outputs = torch.zeros(3, WIDTH), torch.zeros(3, WIDTH), []
        for x in features.unbind(1):
            hidden, memory = cell(x, hidden, memory)
            outputs.append(hidden)
        states = torch.stack(outputs, 1)
    logits = head(states)
print(logits)
