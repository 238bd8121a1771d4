"""The place, phase and step of the op that is running. A derivative gets the place of its forward op."""

from __future__ import annotations

import threading
from types import FrameType
from typing import Any

from torch import is_grad_enabled

from tensorsan._frontends.torch.call_sites import Places, Site
from tensorsan._frontends.torch.private import RUN_BACKWARD, next_node_number, node_number, running_node
from tensorsan._trace.patterns import ignore_blocks
from tensorsan._trace.places import When

At = tuple[Site, When]

_NODES_KEPT = 1 << 18
_THREADS_KEPT = 16


class _Nodes:
    """The places of the autograd nodes that one thread made last, by their sequence numbers."""

    def __init__(self, first: int) -> None:
        self.first = self.next = first
        self.made: list[Site | None] = [None] * _NODES_KEPT

    def get(self, number: int) -> Site | None:
        known = self.first <= number < self.next <= number + _NODES_KEPT
        return self.made[number % _NODES_KEPT] if known else None


class _Thread:
    nodes: _Nodes | None = None
    next_node = -1
    backward_depth = 0
    has_closure = False


class _Threads(threading.local):
    def __init__(self) -> None:
        # One object behind one attribute, since each access to a thread-local is slow.
        self.own = _Thread()


class OpContext:
    def __init__(self) -> None:
        self.places = Places()
        self._at, self._bottom = self.places.at, self.places.bottom
        self.threads = _Threads()
        self._only_nodes: _Nodes | None = None
        """Those of the one thread that has made any."""
        self._all_nodes: list[_Nodes] = []
        self._callers_nodes: _Nodes | None = None
        self.set_step(0)

    def set_step(self, step: int) -> None:
        self.step = step
        self._forward, self._backward = When("forward", step), When("backward", step)
        self._optimizer, self._derivative = When("optimizer", step), When("backward", step, derivative=True)

    def of(self, frame: FrameType | None, op: str = "") -> At:
        """Where the code in this frame is. Naming an op also claims the autograd nodes that were made for it."""
        node = running_node()
        if node is None:
            site, when = self._at(frame, self._bottom), self._forward
            if site.optimizer_steps and not (self.threads.own.has_closure and is_grad_enabled()):
                when = self._optimizer
        else:
            nodes = self._only_nodes
            if nodes and nodes.first <= (number := node_number(node)) < nodes.next <= number + _NODES_KEPT:
                forward = nodes.made[number % _NODES_KEPT]
            else:
                forward = self._forward_site(node)
            if forward and (frame is None or frame.f_code is RUN_BACKWARD):
                site, when = forward, self._derivative
            else:
                site, when = self._in_python_backward(node, forward, frame)
            # Only a backward pass that is itself differentiated makes nodes.
            if not is_grad_enabled():
                op = ""
        if ignore_blocks.anywhere and ignore_blocks.here.depth:
            site = site.ignored
        if op and (number := next_node_number()) > (thread := self.threads.own).next_node:
            self._claim(thread, number, site, op)
        return site, when

    def enter_thread(self) -> None:
        self.threads.own.next_node = next_node_number()

    def claim_next_node(self, site: Site, op: str) -> None:
        """Autograd makes the node for a write through a view only after the op."""
        self._claim(self.threads.own, next_node_number() + 1, site, op)

    def enter_backward(self) -> None:
        self.threads.own.backward_depth += 1
        if running_node() is None:
            self._callers_nodes = self.threads.own.nodes

    def leave_backward(self) -> None:
        self.threads.own.backward_depth -= 1

    def _claim(self, thread: _Thread, stop: int, site: Site, op: str) -> None:
        # The autograd engine's own threads are first met here.
        start = thread.next_node if thread.next_node >= 0 else max(stop - 1, 0)
        thread.next_node = stop
        if start == stop:
            return
        nodes = thread.nodes
        if nodes is None:
            nodes = thread.nodes = _Nodes(start)
            self._only_nodes = None if self._all_nodes else nodes
            self._all_nodes = [nodes, *self._all_nodes[: _THREADS_KEPT - 1]]
        # Views are not recorded. Their nodes go to the op that follows, most often on the same line.
        derivative = site.derivatives.get(op) or site.derivative(op)
        made = nodes.made
        while start < stop:
            made[start % _NODES_KEPT] = derivative
            start += 1
        nodes.next = stop

    def _in_python_backward(self, node: Any, forward: Site | None, frame: FrameType | None) -> At:
        places = self.places
        if forward is None:
            in_engine = frame is None or frame.f_code is RUN_BACKWARD
            return places.at(frame, places.bottom), self._derivative if in_engine else self._backward
        site = places.at(frame, places.behind(forward))
        if site.recomputed:
            return site, self._forward
        return (
            (site, self._backward) if site.by_user or node.name().endswith("Backward") else (forward, self._derivative)
        )

    def _forward_site(self, node: Any) -> Site | None:
        number = node_number(node)
        # Each thread numbers its nodes from 0, so several may know this number; the node's name then decides.
        likely = self.threads.own.nodes if self.threads.own.backward_depth else self._callers_nodes
        sites = [site for nodes in (likely, *self._all_nodes) if nodes and (site := nodes.get(number))]
        if len(sites) > 2 or (len(sites) == 2 and sites[0] is not sites[1]):
            name = node.name().lower().partition("backward")[0]
            sites.sort(key=lambda site: str(site.derives).rpartition(".")[2].replace("_", "") != name)
        return sites[0] if sites else None
