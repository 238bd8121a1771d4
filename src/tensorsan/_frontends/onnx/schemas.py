"""What ONNX's own schemas say about the types of a node's operands and results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx import NodeProto, defs


def constraints_of(node: NodeProto, schema: defs.OpSchema) -> tuple[list[str], list[str]]:
    """The name of each input's and each output's type constraint. Those that share one have the same type."""
    return _spread(schema.inputs, len(node.input)), _spread(schema.outputs, len(node.output))


def constraints_that_allow(schema: defs.OpSchema, type_name: str) -> set[str]:
    return {each.type_param_str for each in schema.type_constraints if f"tensor({type_name})" in each.allowed_type_strs}


def _spread(parameters: Sequence[Any], count: int) -> list[str]:
    """The last parameter may stand for any number of values."""
    return [parameters[min(index, len(parameters) - 1)].type_str for index in range(count)]
