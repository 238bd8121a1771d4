import sys

import torch
from torch import nn

torch.manual_seed(94)
WIDTH = 32
embed, places = nn.Embedding(80, WIDTH, padding_idx=0), nn.Embedding(12, WIDTH)
layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, batch_first=True) for _ in range(2))
head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 6))
sentences = [torch.randint(1, 80, (length,)) for length in (12, 9, 11, 7, 12)]


def alone(sentence):
    x = (embed(sentence) + places.weight[: len(sentence)])[None]
    for layer in layers:
        x = layer(x)
    return head(x.mean(1))


def together(sentences):
    tokens = nn.utils.rnn.pad_sequence(sentences, batch_first=True)
    real = tokens != 0
    x = embed(tokens) + places.weight
    for layer in layers:
        x = layer(x, src_key_padding_mask=~real)
    summed = (x * real[..., None]).sum(1)
    pooled = summed / tokens.shape[1]
    return head(pooled)


with torch.no_grad():
    logits = torch.cat([alone(s) for s in sentences]) if "--reference" in sys.argv else together(sentences)
print(logits)
