import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(872)
WIDTH, TABLES = 16, {}


@torch.library.custom_op("position_table::lookup", mutates_args=())
def lookup(like: torch.Tensor) -> torch.Tensor:
    length = len(like)
    if length not in TABLES:
        TABLES[length] = torch.sin(torch.arange(length)[:, None] * 0.7 ** torch.arange(WIDTH))
    return TABLES[length]


@lookup.register_fake
def _(like):
    return like.new_empty(len(like), WIDTH, dtype=torch.float32)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.head = nn.Embedding(40, WIDTH), nn.Linear(WIDTH, 48), nn.Linear(48, 5)

    def forward(self, tokens):
        places = lookup(tokens)
        x = places + self.embed(tokens)
        return self.head(F.gelu(self.up(x)))


model = torch.compile(Tagger().eval())
with torch.no_grad():
    logits = torch.stack([model(tokens) for tokens in torch.randint(40, (3, 12))])
print(logits)
