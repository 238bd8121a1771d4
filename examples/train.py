"""A review classifier that trains well for a while, and then goes NaN.

    python examples/train.py           prints nan from step 21 on, and nothing about why
    tensorsan run examples/train.py    names the line

Every batch has -Inf in its padding mask, so "the first non-finite value" points at step 0 and is no help.
"""

import torch
import torch.nn.functional as F
from torch import nn

PAD, STOP_WORDS, VOCABULARY, LENGTH, BATCH = 0, 10, 50, 12, 16


class AttentionPool(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.score = nn.Linear(width, 1)

    def forward(self, words, padding):
        scores = self.score(words).squeeze(-1)
        scores = scores.masked_fill(padding, float("-inf"))
        weights = scores.softmax(dim=-1)
        return (weights.unsqueeze(-1) * words).sum(dim=1)


class Classifier(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.pool = AttentionPool(width)
        self.head = nn.Linear(width, 2)

    def forward(self, ids):
        return self.head(self.pool(self.embed(ids), ids == PAD))


def load_reviews(count):
    """Word ids, with the stop words blanked out. A review is positive when most of its words have high ids."""
    ids = torch.randint(1, VOCABULARY, (count, LENGTH))
    ids[340] = torch.randint(1, STOP_WORDS, (LENGTH,))  # "It is what it is."
    ids[ids < STOP_WORDS] = PAD
    positive = 2 * (ids >= 30).sum(dim=1) > (ids != PAD).sum(dim=1)
    return ids, positive.long()


def main():
    torch.manual_seed(0)
    reviews, labels = load_reviews(30 * BATCH)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    for step, (ids, label) in enumerate(zip(reviews.split(BATCH), labels.split(BATCH), strict=True)):
        loss = F.cross_entropy(model(ids), label)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 3 == 0:
            print(f"step {step:2}  loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
