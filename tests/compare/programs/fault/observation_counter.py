import torch
from torch import nn

torch.manual_seed(20)


class RunningMean:
    def __init__(self, size):
        self.mean = torch.zeros(size)
        self.count = torch.zeros((), dtype=torch.bfloat16)

    def update(self, observation):
        self.count += 1
        self.mean += (observation - self.mean) / self.count


policy = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3)).to(torch.bfloat16)
stream = torch.randn(900, 8) * 0.5 + torch.linspace(0, 2, 900)[:, None] * torch.randn(8)
statistics = RunningMean(8)
for observation in stream:
    statistics.update(observation)
with torch.no_grad():
    logits = policy((stream[::60] - statistics.mean).to(torch.bfloat16))
    surprise = logits.softmax(-1).log() - logits.log_softmax(-1)
    actions = torch.tanh(logits + 0.01 * surprise)
print(actions)
