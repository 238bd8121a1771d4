"""Notes each node's whole stack while Inductor compiles a graph, or takes it from its cache.

What Inductor keeps has only a node's innermost frame, which need not be the user's.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from tensorsan._frontends.torch.inductor import private
from tensorsan._imports import when_imported
from tensorsan._patching import wrap

Stacks = dict[tuple[str, str], str]
"""By the name of the subgraph, or "", and that of the node."""

_noted: dict[int, Stacks] = {}


def stacks_of(compiled: Any) -> Stacks:
    return _noted.get(id(compiled), {})


def note_while_compiling() -> Callable[[], None]:
    undos = contextlib.ExitStack()

    def apply(module: Any) -> None:
        undos.callback(wrap(module, private.COMPILE_GRAPH, _noting))
        undos.callback(wrap(module, private.COMPILE_FUNCTION, _tracing_under_modes))

    undos.callback(when_imported(private.COMPILER, apply))
    return undos.close


def _noting(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def compile_graph(graph: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original(graph, *args, **kwargs)
        # Without the stacks, the printed graph's frames serve.
        with contextlib.suppress(Exception):
            stacks = _stacks_in(graph)
            weakref.finalize(compiled, _noted.pop, id(compiled), None).atexit = False
            _noted[id(compiled)] = stacks
        return compiled

    return compile_graph


def _tracing_under_modes(original: Callable[..., Any]) -> Callable[..., Any]:
    """Under `torch.set_default_device`, every node's innermost frame is the same line of PyTorch's.

    A hit in AOTAutograd's cache would leave no other, so the graph is traced again. Its kernels still come from
    Inductor's cache.
    """

    @functools.wraps(original)
    def compile_function(graph: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(Exception):
                if any("in __torch_function__" in each for each in _stacks_in(graph).values()):
                    stack.enter_context(private.without_autograd_cache())
            return original(graph, *args, **kwargs)

    return compile_function


def _stacks_in(module: Any) -> Stacks:
    graphs = [(name.rpartition(".")[2], each.graph) for name, each in module.named_modules() if hasattr(each, "graph")]
    return {(name, node.name): node.stack_trace for name, graph in graphs for node in graph.nodes if node.stack_trace}
