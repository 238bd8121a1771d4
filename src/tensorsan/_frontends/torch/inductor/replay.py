"""Runs a compiled graph again op by op: first to find the rounding that gives what its kernels gave, then to record."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tensorsan._frontends.torch.call_sites import Site
from tensorsan._frontends.torch.counter import Counter
from tensorsan._frontends.torch.dispatch import TracingMode
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.inductor import private
from tensorsan._frontends.torch.inductor.fx_graph import Graph, Node, Observer, Rounding
from tensorsan._frontends.torch.op_context import At, OpContext
from tensorsan._frontends.torch.plans import Plan
from tensorsan._frontends.torch.private import dense_parts, unobserved
from tensorsan._frontends.torch.recorder import Recorder
from tensorsan._frontends.torch.storage_records import SeparateRecords
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._trace.options import TraceOptions
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import FusedKernel
from tensorsan._trace.values import DATA, NAN, NEGINF, POSINF
from tensorsan._views.pytrees import flatten


class Program(NamedTuple):
    """A graph with the inputs of one call."""

    graph: Graph
    constants: dict[str, Tensor]
    inputs: Sequence[Any]
    mutated: Sequence[int]
    copied: Collection[int]
    """The inputs of which each run takes a copy."""

    def fresh_inputs(self) -> list[Any]:
        return [
            (each.detach().clone() if position in self.copied else each.detach()) if isinstance(each, Tensor) else each
            for position, each in enumerate(self.inputs)
        ]

    def run(self, inputs: list[Any], rounding: Rounding, observer: Observer) -> list[Any]:
        """Returns the graph's results, and then the inputs that it has written."""
        results = self.graph.run(self.constants, rounding, observer, *inputs)
        return [*flatten(results), *(inputs[position] for position in self.mutated)]

    @contextlib.contextmanager
    def unnoticed(self, recorder: Recorder) -> Iterator[None]:
        """The program's own random numbers stay as they would be."""
        gpus = {each.device for each in self.inputs if isinstance(each, Tensor) and each.is_cuda}
        gpus |= {torch.device("cuda", index) for index in recorder.counter.devices if index >= 0}
        with recorder.paused(), private.as_at_top_level(), torch.random.fork_rng(list(gpus)):
            yield


class Trial(Observer):
    """A run that is not recorded. It notes the kinds of non-finite value in each node and each result."""

    def __init__(self, program: Program, rounding: Rounding) -> None:
        self.rounding = rounding
        self.nodes: dict[int, int] = {}
        self.kinds = 0
        self.results = list(map(_kinds_in, program.run(program.fresh_inputs(), rounding, self)))

    def computed(self, node: Node, result: Any) -> None:
        if node.op and not getattr(node.func, "is_view", False) and not node.op.startswith("aten.empty"):
            # What attention returns after its result is scratch.
            for each in flatten(result)[: 1 if "attention" in node.op and "backward" not in node.op else None]:
                if kinds := _kinds_in(each):
                    self.nodes[id(node)] = self.nodes.get(id(node), 0) | kinds
                    self.kinds |= kinds


def _kinds_in(item: Any) -> int:
    """A `score_mod` runs under `vmap`, whose tensors cannot be asked themselves."""
    parts = dense_parts(item) if isinstance(item, Tensor) and item.dtype in FORMATS else None
    if not parts:
        return 0
    with unobserved():
        values = torch.view_as_real(parts[0].resolve_conj()) if item.is_complex() else parts[0]
        values = values.float() if values.element_size() == 1 else values
        if values.isfinite().all():
            return 0
        tests = (NAN, values.isnan), (POSINF, values.isposinf), (NEGINF, values.isneginf)
        return sum(kind for kind, test in tests if test().any())


class _NodeContext(OpContext):
    at: At

    def of(self, frame: FrameType | None, op: str = "") -> At:
        return self.at


class Recording(Recorder, Observer):
    """Puts a run's ops on the tape at once, ahead of all that the program's own recorder is holding back."""

    def __init__(
        self,
        recorder: Recorder,
        counter: Counter,
        when: When,
        locate: Callable[[Node], tuple[Place, FusedKernel | None]],
    ) -> None:
        super().__init__(recorder.session, TraceOptions(), counter)
        self.pending.sync = True
        self.owner = self.storages.owner = recorder.storages.owner
        self.storages.records = SeparateRecords()
        self.op_context = self._context = _NodeContext(self.op_context.places)
        self._when, self._locate = when, locate
        self._learned: set[str] = set()
        self._differentiated = self._is_learned = self._is_softmax = False
        self._kernel: FusedKernel | None = None

    def run(
        self,
        program: Program,
        rounding: Rounding,
        values: Sequence[TensorValue | None],
        learned: Collection[int],
        *,
        differentiated: bool,
    ) -> list[tuple[Tensor, TensorValue] | None]:
        """`values` are those of the inputs. Returns each result with its value."""
        inputs = program.fresh_inputs()
        for tensor, value in zip(inputs, values, strict=True):
            if value is not None and value.owner is self.owner:
                self.storages.keep(tensor, value)
        self._learned = {program.graph.inputs[position] for position in learned}
        self._differentiated = differentiated
        mode, session = TracingMode(self), self.session
        # A finding stops the program later, where an error may be raised into it.
        deliver, session.deliver = session.deliver, lambda: None
        mode.enter()
        try:
            results = program.run(inputs, rounding, self)
        finally:
            mode.leave()
            session.deliver = deliver
        at = self._context.at
        return [(each, self.storages.read(each, at)) if isinstance(each, Tensor) else None for each in results]

    def entering(self, node: Node, graph: Graph) -> None:
        place, self._kernel = self._locate(node)
        self._context.at = cast(Site, place), self._when
        self._is_learned = not self._learned.isdisjoint(node.uses)
        if self._is_learned:
            self._learned.add(node.name)
        self._is_softmax = _starts_softmax(node, graph)

    def begin(self, plan: Plan, operands: Sequence[Any], at: At, first: TensorValue | None = None) -> PendingOp:
        op = super().begin(plan, operands, at, first)
        op.kernel = kernel = self._kernel
        op.rerun = "--eager" if kernel and not kernel.differs else None
        if self._is_learned and any(value.format and value.basis == DATA for value in op.inputs):
            op.learned, op.differentiated, op.basis = True, self._differentiated, DATA
        if self._is_softmax and plan.name == "aten.sub":
            op.name, op.rule = "aten._softmax", dataclasses.replace(op.rule, softmax=True)
        return op


def _starts_softmax(node: Node, graph: Graph) -> bool:
    """Inductor has taken each softmax apart. A masked row turns into NaN where its maximum is subtracted."""
    if node.op != "aten.sub" or (most := graph.nodes.get(node.operands[1])) is None:
        return node.op == "prims.prepare_softmax_online"
    return most.op == "aten.amax" and most.operands[0] == node.operands[0]
