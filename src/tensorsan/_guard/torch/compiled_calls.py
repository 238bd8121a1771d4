"""Reads a model's outputs and choices inside a compiled graph that has no backward pass, where no hook sees them.

Only what the graph returns is read. One more op could change how the compiler fuses the others, and so their bits.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tensorsan._frontends.torch.private import is_higher_order, uncompiled
from tensorsan._guard.torch import private
from tensorsan._imports import when_imported
from tensorsan._patching import wrap

_CHOICES = {"argmax": "argmax", "argmin": "argmin", "topk": "topk", "sort": "sort", "argsort": "sort"}
_IN_TRAINING = "it is called without gradients in a compiled graph that trains"
_INSIDE = "a compiled function keeps them to itself"
_IN_BODY = "it is compiled inside a branch, a loop or a checkpoint"
_WRAPPED = "it is compiled, and its tensors are sharded, of a subclass, or under torch.func"

Returned = list[tuple[str | None, Tensor]]
"""Each has the name of the op that chooses by it, or None if it is an output of the model."""


class Reader(Protocol):
    def is_in_model(self) -> bool: ...

    def is_guarded(self, weight: Tensor) -> bool: ...

    def read(self, weight: Tensor | None, returned: Returned, why_unread: str | None) -> None:
        """A graph has run. `weight` is one of the model's, or None if the whole graph lies inside the model."""


class _Call(NamedTuple):
    weight: int | None
    """Its place among the graph's arguments."""
    returned: list[tuple[str | None, int]]
    """As `Returned`, with places among the graph's results."""
    why_unread: str | None


@functools.cache
def install(reader: Reader) -> None:
    """It is never removed, and wraps only the graphs of a model that has a guard."""
    module, kind, method = private.GRAPH_COMPILER
    when_imported(module, lambda found: wrap(getattr(found, kind), method, functools.partial(_reading, reader)))


def _reading(reader: Reader, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def compile_graph(output: Any, module: Any, examples: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        calls = [] if private.is_graph_saved(output) else _calls_in(module.graph, reader)
        compiled = original(output, module, examples, *args, **kwargs)
        return functools.partial(_run, compiled, calls, reader) if calls else compiled

    return compile_graph


@uncompiled
def _run(compiled: Callable[..., Any], calls: Sequence[_Call], reader: Reader, *args: Any) -> Any:
    results = compiled(*args)
    for weight, returned, why_unread in calls:
        reader.read(None if weight is None else args[weight], [(op, results[at]) for op, at in returned], why_unread)
    return results


def _calls_in(graph: Graph, reader: Reader) -> list[_Call]:
    nodes = [node for node in graph.nodes if node.op.startswith("call")]
    if any(node.target is torch.autograd.grad for node in nodes):
        return []
    trains = any(map(_has_gradient, graph.output_node().all_input_nodes))
    given_out: Any = graph.output_node().args[0]
    results, calls = {node: at for at, node in enumerate(given_out)}, []
    for node in () if trains or reader.is_in_model() else nodes:
        has_body = is_higher_order(node.target) and not private.outermost_module(node)
        if has_body and (weight := _weight_of(graph, [node], reader)) is not None:
            calls.append(_Call(weight, [], _IN_BODY))
    for weight, inside in [(None, nodes)] if reader.is_in_model() else list(_model_calls(graph, nodes, reader)):
        if trains:
            # Otherwise a NaN reaches the loss.
            if weight is not None and not any(map(_has_gradient, inside)) and any(map(_choice_of, nodes)):
                calls.append(_Call(weight, [], _IN_TRAINING))
            continue
        members = set(inside)
        wanted: list[tuple[str | None, Node]]
        wanted = [(name, node.all_input_nodes[0]) for node in inside if (name := _choice_of(node))]
        wanted += [(None, node) for node in inside if weight is not None and set(node.users) - members]
        wanted = [each for each in wanted if isinstance(value := _value(each[1]), Tensor) and value.is_floating_point()]
        plain = [each for each in wanted if private.stands_for_plain(_value(each[1]))]
        returned = [(name, results[node]) for name, node in plain if node in results]
        why_unread = _WRAPPED if len(plain) < len(wanted) else _INSIDE if len(returned) < len(wanted) else None
        calls += [_Call(weight, returned, why_unread)] if wanted else []
    return calls


def _model_calls(graph: Graph, nodes: list[Node], reader: Reader) -> Iterator[tuple[int, list[Node]]]:
    """The ops of each outermost module that uses a guarded weight."""
    for _, group in itertools.groupby(filter(private.outermost_module, nodes), private.outermost_module):
        if (weight := _weight_of(graph, inside := list(group), reader)) is not None:
            yield weight, inside


def _weight_of(graph: Graph, nodes: list[Node], reader: Reader) -> int | None:
    """The place among the graph's arguments of a guarded weight that these ops use."""
    for each in (used for node in nodes for used in node.all_input_nodes if used.op == "placeholder"):
        if isinstance(argument := private.argument_of(each), torch.nn.Parameter) and reader.is_guarded(argument):
            return [node for node in graph.nodes if node.op == "placeholder"].index(each)
    return None


def _choice_of(node: Node) -> str | None:
    name = _name(node)
    # With no axis, `max` and `min` give no index.
    return name if name in ("max", "min") and isinstance(_value(node), tuple) else _CHOICES.get(name)


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _has_gradient(node: Node) -> bool:
    return bool(getattr(_value(node), "requires_grad", False))
