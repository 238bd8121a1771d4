import torch
from torch import nn

torch.manual_seed(689)
WIDTH, NODES, EDGES = 12, 60, 4000
encode = nn.Sequential(nn.Linear(5, WIDTH), nn.Softplus()).to(torch.bfloat16)
decode = nn.Sequential(nn.Linear(WIDTH, 24), nn.SiLU(), nn.Linear(24, 4)).to(torch.bfloat16)
features = torch.randn(NODES, 5).to(torch.bfloat16)
senders, receivers = torch.randint(NODES, (EDGES,)), torch.randint(4, (EDGES,))
with torch.no_grad():
    x = encode(features)
    x = x + 0.01 * (torch.tanh(x / 16) * 16 - x)
    messages = x[senders]
    inbox = x.new_zeros(4, WIDTH)
    summed = inbox.index_put((receivers,), messages, accumulate=True)
    means = summed.float() / receivers.bincount()[:, None]
    outputs = decode(means.to(x.dtype) * 3)
print(outputs)
