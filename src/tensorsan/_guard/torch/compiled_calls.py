"""Reads a model's outputs and choices inside a compiled graph that has no backward pass, where no hook sees them.

Such a graph gets one more result for each, a single number. A graph that trains is left as it is.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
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
_PRODUCTS = "linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d"
_KEEP_VALUES = "getitem", "view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "detach"
_NARROW, _WIDE = (torch.float16, torch.bfloat16), (torch.float32, torch.float64)
_IN_TRAINING = "it is called without gradients in a compiled graph that trains"
_FUSED = "the compiler may fuse a tensor of 16 bits, and reading that would change how it is rounded"
_IN_BODY = "it is compiled inside a branch, a loop or a checkpoint"
_WRAPPED = "it is compiled, and its tensors are sharded, of a subclass, or under torch.func"

Sums = list[tuple[str | None, Tensor]]
"""Each is 0, or else Inf or NaN as its tensor is. The name is that of a choice, or None for an output."""


class Reader(Protocol):
    def is_in_model(self) -> bool: ...

    def is_guarded(self, weight: Tensor) -> bool: ...

    def read(self, weight: Tensor | None, sums: Sums, why_unread: str | None) -> None:
        """A graph has run. `weight` is one of the model's, or None if the whole graph lies inside the model."""


class _Call(NamedTuple):
    weight: int | None
    """Its place among the graph's arguments."""
    sums: list[tuple[str | None, Node]]
    why_unread: str | None


@functools.cache
def install(reader: Reader) -> None:
    """It is never removed, and changes only the graphs of a model that has a guard."""
    module, kind, method = private.GRAPH_COMPILER
    when_imported(module, lambda found: wrap(getattr(found, kind), method, functools.partial(_reading, reader)))


def _reading(reader: Reader, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def compile_graph(output: Any, module: Any, examples: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        calls = [] if private.is_graph_saved(output) else _add_sums(module.graph, reader)
        if not calls:
            return original(output, module, examples, *args, **kwargs)
        end = module.graph.output_node()
        own = end.args[0]
        end.args = ((*own, *(node for call in calls for _, node in call.sums)),)
        private.recompile(module)
        compiled = original(output, module, examples, *args, **kwargs)
        plan = [(call.weight, [name for name, _ in call.sums], call.why_unread) for call in calls]
        return functools.partial(_run, compiled, len(own), plan, reader)

    return compile_graph


@uncompiled
def _run(compiled: Callable[..., Any], count: int, plan: Sequence[Any], reader: Reader, *args: Any) -> Any:
    results = compiled(*args)
    sums = iter(results[count:])
    for weight, names, why_unread in plan:
        reader.read(None if weight is None else args[weight], list(zip(names, sums, strict=False)), why_unread)
    return results[:count]


def _add_sums(graph: Graph, reader: Reader) -> list[_Call]:
    nodes = [node for node in graph.nodes if node.op.startswith("call")]
    if any(node.target is torch.autograd.grad for node in nodes):
        return []
    trains = any(map(_has_gradient, graph.output_node().all_input_nodes))
    calls = []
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
        wanted: list[tuple[str | None, Node, Node]]
        wanted = [(name, node.all_input_nodes[0], node) for node in inside if (name := _choice_of(node))]
        # An output is read after the call's last op, which may have written to it.
        wanted += [(None, node, inside[-1]) for node in inside if weight is not None and set(node.users) - members]
        wanted = [each for each in wanted if getattr(_value(each[1]), "dtype", None) in _NARROW + _WIDE]
        is_plain = all(private.stands_for_plain(_value(node)) for _, node, _ in wanted)
        sums = [(name, _sum(node, after, name)) for name, node, after in wanted if _can_read(node)]
        calls += (
            [_Call(weight, sums, (_FUSED if is_plain else _WRAPPED) if len(sums) < len(wanted) else None)]
            if wanted
            else []
        )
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


def _can_read(node: Node) -> bool:
    """Inductor skips the rounding to 16 bits between ops that it fuses, and one more use may keep it from fusing."""
    if not private.stands_for_plain(_value(node)):
        return False
    if _value(node).dtype in _WIDE or any(user.op == "output" for user in node.users):
        return True
    while _name(node) in _KEEP_VALUES:
        node = node.all_input_nodes[0]
    return node.op == "placeholder" or _name(node) in _PRODUCTS


def _sum(node: Node, after: Node, choice: str | None) -> Node:
    """Of the NaNs, and for an output the +Infs. Other infinities are masks."""
    graph = node.graph
    with graph.inserting_before(after.next):
        values = graph.call_method("detach", (node,))
        is_sound = graph.call_function(operator.le if choice else operator.lt, (values, math.inf))
        return graph.call_method("sum", (graph.call_method("masked_fill", (values, is_sound, 0)),))


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _has_gradient(node: Node) -> bool:
    return bool(getattr(_value(node), "requires_grad", False))
