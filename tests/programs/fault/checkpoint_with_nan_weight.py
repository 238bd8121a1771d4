"""A downloaded checkpoint holds one NaN. The program only loads it and predicts."""

import tempfile

import numpy as np
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file
from torch import nn

torch.manual_seed(0)


def download(path):
    rng = np.random.default_rng(0)
    shapes = {"0.weight": (8, 4), "0.bias": (8,), "2.weight": (3, 8), "2.bias": (3,)}
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    weights["2.weight"][1, 5] = np.nan
    save_file(weights, path)


model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).eval()
with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/model.safetensors"
    download(path)
    state = load_file(path)  # origin
    model.load_state_dict(state)  # origin
with torch.no_grad():
    logits = model(torch.randn(5, 4))  # origin
print(logits.softmax(-1).tolist())
