"""A class that is in neither the labels nor the predictions scores 0/0. Of counts, but an accident all the same."""

import torch
from torch import nn

torch.manual_seed(0)
CLASSES = 5
model = nn.Conv2d(3, CLASSES, 1).eval()
labels = torch.randint(CLASSES - 1, (2, 8, 8))
with torch.no_grad():
    logits = model(torch.randn(2, 3, 8, 8))
    logits[:, -1] = float("-inf")  # decoy
    predictions = logits.argmax(1)
confusion = torch.bincount((labels * CLASSES + predictions).flatten(), minlength=CLASSES**2).view(CLASSES, CLASSES)
hits = confusion.diag()
iou = hits / (confusion.sum(0) + confusion.sum(1) - hits)  # origin
print("mean IoU", iou.mean().item())  # related
