"""Dead beams and banned tokens score -Inf. With few tokens left some of them even win a place, and are printed."""

import torch

torch.manual_seed(0)
BEAMS, VOCABULARY = 4, 5
table = torch.randn(VOCABULARY, VOCABULARY)
tokens = torch.full((BEAMS, 1), 2)
scores = torch.full((BEAMS,), float("-inf"))
scores[0] = 0
for length in range(1, 4):
    log_probs = table[tokens[:, -1]].log_softmax(-1)
    log_probs[:, 0] = float("-inf")
    log_probs.scatter_(1, tokens, float("-inf"))
    scores, best = (scores[:, None] + log_probs).flatten().topk(BEAMS)
    tokens = torch.cat([tokens[best // VOCABULARY], best[:, None] % VOCABULARY], dim=1)
    print(tokens.tolist(), (scores / length**0.6).tolist())
