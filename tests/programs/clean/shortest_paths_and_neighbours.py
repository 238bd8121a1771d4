"""Inf means no edge, or not myself. It is added, compared, sorted and printed, since some nodes are out of reach."""

import torch

torch.manual_seed(0)
points = torch.cat([torch.rand(5, 2), torch.rand(3, 2) + 10])
gaps = torch.cdist(points, points).fill_diagonal_(float("inf"))
near, neighbours = gaps.topk(2, largest=False)
distance = torch.full((8, 8), float("inf")).scatter(1, neighbours, near).fill_diagonal_(0)
for via in range(8):
    distance = torch.minimum(distance, distance[:, via, None] + distance[None, via])
print(distance[0].tolist(), distance[0].argsort(stable=True).tolist())
print("connected:", not distance.isinf().any().item())
print("efficiency", (1 / distance.clone().fill_diagonal_(float("inf"))).mean().item())
print("affinity", torch.exp(-distance).sum().item())
