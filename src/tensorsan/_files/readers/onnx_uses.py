"""Follows an ONNX constant to the ops that use it, to tell a mask or a bound from a weight that overflowed."""

from __future__ import annotations

from functools import cache, cached_property

from tensorsan._files import errors
from tensorsan._files.listing import joined
from tensorsan._files.readers.onnx_fields import Attribute, Function, Graph, Model, Node, Others
from tensorsan._files.readers.protobuf import Message, Reader
from tensorsan._files.regions import Region
from tensorsan._report import StoredTensor

# The output of these has the values of their first input.
_MOVES = {
    *("Identity", "Cast", "CastLike", "Expand", "Tile", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Slice", "Gather", "Trilu", "Neg", "Split"),
}
# By op and input: "bound" is compared with, "fill" replaces some values, and "added" is added to scores.
_ROLES = {
    **{
        (op, at): "bound"
        for op in ("Min", "Max", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
        for at in (0, 1)
    },
    **dict.fromkeys([("Clip", 1), ("Clip", 2)], "bound"),
    **dict.fromkeys([("Where", 1), ("Where", 2), ("Pad", 2)], "fill"),
    **{(op, at): "fill" for op in ("ScatterND", "ScatterElements") for at in (0, 2)},
    **dict.fromkeys([("Add", 0), ("Add", 1), ("Attention", 3), ("Attention", 5), ("MultiHeadAttention", 5)], "added"),
    **dict.fromkeys([("Shape", 0), ("Size", 0), ("CastLike", 1), ("IsInf", 0)], "unread"),
}


class Uses:
    """The nodes are read only if a tensor turns out to hold Inf."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._moves: dict[str, list[str]] = {}
        self._roles: dict[str, set[str]] = {}
        self._functions: dict[str, list[str]] = {}
        self._roles_of = cache(self._follow)

    def purpose(self, value: str, row: StoredTensor) -> str | None:
        if not self._is_read:
            return None
        roles = self._roles_of(value)
        # A weight that overflowed has ordinary values beside its Inf.
        is_plain = row.posinf + row.neginf + row.zero == row.size
        is_mask = not row.posinf and is_plain and (row.zero > 0 or "triangle" in roles)
        if "other" in roles or ("fill" in roles and not is_plain) or ("added" in roles and not is_mask):
            return None
        if roles & {"fill", "added"}:
            return "a mask"
        if "bound" in roles:
            return "a bound"
        return "a constant that no op computes with" if row.size == 1 and "constant" in roles else None

    def _follow(self, value: str) -> set[str]:
        roles, seen, pending = set(), {value}, [value]
        while pending:
            roles |= self._roles.get(value := pending.pop(), set())
            pending += (new := set(self._moves.get(value, ())) - seen)
            seen |= new
        return roles

    @cached_property
    def _is_read(self) -> bool:
        try:
            with self._region.open() as cursor:
                self._reader = Reader(cursor)
                model = self._reader.message(self._region)
                functions = {each.text(Function.NAME): each for each in model.messages(Model.FUNCTIONS)}
                self._functions = {name: self._names(each, Function.INPUTS, name) for name, each in functions.items()}
                for name, function in functions.items():
                    for output in self._names(function, Function.OUTPUTS, name):
                        self._use(output, "other")
                    for node in function.messages(Function.NODES):
                        self._node(node, name)
                for graph in model.messages(Model.GRAPH):
                    self._graph(graph, "")
        except (OSError, errors.UnreadableError):
            return False
        return True

    def _graph(self, graph: Message, scope: str) -> None:
        for output in graph.messages(Graph.OUTPUTS):
            self._use(joined(scope, output.text(Others.VALUE_NAME)), "other")
        for node in graph.messages(Graph.NODES):
            self._node(node, scope)

    def _node(self, node: Message, scope: str) -> None:
        op, outputs = node.text(Node.OP), self._names(node, Node.OUTPUTS, scope)
        for at, value in enumerate(self._names(node, Node.INPUTS, scope)):
            if op in self._functions:
                self._moves.setdefault(value, []).extend(self._functions[op][at : at + 1])
            elif op == "Concat" or (op in _MOVES and at == 0):
                self._moves.setdefault(value, []).extend(outputs)
            else:
                self._use(value, _ROLES.get((op, at), "other"))
        # Trilu makes the zeros of a causal mask out of a constant that is all -Inf.
        for output in outputs if op in ("Trilu", "Constant") else ():
            self._use(output, "triangle" if op == "Trilu" else "constant")
        for attribute in node.messages(Node.ATTRIBUTES):
            for graph in (graph for number in Attribute.GRAPHS for graph in attribute.messages(number)):
                self._graph(graph, scope)

    def _use(self, value: str, role: str) -> None:
        self._roles.setdefault(value, set()).add(role)

    def _names(self, message: Message, field: int, scope: str) -> list[str]:
        texts = (self._reader.small(region).decode(errors="backslashreplace") for region in message.regions(field))
        return [joined(scope, text) for text in texts]
