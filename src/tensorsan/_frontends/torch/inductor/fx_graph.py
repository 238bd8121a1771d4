"""Reads the printed FX graph that Inductor keeps, and runs it op by op, with eager rounding or a kernel's."""

from __future__ import annotations

import ast
import enum
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorsan._frontends.torch.call_sites import TORCH_CODE
from tensorsan._frontends.torch.inductor import private
from tensorsan._frontends.torch.inductor.notes import Stacks
from tensorsan._frontends.torch.private import is_higher_order, plain_body, schema_of
from tensorsan._report import Frame
from tensorsan._trace.frames import is_users
from tensorsan._views.pytrees import tree_map

_SOURCE = re.compile(r"File: (.+):(\d+) in (\S+), code: (.*)")
_NAMES = {"torch": torch, "math": math, "operator": operator, "device": torch.device, "inf": math.inf, "nan": math.nan}
_NARROW = {"f16": torch.float16, "bf16": torch.bfloat16}
_REDUCTIONS = {"sum", "mean", "prod", "amax", "amin", "max", "min", "var", "var_mean", "cumsum", "argmax", "argmin"}
_FUSED_PRIMS = {"convert_element_type", "fma", "prepare_softmax_online"}
# Any other op may have effects of its own, or wait for other ranks.
_REPEATABLE = re.compile(
    r"(aten|prims|mkldnn|mkl|inductor)\.(?!_assert|_print|accumulate_grad|resize_storage)"
    r"|higher_order\.(cond|while_loop|invoke_subgraph|flex_attention|flex_attention_backward)$"
)


class Rounding(enum.Flag):
    """The ways in which a fused kernel rounds less often than its ops do eagerly."""

    EAGER = 0
    FLOAT32 = enum.auto()
    """Intermediates in float16 and bfloat16 stay in float32."""
    FMA_FIRST = enum.auto()
    FMA_LAST = enum.auto()
    """A sum takes a product unrounded: the first among its operands, or the last."""


class Node(NamedTuple):
    name: str
    op: str
    """Such as "aten.div", or "" for Python's own arithmetic."""
    frame: Frame | None
    """The innermost one of the program, as it was when the graph was compiled."""
    stack: str | None
    """Its whole stack, if that was noted."""
    operands: tuple[str, ...]
    """For each positional argument, the name of its node or ""."""
    uses: tuple[str, ...]
    narrow: torch.dtype | None
    """Its dtype, if that is float16 or bfloat16."""
    func: Any
    code: CodeType
    """Gives the op's arguments, or without an op the node's value."""
    frees: list[str]
    borrowed: bool = False
    """Whether its source is a later node's."""


class Observer:
    """Is told of each node as the graph runs."""

    def entering(self, node: Node, graph: Graph) -> None:
        pass

    def computed(self, node: Node, result: Any) -> None:
        pass


class Graph:
    def __init__(self, definition: ast.ClassDef, lines: Sequence[str], stacks: Stacks, path: str = "") -> None:
        self.nodes: dict[str, Node] = {}
        classes = [each for each in definition.body if isinstance(each, ast.ClassDef)]
        self.subgraphs = {each.name: Graph(each, lines, stacks, each.name) for each in classes}
        forward = next(each for each in definition.body if isinstance(each, ast.FunctionDef))
        self.inputs = [each.arg for each in forward.args.args[1:]]
        frame, line = None, forward.lineno
        frees: list[str] = []
        for statement in forward.body:
            for text in lines[line : statement.lineno - 1]:
                if found := _SOURCE.search(text):
                    frame = Frame(found[1], int(found[2]), found[3], found[4], is_users(found[1], TORCH_CODE))
                elif "No stacktrace found" in text:
                    frame = None
            line = statement.lineno
            match statement:
                case ast.Assign(targets, ast.Constant(None)):
                    frees += map(ast.unparse, targets)
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    node = _node(name, value, frame, getattr(statement, "annotation", None))
                    self.nodes[name] = node._replace(stack=stacks.get((path, name)))
                    frees = self.nodes[name].frees
                case ast.Return(ast.expr() as value):
                    self._result = _compiled(value)
        self._lend_sources()

    @classmethod
    def parse(cls, text: str, stacks: Stacks) -> Graph:
        # The class of a graph without a backward pass is called `<lambda>`.
        text = re.sub(r"^class <\w+>", "class Graph", text, flags=re.MULTILINE)
        definition = next(each for each in ast.parse(text).body if isinstance(each, ast.ClassDef))
        return cls(definition, text.splitlines(), stacks)

    def _lend_sources(self) -> None:
        """A node that one of Inductor's passes has made may have no source. It gets that of its first user.

        That is sure only for a softmax, whose last op stays.
        """
        users: dict[str, Node] = {}
        softmax: set[str] = set()
        for node in self.nodes.values():
            if not node.frame and (node.op == "prims.prepare_softmax_online" or not softmax.isdisjoint(node.uses)):
                softmax.add(node.name)
        last = None
        for node in reversed(list(self.nodes.values())):
            operands = (self.nodes[name] for name in node.uses if name in self.nodes)
            donor = users.get(node.name) or last or next((each for each in operands if each.frame), None)
            if donor and not node.frame:
                node = node._replace(frame=donor.frame, stack=donor.stack, borrowed=node.name not in softmax)
                self.nodes[node.name] = node
            if node.frame:
                last = node
                users.update(dict.fromkeys(node.uses, node))

    @functools.cached_property
    def all_nodes(self) -> list[Node]:
        return [*self.nodes.values(), *(node for graph in self.subgraphs.values() for node in graph.all_nodes)]

    @functools.cached_property
    def unrepeatable(self) -> str | None:
        """An op that may not be run a second time."""
        return next((node.op for node in self.all_nodes if node.op and not _REPEATABLE.match(node.op)), None)

    @functools.cached_property
    def is_random(self) -> bool:
        """Attention has the tag too, for a dropout that is most often off."""
        seeded = [node for node in self.all_nodes if torch.Tag.nondeterministic_seeded in _tags(node)]
        return any("attention" not in node.op for node in seeded)

    def run(self, constants: Mapping[str, Any], rounding: Rounding, observer: Observer, *inputs: Any) -> Any:
        inner = {
            name: functools.partial(each.run, constants, rounding, observer) for name, each in self.subgraphs.items()
        }
        values = {
            **_NAMES,
            "self": SimpleNamespace(**constants, **inner),
            **dict(zip(self.inputs, inputs, strict=True)),
        }
        widened: dict[int, torch.dtype] = {}
        factors: dict[str, Any] = {}

        def stored(item: Any) -> Any:
            return item.to(widened[id(item)]) if id(item) in widened else item

        for node in self.nodes.values():
            observer.entering(node, self)
            result = eval(node.code, values)
            if node.op:
                args, kwargs = result
                if Rounding.FLOAT32 in rounding and _is_fused(node):
                    args, kwargs = tree_map(_in_float32, (args, kwargs))
                elif widened and not getattr(node.func, "is_view", False):
                    args, kwargs = tree_map(stored, (args, kwargs))
                result = _fused_sum(node, args, kwargs, factors, rounding) if factors else None
                result = _call(node, args, kwargs) if result is None else result
                if node.op == "aten.mul" and rounding & (Rounding.FMA_FIRST | Rounding.FMA_LAST):
                    factors[node.name] = args
            if node.narrow and isinstance(result, Tensor) and result.dtype is torch.float32:
                widened[id(result)] = node.narrow
            else:
                widened.pop(id(result), None)
            values[node.name] = result
            observer.computed(node, result)
            for name in node.frees:
                values.pop(name, None)
                factors.pop(name, None)
        return tree_map(stored, eval(self._result, values))


