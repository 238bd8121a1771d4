"""Records the nodes of a running graph for a comparison."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from tensorsan._frontends.host_results.arguments import plain, plain_arguments
from tensorsan._frontends.host_results.recorder import HostRecorder
from tensorsan._frontends.host_results.values import HostOp, Operand, Shadowed, WideResults
from tensorsan._frontends.onnx import ops
from tensorsan._frontends.onnx.call_sites import NodePlace
from tensorsan._frontends.onnx.interpreter import GraphRunner
from tensorsan._frontends.onnx.model import OnnxModel
from tensorsan._frontends.onnx.plan import GraphPlan, PlanStep
from tensorsan._frontends.onnx.results import kinds
from tensorsan._frontends.onnx.results.fused_nodes import open_node
from tensorsan._frontends.onnx.results.packed_nodes import PackedNodes
from tensorsan._frontends.onnx.results.quantized_nodes import kernel_error, open_quantized, unrounded_run
from tensorsan._frontends.onnx.tensors import GraphTensor, Rerunner
from tensorsan._trace.places import Place, SavedPlace, When
from tensorsan._trace.results import Flip, Kind

FORWARD = When("forward", 0)


class ResultRunner(GraphRunner):
    """Runs one model any number of times. Its constants are recorded once."""

    recorder: NodeResults

    def __init__(self, model: OnnxModel, host: HostRecorder) -> None:
        super().__init__(model, NodeResults(host))
        self._constants: dict[tuple[GraphPlan, str], Shadowed] = {}

    def constant(self, plan: GraphPlan, name: str, user: PlanStep | None) -> GraphTensor:
        if known := self._constants.get((plan, name)):
            tensor = GraphTensor(self.model.weights.array(plan.constants[name]))
            tensor.known = known
        else:
            tensor = super().constant(plan, name, user)
            self._constants[plan, name] = tensor.known
        return tensor


class NodeResults:
    def __init__(self, host: HostRecorder) -> None:
        self._host, self._packed = host, PackedNodes(host)
        self._arguments: dict[PlanStep, tuple[object, ...]] = {}
        self._integers: set[Shadowed] = set()
        """The constants that may be shapes or axes."""
        self.places: dict[str, Place] = {}
        """Of the node that makes each value."""
        self.draws = False
        """Whether a node has drawn random numbers, which a whole session draws otherwise."""

    def fed(self, name: str, tensor: GraphTensor) -> None:
        if not hasattr(tensor, "known"):
            tensor.known = self._host.add_input("input", tensor.array, (SavedPlace((), node=name), FORWARD))

    def loaded(self, name: str, tensor: GraphTensor, user: PlanStep | None, *, literal: NodeProto | None) -> None:
        if literal is not None:
            tensor.known = self._host.add_input("Constant", tensor.array, (NodePlace(literal), FORWARD))
        else:
            place = user.place if user else SavedPlace((), node=name)
            tensor.known = self._host.add_input("initializer", tensor.array, (place, FORWARD), weight=name)
        if tensor.array.dtype == np.int64:
            self._integers.add(tensor.known)

    def ran(
        self, step: PlanStep, op: str, inputs: Sequence[GraphTensor], outputs: Sequence[GraphTensor], rerun: Rerunner
    ) -> None:
        host = self._host
        for tensor in outputs:
            tensor.known = Shadowed()
        self.places.update(dict.fromkeys(step.outputs, step.place))
        if not outputs:
            return
        if step.bodies and op == step.op:
            host.writer.leave_unchecked(f"the subgraphs of {step.name}", f"{op} runs them in one kernel")
        with host.guarding(f"the node {step.name}"):
            ran = self._described(step, op, inputs, outputs, rerun)
            self.draws |= ran.kind is Kind.RANDOM
            if host.writer.recording.close and host.writer.records_results and op == step.op:
                ran.parents = open_node(host, step, ran) or open_quantized(host, step, ran, rerun) or ran.parents
                self._packed.open(step, ran)
            for tensor, known, array in zip(outputs, host.add_op(ran), ran.results, strict=True):
                tensor.known, tensor.array = known, array
            if host.writer.recording.close and op == step.op and (error := kernel_error(step, ran, rerun)):
                host.writer.tape.miscomputed[outputs[0].known.result] = error

    def decides(self, step: PlanStep, condition: GraphTensor) -> None:
        if (shadows := condition.known.shadows) and (shadows[0] != condition.array).any():
            self._host.follow_branch(
                Flip(step.op, step.place, FORWARD, 1, 1), Operand(condition.array, condition.known)
            )

    def _described(
        self, step: PlanStep, op: str, inputs: Sequence[GraphTensor], outputs: Sequence[GraphTensor], rerun: Rerunner
    ) -> HostOp:
        wide = self._host.wide
        read = () if op in ops.SHAPE_ONLY else inputs
        # PyTorch and JAX have shapes and axes as arguments, so no result of theirs would pair with these.
        settings = [each for each in read[1:] if each.known in self._integers] if kinds.takes_settings(op) else []

        def run_wide(shadows: Sequence[Any]) -> WideResults | None:
            assert wide is not None
            if not read:
                return WideResults([tensor.array for tensor in outputs])
            return rerun.in_format(dict(zip(read, shadows, strict=True)), wide)

        return HostOp(
            step.node.op_type if op == step.op else op,
            kinds.kind_of(op, inputs),
            (step.place, FORWARD),
            [Operand(tensor.array, tensor.known) for tensor in read],
            [tensor.array for tensor in outputs],
            (*(plain(each.array) for each in settings), *self._arguments_of(step)) if op == step.op else (),
            run_wide,
            unrounded_run(self._host, step, outputs, rerun) if op == step.op else None,
            casts=op in ops.CASTS,
            discrete=op in kinds.DISCRETE,
            step=kinds.quantization_step(step, inputs, outputs),
            parents=[each.known.result for each in read if each not in settings] if settings else None,
            ranking=kinds.ranking_of(step, outputs),
            quantizes=op in kinds.QUANTIZERS,
        )

    def _arguments_of(self, step: PlanStep) -> tuple[object, ...]:
        if step not in self._arguments:
            self._arguments[step] = plain_arguments({name: _told(each) for name, each in step.attributes.items()})
        return self._arguments[step]


def _told(attribute: object) -> object:
    if isinstance(attribute, TensorProto):
        return None if attribute.data_location == TensorProto.EXTERNAL else numpy_helper.to_array(attribute)
    # The file holds a float32, and 1e-05 reads better than 9.999999747378752e-06.
    return float(str(np.float32(attribute))) if isinstance(attribute, float) else attribute
