"""A left-to-right model takes the logarithm of learnt probabilities, some of them 0, and decodes through -Inf."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
STATES = 4
transitions = torch.rand(STATES, STATES).triu().tril(1)
log_transitions = (transitions / transitions.sum(1, keepdim=True)).log()
emissions = torch.randn(9, STATES).log_softmax(-1)
best = alpha = F.one_hot(torch.tensor(0), STATES).float().log() + emissions[0]
pointers = []
for emission in emissions[1:]:
    best, pointer = (best[:, None] + log_transitions).max(0)
    best = best + emission
    alpha = (alpha[:, None] + log_transitions).logsumexp(0) + emission
    pointers.append(pointer)
path = [best.argmax().item()]
for pointer in reversed(pointers):
    path.append(pointer[path[-1]].item())
print(path[::-1], best.max().item(), alpha.logsumexp(0).item())
