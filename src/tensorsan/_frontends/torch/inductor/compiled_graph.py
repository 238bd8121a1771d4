"""What one trace knows of one compiled graph."""

from __future__ import annotations

import functools
import math
from typing import Any

from tensorsan._frontends.torch.call_sites import Site
from tensorsan._frontends.torch.inductor import candidates, private
from tensorsan._frontends.torch.inductor.fx_graph import Graph
from tensorsan._frontends.torch.inductor.notes import notes_on
from tensorsan._frontends.torch.inductor.source_lines import SourceLines
from tensorsan._frontends.torch.inductor.wrapper import Kernel, Wrapper
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._trace.ops import OPAQUE, rule_for
from tensorsan._trace.places import Place
from tensorsan._trace.records import FusedKernel


class CompiledGraph:
    def __init__(self, compiled: Any) -> None:
        self.artifacts = artifacts = private.artifacts_of(compiled)
        namespaces = private.namespaces_of(compiled) if private.has_python_wrapper(compiled) else []
        self.wrappers = [Wrapper.of(artifacts.wrapper, names) for names in namespaces]
        self.overwritten = {*artifacts.mutated, *(position for each in self.wrappers for position in each.donated)}
        self.has_one_stream = "cuda.stream(" not in artifacts.wrapper
        self.replayed: dict[object, list[TensorValue | None]] = {}
        """For each pattern of masks that it has shown: the values of its results in a replay."""
        self.missed: set[object] = set()
        """The patterns of non-finite values that it showed when its inputs were gone."""
        self.large_replays = 0
        self.wait_next_time = False
        self.counts_products = False
        """Whether a proof that a matrix product is finite has failed."""
        self._notes = notes_on(compiled)
        self.constants = {**self._notes.constants, **artifacts.constants}
        self._lines: dict[Site, SourceLines] = {}
        self._located: dict[tuple[Site, Kernel], tuple[Place, str | None, str, Place | None]] = {}

    @functools.cached_property
    def graph(self) -> Graph | None:
        """None if its text names something that only the compiler has."""
        try:
            return Graph.parse(self.artifacts.graph, self._notes.stacks)
        except (SyntaxError, AttributeError):
            return None

    def lines(self, call: Site) -> SourceLines:
        if call not in self._lines:
            self._lines[call] = SourceLines(call, self.artifacts.stacks, self.graph.all_nodes if self.graph else ())
        return self._lines[call]

    def locate(self, op: PendingOp, kernel: Kernel, call: Site, *, is_mask: bool = False) -> None:
        """Give a kernel's op the place of its likeliest node, and list the other candidates."""
        if (call, kernel) not in self._located:
            self._located[call, kernel] = self._locate(kernel, call)
        op.place, likeliest, others, mask = self._located[call, kernel]
        if kernel.rule is not OPAQUE:
            op.kernel = FusedKernel(kernel.name, others) if others else None
        elif is_mask and mask:
            op.place, op.name, op.rule, op.scalars = mask, "aten.full", rule_for("full"), (-math.inf,)
        else:
            op.name, op.kernel = likeliest or op.name, FusedKernel(kernel.name, others or None)

    def _locate(self, kernel: Kernel, call: Site) -> tuple[Place, str | None, str, Place | None]:
        lines = self.lines(call)
        nodes = candidates.nodes_of(kernel, self.graph, lines) if self.graph else []
        if not (nodes and self.graph):
            return (call, *lines.noted_between(0, kernel.line))[-1], None, "", None
        suspects, mask = candidates.suspects(nodes), candidates.mask_among(nodes)
        suspects += candidates.unplaced(kernel, self.graph)
        is_certain = len({(lines.place_of(node, kernel.line), node.op) for node in suspects}) == 1
        return (
            lines.place_of(suspects[0], kernel.line),
            suspects[0].op,
            lines.doubt_about(suspects[0], kernel.line)
            or ("" if is_certain else candidates.listed(suspects, lines, kernel.line)),
            mask and lines.place_of(mask, kernel.line),
        )