def _node(name: str, value: ast.expr, frame: Frame | None, annotation: ast.expr | None) -> Node:
    uses = tuple(each.id for each in ast.walk(value) if isinstance(each, ast.Name))
    narrow = _NARROW.get(ast.unparse(annotation).strip("'").partition("[")[0]) if annotation else None
    if not (isinstance(value, ast.Call) and (path := ast.unparse(value.func)).startswith("torch.ops.")):
        return Node(name, "", frame, None, (), uses, narrow, None, _compiled(value), [])
    operands = tuple(each.id if isinstance(each, ast.Name) else "" for each in value.args)
    keywords = ast.Dict([ast.Constant(each.arg) for each in value.keywords], [each.value for each in value.keywords])
    code = _compiled(ast.Tuple([ast.List(value.args, ast.Load()), keywords], ast.Load()))
    op = ".".join(path.split(".")[2:4])
    return Node(name, op, frame, None, operands, uses, narrow, eval(path, _NAMES), code, [])


def _compiled(value: ast.expr) -> CodeType:
    return compile(ast.fix_missing_locations(ast.Expression(value)), __file__, "eval")


def _tags(node: Node) -> Sequence[Any]:
    return node.func.tags if private.is_overload(node.func) else ()


def _is_fused(node: Node) -> bool:
    """Whether Inductor computes it inside a kernel of its own, and so in float32."""
    if torch.Tag.pointwise in _tags(node):
        return not schema_of(node.func).is_mutable
    return node.op.partition(".")[2] in _REDUCTIONS | _FUSED_PRIMS


def _in_float32(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.float() if item.dtype in _NARROW.values() else item
    return torch.float32 if isinstance(item, torch.dtype) and item in _NARROW.values() else item


def _fused_sum(node: Node, args: Any, kwargs: Any, factors: Mapping[str, Any], rounding: Rounding) -> Tensor | None:
    """The result of a sum or a difference as a fused multiply-add gives it. A float32 product is exact in float64."""
    sides = [side for side, name in enumerate(node.operands[:2]) if name in factors]
    if node.op not in ("aten.add", "aten.sub") or kwargs or not sides:
        return None
    side = sides[0] if Rounding.FMA_FIRST in rounding else sides[-1]
    if torch.result_type(*args) is not torch.float32:
        return None
    terms, (left, right) = list(args), factors[node.operands[side]]
    terms[side] = left.double() * right
    return node.func(*terms).float()  # type: ignore[no-any-return]


def _call(node: Node, args: Any, kwargs: Any) -> Any:
    body = plain_body(node.func) if is_higher_order(node.func) else None
    result = (body or _IN_PLAIN_OPS.get(node.op, node.func))(*args, **kwargs)
    # Where Inductor has put an in-place op on lists in the place of a pure one, later nodes still take its result.
    return args[0] if result is None and node.op.endswith("_") else result


def _softmax_statistics(scores: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    most = scores.amax(dim, keepdim=True)
    return most, (scores - most).exp().sum(dim, keepdim=True)


def _full(shape: Sequence[int], number: float, **options: Any) -> Tensor:
    """The tracer knows the NaN that `logdet` writes by this op, which Inductor has replaced."""
    return torch.full(shape, number, **options) if shape or number == number else torch.scalar_tensor(number, **options)


_IN_PLAIN_OPS: dict[str, Callable[..., Any]] = {
    "aten.full": _full,
    "prims.convert_element_type": lambda tensor, dtype: tensor.to(dtype),
    "prims.device_put": lambda tensor, device, *_: tensor.to(device),
    "prims.fma": lambda left, right, term: left * right + term,
    "prims.prepare_softmax_online": _softmax_statistics,
    "higher_order.invoke_subgraph": lambda graph, _, *operands: graph(*operands),
}
