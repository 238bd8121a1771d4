import torch
from torch import nn

torch.manual_seed(472)
WIDTH, SETTINGS = 16, {"step": 0}


@torch.compiler.assume_constant_result
def temperature():
    return 1.0 / (1 + SETTINGS["step"])


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.head = nn.Linear(6, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4, bias=False)

    def forward(self, x):
        x = torch.tanh(self.stem(x))
        scores = self.gate(x) / temperature()
        return self.head(x * scores.sigmoid())


model = torch.compile(Gated().eval())
outputs = []
with torch.no_grad():
    for step, batch in enumerate(torch.randn(3, 10, 6)):
        SETTINGS["step"] = step
        outputs.append(model(batch))
print(torch.stack(outputs))
