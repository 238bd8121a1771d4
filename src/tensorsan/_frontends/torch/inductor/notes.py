"""Notes what Inductor does not keep of a graph, while it compiles that or takes it from its cache.

It keeps only a node's innermost frame, which need not be the user's, and it writes small constants into the kernels.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorsan._frontends.torch.inductor import private
from tensorsan._imports import when_imported
from tensorsan._patching import wrap

Stacks = dict[tuple[str, str], str]
"""By the name of the subgraph, or "", and that of the node."""

_MOST_INLINED = 8


class Notes(NamedTuple):
    stacks: Stacks
    constants: dict[str, Tensor]


_noted: dict[int, Notes] = {}


def notes_on(compiled: Any) -> Notes:
    return _noted.get(id(compiled), Notes({}, {}))


def note_while_compiling() -> Callable[[], None]:
    undos = contextlib.ExitStack()

    def apply(module: Any) -> None:
        undos.callback(wrap(module, private.COMPILE_GRAPH, _noting))
        undos.callback(wrap(module, private.COMPILE_FUNCTION, _tracing_again))

    undos.callback(when_imported(private.COMPILER, apply))
    return undos.close


def _noting(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def compile_graph(graph: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original(graph, *args, **kwargs)
        # Without the stacks, the printed graph's frames serve.
        with contextlib.suppress(Exception):
            notes = Notes(_stacks_in(graph), _small_constants_in(graph))
            weakref.finalize(compiled, _noted.pop, id(compiled), None).atexit = False
            _noted[id(compiled)] = notes
        return compiled

    return compile_graph


def _tracing_again(original: Callable[..., Any]) -> Callable[..., Any]:
    """Under `torch.set_default_device`, every node's innermost frame is the same line of PyTorch's.

    A hit in AOTAutograd's cache would leave no other, and no constant of `torch.tensor` either. Such a graph is traced
    again, and its kernels still come from Inductor's cache.
    """

    @functools.wraps(original)
    def compile_function(graph: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(Exception):
                under_mode = any("in __torch_function__" in each for each in _stacks_in(graph).values())
                if under_mode or any(node.target in (torch.tensor, torch.as_tensor) for node in graph.graph.nodes):
                    stack.enter_context(private.without_autograd_cache())
            return original(graph, *args, **kwargs)

    return compile_function


def _small_constants_in(module: Any) -> dict[str, Tensor]:
    found = {node.target: getattr(module, node.target, None) for node in module.graph.find_nodes(op="get_attr")}
    return {name: each for name, each in found.items() if type(each) is Tensor and each.numel() <= _MOST_INLINED}


def _stacks_in(module: Any) -> Stacks:
    graphs = [(name.rpartition(".")[2], each.graph) for name, each in module.named_modules() if hasattr(each, "graph")]
    return {(name, node.name): node.stack_trace for name, graph in graphs for node in graph.nodes if node.stack_trace}
