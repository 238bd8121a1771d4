"""Where an operand came from, for the advice: the ops that autograd remembers, and the names of weights."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tensorsan._frontends.torch.names import dotted, live_objects, outermost, weight_names
from tensorsan._frontends.torch.private import MODULE_CALL, saved_exponent, saved_operand
from tensorsan._trace.inspector import Array
from tensorsan._trace.thresholds import MOST_ELEMENTS

_MOST_OPS, _MOST_MOVES = 3, 8
_NEAREST_MODULES, _MOST_WEIGHTS = 2, 16
_MOST_NODES = 500
# By a layer's autograd node: the position of its input, and the name under which that is saved.
_LAYER_INPUTS = {"addmm": (1, "mat1"), "mm": (0, "self"), "convolution": (0, "input")}
_MOVES = """alias clone expand gather index indexselect permute reshapealias select slice split
    splitwithsizes squeeze t tocopy transpose unbind unsafeview unsqueeze view"""
_MOVES_VALUES = frozenset(_MOVES.split())
_names: Any = WeakIdKeyDictionary()
"""Of the weights that no running module holds. Finding one takes a walk over the heap."""


def ops_that_made(tensor: Tensor) -> tuple[str, ...]:
    if isinstance(tensor, torch.nn.Parameter):
        return ("parameter",)
    return () if tensor.grad_fn is None else _ops_from([tensor.grad_fn])


def ops_before_operand(node: Any) -> tuple[str, ...]:
    return () if node is None else _ops_from(_operands(node))


def largest_input(tensor: Tensor) -> float | None:
    """Among the tensors that take no gradient, and were the input of a layer on the way to this one."""
    nodes, peaks = [tensor.grad_fn] if tensor.grad_fn else [], []
    seen = set(nodes)
    for node in itertools.islice(nodes, _MOST_NODES):
        position, name = _LAYER_INPUTS.get(_name(node), (0, ""))
        data = saved_operand(node, name) if name and node.next_functions[position][0] is None else None
        if type(data) is Tensor and data.layout is torch.strided and data.numel():
            peaks.append(float(torch.linalg.vector_norm(data, torch.inf)))
        nodes += (new := [each for each in _operands(node) if each not in seen])
        seen.update(new)
    return max(peaks, default=None)


def parameter_name(tensor: Tensor) -> str | None:
    """For a weight, or a view or a cast of one."""
    weight = tensor if tensor.grad_fn is None else getattr(_past_moves(tensor.grad_fn), "variable", None)
    if not isinstance(weight, torch.nn.Parameter):
        return None
    if running := list(_running_modules()):
        return _name_in(running, weight)
    if weight not in _names:
        models = outermost(list(live_objects(torch.nn.Module)))
        weights = [each for model in models.values() for each in model.parameters()]
        _names[weight] = None
        for each, name in zip(weights, weight_names(weights, models), strict=True):
            _names[each] = name
    return _names[weight]  # type: ignore[no-any-return]


def weight_with_zero_rows(rows: Array) -> str | None:
    """A matrix of the running module, or of the one that called it, in which just these rows are all zero."""
    running = list(_running_modules())
    for module in running[:_NEAREST_MODULES]:
        for weight in itertools.islice(module.parameters(), _MOST_WEIGHTS):
            plain = type(weight) is torch.nn.Parameter and not weight.is_meta and weight.layout is torch.strided
            fits = plain and weight.dim() > 1 and len(weight) == len(rows) and weight.numel() <= 4 * MOST_ELEMENTS
            if fits and np.array_equal((~weight.detach().flatten(1).any(1)).tolist(), rows):
                return _name_in(running, weight)
    return None


def _running_modules() -> Iterator[torch.nn.Module]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back


def _name_in(running: list[torch.nn.Module], weight: Tensor) -> str | None:
    named = (pair for module in reversed(running) for pair in module.named_parameters())
    return next((dotted(name) for name, each in named if each is weight), None)


def _ops_from(nodes: list[Any]) -> tuple[str, ...]:
    """The name of these autograd nodes, then that of their operands, and so on while each rank has just one name."""
    names: list[str] = []
    while len(names) < _MOST_OPS:
        nodes = list(map(_past_moves, nodes))
        if len(found := set(map(_name, nodes))) != 1:
            break
        names.append(found.pop())
        nodes = [each for node in nodes for each in _operands(node)]
    return tuple(names)


def _operands(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _past_moves(node: Any) -> Any:
    for _ in range(_MOST_MOVES):
        if _name(node) not in _MOVES_VALUES or len(operands := _operands(node)) != 1:
            break
        node = operands[0]
    return node


def _name(node: Any) -> str:
    if hasattr(node, "variable"):
        return "parameter" if isinstance(node.variable, torch.nn.Parameter) else "leaf"
    name: str = node.name().lower().partition("backward")[0]
    if name == "mul" and len(operands := _operands(node)) == 2 and operands[0] is operands[1]:
        return "square"
    return "square" if node.name() == "PowBackward0" and saved_exponent(node) == 2 else name
