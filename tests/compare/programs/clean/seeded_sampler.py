import torch
from torch import nn

torch.manual_seed(868)
WIDTH, VOCAB = 24, 30
embed, cell, head = nn.Embedding(VOCAB, WIDTH), nn.GRUCell(WIDTH, WIDTH), nn.Linear(WIDTH, VOCAB)
generator = torch.Generator().manual_seed(7)
tokens, hidden = torch.zeros(4, dtype=torch.long), torch.zeros(4, WIDTH)
scores = torch.empty(32, 4)
with torch.no_grad():
    for step in range(20):
        hidden = cell(embed(tokens), hidden)
        chances = (head(hidden) * 3).softmax(-1)
        tokens = torch.multinomial(chances, 1, generator=generator).squeeze(1)
        scores[step] = chances.gather(1, tokens[:, None]).squeeze(1).log()
print(scores[:20].sum(0), tokens)
