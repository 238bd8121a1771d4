"""Under inference_mode, float16 scores overflow before they are scaled. Only token ids are ever printed."""

import torch
from torch import nn

torch.manual_seed(0)
embed = nn.Embedding(40, 64).half()
head = nn.Linear(64, 40).half()
causal = torch.full((6, 6), float("-inf"), dtype=torch.float16).triu(1)  # decoy
with torch.inference_mode():
    x = embed(torch.randint(40, (6,)))
    q = k = x * 40
    scores = (q @ k.T) / 8  # origin
    mixed = (scores + causal).softmax(-1) @ x
    tokens = head(mixed).argmax(-1)  # related
print(tokens.tolist())
