"""Filtered logits are set to -inf so that softmax gives them probability zero; the sampled tokens and their log-
probability are finite.

After haotian-liu/LLaVA#108.
"""

import torch
from torch import nn

torch.manual_seed(0)


class CharRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 16)
        self.cell = nn.GRUCell(16, 32)
        self.head = nn.Linear(32, 40)

    def forward(self, token, state):
        state = self.cell(self.embed(token), state)
        return self.head(state), state


def filter_logits(logits, k=10, p=0.8):
    logits = logits.clone()
    logits[logits < logits.topk(k).values[:, -1:]] = -float("inf")
    ranked, order = logits.sort(descending=True)
    probs = ranked.softmax(-1)
    drop = probs.cumsum(-1) - probs > p
    return logits.masked_fill(drop.scatter(1, order, drop), -float("inf"))


model = CharRNN().eval()
token, state = torch.tensor([1]), torch.zeros(1, 32)
text, score = [], 0.0
with torch.no_grad():
    for _ in range(12):
        logits, state = model(token, state)
        dist = torch.distributions.Categorical(logits=filter_logits(logits / 0.7))
        token = dist.sample()
        text.append(token.item())
        score += dist.log_prob(token).item()
print(text, score, dist.entropy().item())
