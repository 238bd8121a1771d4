"""A server's worker thread normalises the all-zero embedding of an empty query, and ranks documents by NaN."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F

torch.manual_seed(0)
words = torch.randn(50, 16)
documents = F.normalize(torch.randn(30, 16), dim=-1)
withdrawn = torch.arange(30) % 7 == 0


def search(ids):
    query = words[ids].sum(0)
    query = query / query.norm()  # origin
    scores = (documents @ query).masked_fill(withdrawn, float("-inf"))  # decoy
    return scores.topk(3).indices.tolist()  # related


with ThreadPoolExecutor(2) as pool:
    for hits in pool.map(search, [[1, 2], [7], [], [4, 9, 3]]):
        print(hits)
