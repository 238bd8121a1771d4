"""The user's lines behind the code that FX generates, as for a branch of `torch.cond` or the "eager" backend."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator

import torch

from tensorsan._frontends.torch.names import live_objects
from tensorsan._report import Frame
from tensorsan._trace.frames import in_cell, printed_frames


def with_traced_lines(frames: Iterable[Frame], framework: str) -> Iterator[Frame]:
    for frame in frames:
        node = re.match(r"\w+", frame.source) if frame.file.startswith("<eval_with_key>") else None
        traced = printed_frames(_stacks_in(frame.file).get(node[0], ""), framework) if node else ()
        yield from map(in_cell, traced) if traced else (frame,)


@functools.lru_cache(maxsize=256)
def _stacks_in(file: str) -> dict[str, str]:
    """By node. Nothing leads from the generated code back to its graph, so the heap is searched."""
    for module in live_objects(torch.fx.GraphModule):
        if getattr(getattr(type(module).forward, "__code__", None), "co_filename", None) == file:
            return {node.name: node.stack_trace for node in module.graph.nodes if node.stack_trace}
    return {}
