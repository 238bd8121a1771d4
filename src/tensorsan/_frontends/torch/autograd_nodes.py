"""Which op made each autograd node, so that a derivative gets the place of its forward op."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from tensorsan._frontends.torch.call_sites import Site
from tensorsan._frontends.torch.private import next_node_number, node_number, running_node

NODES_KEPT = 1 << 18
_THREADS_KEPT = 16


class _Made:
    """The places of the nodes that one thread made last, by their sequence numbers."""

    def __init__(self, first: int) -> None:
        self.first = self.next = first
        self.sites: list[Site | None] = [None] * NODES_KEPT

    def get(self, number: int) -> Site | None:
        known = self.first <= number < self.next <= number + NODES_KEPT
        return self.sites[number % NODES_KEPT] if known else None


class _Thread(threading.local):
    made: _Made | None = None
    next_node = -1
    backward_depth = 0


class AutogradNodes:
    def __init__(self) -> None:
        self._thread = _Thread()
        self._all: list[_Made] = []
        self._callers: _Made | None = None

    def enter_thread(self) -> None:
        self._thread.next_node = next_node_number()

    def enter_backward(self) -> None:
        self._thread.backward_depth += 1
        if running_node() is None:
            self._callers = self._thread.made

    def leave_backward(self) -> None:
        self._thread.backward_depth -= 1

    def claim(self, site: Site, op: str, *, ahead: int = 0) -> None:
        """The op gets the nodes that were made since the last claim, and the next `ahead` ones.

        Views are not recorded, so their nodes go to the op that follows, most often on the same line.
        """
        thread, stop = self._thread, next_node_number() + ahead
        # The autograd engine's own threads are first met here.
        start = thread.next_node if thread.next_node >= 0 else max(stop - 1, 0)
        if start >= stop:
            return
        if (made := thread.made) is None:
            made = thread.made = _Made(start)
            self._all = [made, *self._all[: _THREADS_KEPT - 1]]
        derivative = site.derivative(op)
        for number in range(start, stop):
            made.sites[number % NODES_KEPT] = derivative
        made.next = thread.next_node = stop

    def forward_site(self, node: Any) -> Site | None:
        number = node_number(node)
        if len(self._all) == 1:
            return self._all[0].get(number)
        # Each thread numbers its nodes from 0, so several may know this number; the node's name then decides.
        likely = self._thread.made if self._thread.backward_depth else self._callers
        sites = [site for made in (likely, *self._all) if made and (site := made.get(number))]
        name = node.name().lower().partition("backward")[0]
        sites.sort(key=lambda site: str(site.derives).rpartition(".")[2].replace("_", "") != name)
        return sites[0] if sites else None


def leaves_of(roots: Iterable[object]) -> Iterator[Tensor]:
    """The tensors that a backward pass from these may give a gradient."""
    stack = [root.grad_fn for root in roots if isinstance(root, Tensor) and root.grad_fn is not None]
    seen = set(stack)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                stack.append(node)
                if (leaf := getattr(node, "variable", None)) is not None:
                    yield leaf
