"""Where a graph cannot be replayed: the nodes of a kernel that may have made a non-finite value, likeliest first."""

from __future__ import annotations

from tensorsan._frontends.torch.inductor.fx_graph import Graph, Node
from tensorsan._frontends.torch.inductor.source_lines import SourceLines
from tensorsan._frontends.torch.inductor.wrapper import Kernel
from tensorsan._render.op_names import op_name
from tensorsan._trace.ops import Role, rule_for

_MOST_LISTED = 8


def nodes_of(kernel: Kernel, graph: Graph, lines: SourceLines) -> list[Node]:
    """For a C++ kernel only its name is known, which lists its ops, and the last line of each of its loops."""
    nodes = [node for node in graph.all_nodes if node.op and not getattr(node.func, "is_view", False)]
    if kernel.nodes:
        found = [node for node in nodes if node.name in kernel.nodes]
        if users := [node for node in found if "triton_kernel" in node.op and not kernel.name.startswith("triton_")]:
            return [node._replace(op=f"Triton kernel {kernel.name}") for node in users]
        # A template, such as flex_attention's, holds its subgraphs.
        inner = [graph.subgraphs[name] for node in found for name in node.uses if name in graph.subgraphs]
        return found + [node for each in inner for node in each.all_nodes if node.op]
    noted = {place.line for place in lines.noted_between(kernel.after, kernel.line)}
    here = [node for node in nodes if lines.place_of(node, kernel.line).line in noted]
    if same := [node for node in nodes if node.op == kernel.name]:
        # Inductor notes no line inside a CUDA graph. It mostly keeps the order of its calls.
        return [node for node in here if node.op == kernel.name] or same[kernel.namesakes :] + same[: kernel.namesakes]
    named = [node for node in nodes if f"_{_stem(node)}_" in kernel.name and _risk(node) > 1]
    return list({id(node): node for node in (*here, *named)}.values())


def suspects(nodes: list[Node]) -> list[Node]:
    """Leaves out those that only move values, unless they are all that there is."""
    return sorted(filter(_risk, nodes), key=_risk, reverse=True) or nodes[-1:]


def unplaced(kernel: Kernel, graph: Graph) -> list[Node]:
    """A C++ kernel's name may leave ops out, so any likely node of the graph may be in it."""
    return [node for node in graph.all_nodes if _risk(node) > 2] if kernel.name.startswith("cpp_") else []


def mask_among(nodes: list[Node]) -> Node | None:
    """The node that writes an infinity on purpose, if no other is likely to make one."""
    if any(rule_for(_stem(node)).logarithm for node in nodes):
        return None
    return next((node for node in nodes if "inf" in node.uses), None)


def listed(nodes: list[Node], lines: SourceLines, near: int) -> str:
    by_line: dict[str, dict[str, None]] = {}
    for node in nodes:
        if line := lines.place_of(node, near).line:
            by_line.setdefault(f"{line.file}:{line.line}", {})[op_name(node.op)] = None
    parts = [f"{line} ({', '.join(ops)})" for line, ops in by_line.items()]
    more = f" or {len(parts) - _MOST_LISTED} more lines" if len(parts) > _MOST_LISTED else ""
    return " or ".join(parts[:_MOST_LISTED]) + more


def _stem(node: Node) -> str:
    return node.op.partition(".")[2].removesuffix("_")


def _risk(node: Node) -> int:
    rule = rule_for(_stem(node))
    if rule.domain or rule.divides or rule.exponential:
        return 2 if rule.power or (rule.symbol == "/" and not node.operands[1]) else 3
    return int(rule.role is Role.COMPUTE and not rule.compares)
