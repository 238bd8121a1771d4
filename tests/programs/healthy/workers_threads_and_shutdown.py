"""Forked and spawned workers, threads, and ops that run while the interpreter shuts down."""

import atexit
from concurrent.futures import ThreadPoolExecutor

import torch
from _digest import digest

torch.manual_seed(0)


class Roots(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(3).sqrt()


class Late:
    def __init__(self):
        self.x = torch.ones(2)

    def __del__(self):
        print("__del__ at shutdown", (self.x + 1).sum().item())


def slope(index):
    w = torch.full((3,), index + 1.0, requires_grad=True)
    w.sqrt().sum().backward()
    return w.grad


if __name__ == "__main__":
    for start in ("fork", "spawn"):
        print(start, digest(*torch.utils.data.DataLoader(Roots(), 2, num_workers=1, multiprocessing_context=start)))
    with ThreadPoolExecutor(2) as pool:
        print("threads", digest(*pool.map(slope, range(4))))
    late = Late()
    atexit.register(lambda: print("atexit", torch.ones(2).sum().item()))
