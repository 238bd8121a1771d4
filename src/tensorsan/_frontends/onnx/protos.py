"""Ways through ONNX's protocol buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto


def is_standard(node: NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def op_of(node: NodeProto) -> str:
    return node.op_type if is_standard(node) else f"{node.domain}.{node.op_type}"


def bodies_of(node: NodeProto) -> dict[str, GraphProto]:
    return {each.name: each.g for each in node.attribute if each.type == AttributeProto.GRAPH}


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for body in bodies_of(node).values():
            yield from all_nodes(body.node)


def all_graphs(graph: GraphProto) -> list[GraphProto]:
    return [graph, *(body for node in all_nodes(graph.node) for body in bodies_of(node).values())]


def tensors_of_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from tensors_of_nodes(graph.node)


def tensors_of_nodes(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute if not attribute.ref_attr_name):
        if attribute.type == AttributeProto.TENSOR:
            yield attribute.t
        elif attribute.type == AttributeProto.SPARSE_TENSOR:
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        elif attribute.type == AttributeProto.GRAPH:
            yield from tensors_of_graph(attribute.g)
