"""The place, phase and step of the op that is running. A derivative gets the place of its forward op."""

from __future__ import annotations

import threading
from types import FrameType
from typing import Any

from torch import is_grad_enabled

from tensorsan._frontends.torch.autograd_nodes import AutogradNodes
from tensorsan._frontends.torch.call_sites import Places, Site
from tensorsan._frontends.torch.private import RUN_BACKWARD, running_node
from tensorsan._trace.patterns import ignore_blocks
from tensorsan._trace.places import When

At = tuple[Site, When]


class _Thread(threading.local):
    has_closure = False
    """Whether the running optimizer was given a closure, whose ops are a forward pass."""


class OpContext:
    def __init__(self, places: Places) -> None:
        self.places = places
        self.nodes = AutogradNodes()
        self.thread = _Thread()
        self.saw_closure = False
        self.set_step(0)

    def set_closure(self, given: bool) -> None:
        self.saw_closure |= given
        self.thread.has_closure = given

    def set_step(self, step: int) -> None:
        self.step = step
        self._forward, self._backward = When("forward", step), When("backward", step)
        self._optimizer, self._derivative = When("optimizer", step), When("backward", step, derivative=True)

    def of(self, frame: FrameType | None, op: str = "") -> At:
        """Where the code in this frame is. Naming an op also claims the autograd nodes that were made for it."""
        node = running_node()
        if node is None:
            site, when = self.places.at(frame, self.places.bottom), self._forward
            if site.optimizer_steps and not (self.thread.has_closure and is_grad_enabled()):
                when = self._optimizer
        elif (forward := self.nodes.forward_site(node)) and (frame is None or frame.f_code is RUN_BACKWARD):
            site, when = forward, self._derivative
        else:
            site, when = self._in_python_backward(node, forward, frame)
        if ignore_blocks.anywhere and ignore_blocks.here.depth:
            site = site.ignored
        # Only a backward pass that is itself differentiated makes nodes.
        if op and (node is None or is_grad_enabled()):
            self.nodes.claim(site, op)
        return site, when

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
