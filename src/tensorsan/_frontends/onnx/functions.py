"""Replaces each call of a model's own function by the function's nodes, which keep the call's name in theirs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.protos import all_nodes, bodies_of


def inline_functions(model: ModelProto) -> None:
    if not model.functions:
        return
    _Inliner(model.functions).expand_in(model.graph, ())
    for opset in (opset for function in model.functions for opset in function.opset_import):
        if all(opset.domain != known.domain for known in model.opset_import):
            model.opset_import.append(opset)
    del model.functions[:]


class _Inliner:
    def __init__(self, functions: Iterable[FunctionProto]) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._calls = itertools.count()

    def expand_in(self, graph: GraphProto, callers: tuple[FunctionProto, ...]) -> None:
        nodes = list(self._expanded(graph.node, callers))
        graph.CopyFrom(_with_nodes(graph, nodes))

    def _expanded(self, nodes: Iterable[NodeProto], callers: tuple[FunctionProto, ...]) -> Iterator[NodeProto]:
        for node in nodes:
            function = self._functions.get((node.domain, node.op_type, node.overload))
            if function is None:
                for body in bodies_of(node).values():
                    self.expand_in(body, callers)
                yield node
            elif any(function is caller for caller in callers):
                raise ModelError(f"the function {function.name} calls itself, which ONNX forbids")
            else:
                yield from self._expanded(self._body(node, function), (*callers, function))

    def _body(self, call: NodeProto, function: FunctionProto) -> list[NodeProto]:
        suffix = f"__call{next(self._calls)}"
        passed = dict(zip(function.input, itertools.chain(call.input, itertools.repeat("")), strict=False))
        attributes = {each.name: each for each in (*function.attribute_proto, *call.attribute)}

        def rename(name: str) -> str:
            return passed.get(name, name + suffix) if name else ""

        copy = GraphProto(node=function.node)
        for node in all_nodes(copy.node):
            node.name = f"{call.name or call.op_type}/{(node.name or node.op_type).lstrip('/')}"
            if not node.metadata_props:
                node.metadata_props.extend(call.metadata_props)
            node.doc_string = node.doc_string or call.doc_string
        _bind(copy, rename, attributes)
        results = zip(function.output, call.output, strict=False)
        return [*copy.node, *(helper.make_node("Identity", [rename(own)], [name]) for own, name in results if name)]


def _bind(graph: GraphProto, rename: Callable[[str], str], given: Mapping[str, AttributeProto]) -> None:
    for declared in (graph.input, graph.output, graph.value_info, graph.initializer):
        for each in declared:
            each.name = rename(each.name)
    for node in graph.node:
        node.input[:], node.output[:] = list(map(rename, node.input)), list(map(rename, node.output))
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if not attribute.ref_attr_name:
                if attribute.type == AttributeProto.GRAPH:
                    _bind(attribute.g, rename, given)
            elif attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                del node.attribute[index]


def _with_nodes(graph: GraphProto, nodes: list[NodeProto]) -> GraphProto:
    twin = GraphProto()
    twin.CopyFrom(graph)
    del twin.node[:]
    twin.node.extend(nodes)
    return twin
