import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(907)
DTYPE = torch.float32
encoder = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 8)).to(DTYPE)
left, right = torch.randn(2, 20, 6).to(DTYPE)
with torch.no_grad():
    a, b = F.normalize(encoder(left), dim=-1), F.normalize(encoder(right), dim=-1)
    scores = a @ b.T / 0.3
    rows, columns = torch.zeros(20, 1, dtype=DTYPE), torch.zeros(1, 20, dtype=DTYPE)
    for _ in range(60):
        excess = (scores + rows + columns).logsumexp(1, keepdim=True)
        rows = rows - excess
        excess = (scores + rows + columns).logsumexp(0, keepdim=True)
        columns = columns - excess
    matched = (scores + rows + columns).exp() @ right
print(matched)
