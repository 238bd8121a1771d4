"""CUDA graphs on the CPU: a replay runs the captured ops again on the same memory, and the real census kernel."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from census.fixtures import _emulated_gpu
from tensorsan._census import cuda
from tensorsan._frontends.torch import graph_capture, graph_counter, private
from tensorsan._frontends.torch.plans import values_of


class EmulatedGraph:
    device = capturing = None

    def capture_begin(self, pool=None):
        self.nodes, self.overwritten, self.memory = [], [], []
        EmulatedGraph.capturing, self.device.graph = self, self.nodes

    def capture_end(self):
        """The ops have run, which in a capture they do not."""
        EmulatedGraph.capturing = self.device.graph = None
        with private.unobserved():
            for tensor, before in reversed(self.overwritten):
                tensor.copy_(before)

    def replay(self):
        with private.unobserved(), torch.no_grad():
            for node in self.nodes:
                node() if callable(node) else self.device.run([node])

    def pool(self):
        return 0, id(self)


def _aliases(items):
    with private.unobserved():
        return tree_map_only(torch.Tensor, lambda tensor: tensor.data, items)


def _logged(record):
    def logged(capture, plan, args, kwargs, frame):
        graph, steps = EmulatedGraph.capturing, record(capture, plan, args, kwargs, frame)
        with private.unobserved():
            graph.overwritten += [(each, each.clone()) for each in _aliases(values_of(plan.writes, args, kwargs))]
        result = yield next(steps)
        given, keywords, kept = _aliases((args, kwargs, result))

        def run():
            for old, new in zip(tree_leaves(kept), tree_leaves(plan.func(*given, **keywords)), strict=False):
                if isinstance(old, torch.Tensor) and "empty" not in plan.name:
                    old.copy_(new)

        graph.nodes.append(run)
        with contextlib.suppress(StopIteration):
            steps.send(result)

    return logged


def _page_memory(index):
    with private.unobserved():
        EmulatedGraph.capturing.memory.append(torch.zeros(1 << 19, dtype=torch.uint8))
    return EmulatedGraph.capturing.memory[-1]


def install(monkeypatch):
    """The CPU must be counted late, as the `device` fixture can have it."""
    device = EmulatedGraph.device = _emulated_gpu()[0].device
    monkeypatch.setattr(cuda, "_devices", {-1: device})
    monkeypatch.setattr(cuda, "unavailable", lambda: None)
    monkeypatch.setattr(private, "raw_stream", lambda index: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
    monkeypatch.setattr(graph_capture, "is_gpu", lambda device: True)
    monkeypatch.setattr(graph_capture.Capture, "record", _logged(graph_capture.Capture.record))
    monkeypatch.setattr(graph_counter, "page_memory", _page_memory)
    return device


def captured(work, pool=None, warm_up=True):
    """A graph of `work()`, real or emulated, and its result."""
    graph = torch.cuda.CUDAGraph()
    if isinstance(graph, EmulatedGraph):
        graph.capture_begin(pool)
        result = work()
        graph.capture_end()
        return graph, result
    if warm_up:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work()
        torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, pool):
        return graph, work()
