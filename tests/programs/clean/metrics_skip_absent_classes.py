"""Absent classes score 0/0, and each of four usual ways of dropping them is used before anything is printed."""

import torch

torch.manual_seed(0)
CLASSES = 6
labels, predictions = torch.randint(4, (2, 200))
confusion = torch.bincount(labels * CLASSES + predictions, minlength=CLASSES**2).view(CLASSES, CLASSES).float()
hits = confusion.diag()
iou = hits / (confusion.sum(0) + confusion.sum(1) - hits)
recall = hits / confusion.sum(1)
precision = hits / confusion.sum(0)
f1 = 2 * precision * recall / (precision + recall)
print("mean IoU", iou.nanmean().item())
print("recall", recall[~recall.isnan()].mean().item())
print("precision", torch.where(confusion.sum(0) > 0, precision, 0).tolist())
f1[f1 != f1] = 0
print("F1", f1.tolist())
