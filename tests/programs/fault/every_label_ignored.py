"""Truncation leaves a batch with prompts only, and the mean over no label at all is 0/0."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
embed, head = nn.Embedding(30, 16), nn.Linear(16, 30)
opt = torch.optim.AdamW([*embed.parameters(), *head.parameters()], lr=0.01)
causal = torch.full((8, 8), float("-inf")).triu(1)  # decoy
for step, prompt_length in enumerate([3, 5, 11, 4]):
    ids = torch.randint(30, (2, 8))
    labels = ids.masked_fill(torch.arange(8) < prompt_length, -100)
    x = embed(ids)
    logits = head(F.scaled_dot_product_attention(x, x, x, attn_mask=causal))
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=-100)  # origin
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
