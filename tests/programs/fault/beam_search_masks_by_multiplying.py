"""A finished beam is frozen by multiplying with 0, which turns the -Inf of a banned token into NaN."""

import torch

torch.manual_seed(0)
BEAMS, VOCABULARY, END, BANNED = 3, 9, 1, 0
table = torch.randn(VOCABULARY, VOCABULARY)
table[:, END] += 2
tokens = torch.full((BEAMS,), 2)
scores = torch.tensor([0.0, float("-inf"), float("-inf")])  # decoy
alive = torch.ones(BEAMS, dtype=torch.bool)
for _ in range(5):
    log_probs = table[tokens].log_softmax(-1)
    log_probs[:, BANNED] = float("-inf")  # related
    gains = log_probs * alive[:, None]  # origin
    scores, best = (scores[:, None] + gains).flatten().topk(BEAMS)
    tokens = best % VOCABULARY
    alive = alive[best // VOCABULARY] & (tokens != END)
    print(tokens.tolist())
