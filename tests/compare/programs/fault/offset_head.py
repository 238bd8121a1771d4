import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(454)
WIDTH, VOCAB = 32, 40
embed, head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)) for _ in range(3))
nn.init.constant_(head.bias, -120.0)
nn.ModuleList([embed, head, blocks]).to(torch.bfloat16)
tokens = torch.randint(VOCAB, (2, 9))
changes = []
with torch.no_grad():
    x = embed(tokens)
    for block in blocks:
        before = x
        x = x + block(F.layer_norm(x, (WIDTH,)))
        changes.append(1 - F.cosine_similarity(x, before, dim=-1))
    x = F.layer_norm(x, (WIDTH,))
    logits = head(x)
    chances = logits.float().softmax(-1)
print(chances)
