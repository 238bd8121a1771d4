"""Records what a comparison's verdict is about: values that leave PyTorch, the loss, gradients and updates."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.autograd_nodes import leaves_of
from tensorsan._frontends.torch.call_sites import TORCH_CODE
from tensorsan._frontends.torch.names import outermost, weight_names
from tensorsan._frontends.torch.op_context import At, OpContext
from tensorsan._frontends.torch.results.formats import name_of
from tensorsan._frontends.torch.results.memory import Memory, is_plain, parts_of
from tensorsan._frontends.torch.results.ops import OpRecorder
from tensorsan._trace.frames import OWN_CODE
from tensorsan._trace.results import Output

_PASSES_READS_ON = OWN_CODE, os.path.join(TORCH_CODE, "_tensor.py"), os.path.join(TORCH_CODE, "nn", "parameter.py")
_WRITES_FILES = tuple(os.path.join(TORCH_CODE, name) for name in ("serialization.py", "utils/tensorboard"))


@dataclasses.dataclass
class _Weight:
    tensor: weakref.ref[Tensor]
    name: str
    start: tuple[int, ...] = ()
    """Its sketches before its first update."""
    seen: tuple[Memory, int] | None = None
    """Its storage at the last backward pass, and how often that had been written."""
    has_optimizer: bool = False
    gradient: list[Output] = dataclasses.field(default_factory=list)
    """The latest, which counts unless another backward pass adds to it or an optimizer is given another."""


class Outputs:
    def __init__(self, ops: OpRecorder, op_context: OpContext) -> None:
        self._ops, self._op_context, self._writer = ops, op_context, ops.writer
        self._weights: dict[int, _Weight] = {}
        self.loss_scale = 1.0
        """That of the next backward pass."""

    def add(self, tensor: Tensor, kind: str, how: str, at: At, start: tuple[int, ...] = (), scale: float = 1.0) -> None:
        """`start` has the sketches of the weight, for a gradient or an update."""
        before, weight = start if kind == "update" else (), start[1] if start else -1
        if not is_plain(tensor) and tensor.layout is not torch.strided and not tensor.is_nested:
            shadows = [each.to_dense() for each in self._shadows_of(tensor, updating=False)]
            tensor = tensor.to_dense()
            if shadows and self._ops.shadows:
                self._ops.shadows.give(tensor, shadows)
        for part in parts_of([tensor]):
            if part.numel():
                result = self._ops.dataflow.read(part, at) if self._writer.records_results else -1
                shadows = self._shadows_of(part, updating=kind == "update")
                self._writer.add_output(
                    kind,
                    how,
                    result,
                    at,
                    part.detach(),
                    shadows,
                    dtype=name_of(part.dtype),
                    before=before,
                    scale=scale,
                    weight=weight,
                )

    def read(self, tensor: Tensor, how: str, frame: FrameType | None) -> None:
        if not _is_for_program(frame):
            return
        outputs = self._writer.tape.outputs
        count = len(outputs)
        self.add(tensor, "value", how, self._op_context.of(frame))
        if self._writer.recording.close and how == "read" and len(outputs) == count + 1 and is_plain(tensor):
            outputs[-1] = outputs[-1]._replace(handed=self._hand_over_shadow(tensor.detach(), outputs[-1]))

    def _hand_over_shadow(self, tensor: Tensor, output: Output) -> int:
        """Python then computes from the same numbers in both programs. Returns the sketch of those."""
        shadows = self._shadows_of(tensor, updating=False)
        # Nothing would undo a write to a tensor that is older than the run.
        if shadows and not self._ops.memories.of(tensor).is_old and 0 not in tensor.stride():
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(shadows[0])
        return self._writer.sketcher.add(tensor) if tensor.dim() else output.sketches[1]

    def before_backward(self, roots: Iterable[Any], at: At, *, outermost_pass: bool) -> list[Tensor]:
        """Returns the leaves that may get a gradient."""
        roots = [root for root in roots if isinstance(root, Tensor)]
        if outermost_pass:
            if self._find_manual_updates(at):
                self._op_context.set_step(self._op_context.step + 1)
                at = at[0], at[1]._replace(step=self._op_context.step)
            scale, self.loss_scale = self.loss_scale, 1.0
            for root in roots:
                if root.numel() == 1:
                    self.add(root, "loss", "", at, scale=scale)
        return list(leaves_of(roots))

    def after_backward(self, leaves: list[Tensor], at: At) -> None:
        outputs = self._writer.tape.outputs
        if self._writer.records_results and any(id(leaf) not in self._weights for leaf in leaves):
            # Weights that start alike are told apart by the order of their first use, and not by the graph's.
            leaves = sorted(leaves, key=lambda leaf: [self._ops.dataflow.read(part, at) for part in parts_of([leaf])])
        for leaf, weight in self._known([leaf for leaf in leaves if leaf.grad is not None]):
            if not weight.has_optimizer and leaf.grad is not None:
                count = len(outputs)
                self._begin_updates(leaf, weight)
                self.add(leaf.grad, "gradient", weight.name, at, weight.start)
                alignment = self._alignment(leaf, leaf.grad)
                weight.gradient, outputs[count:] = [each._replace(alignment=alignment) for each in outputs[count:]], []

    def _alignment(self, weight: Tensor, gradient: Tensor) -> float | None:
        if not (self._writer.recording.close and is_plain(weight) and is_plain(gradient)) or weight.is_complex():
            return None
        one, other = ((self._shadows_of(each, updating=False) or [each])[0].detach() for each in (weight, gradient))
        return float(one.double().flatten() @ other.double().flatten())

    def before_step(self, optimizer: Any, at: At, *, with_gradients: bool) -> None:
        for tensor, weight in self._known(_weights_of(optimizer)):
            if not weight.has_optimizer:
                weight.has_optimizer, weight.gradient = True, []
                self._begin_updates(tensor, weight)
        if with_gradients:
            self._add_gradients(optimizer, at)

    def after_step(self, optimizer: Any, at: At, *, with_gradients: bool) -> None:
        if with_gradients:
            self._add_gradients(optimizer, at)
        for tensor, weight in self._known(_weights_of(optimizer)):
            if weight.start:
                self.add(tensor, "update", weight.name, at, weight.start)

    def finish(self, at: At) -> None:
        self._find_manual_updates(at)
        for weight in self._weights.values():
            self._writer.tape.outputs += weight.gradient
        self._weights.clear()

    def _add_gradients(self, optimizer: Any, at: At) -> None:
        # A fused optimizer takes the loss scale out itself.
        scale = getattr(optimizer, "grad_scale", None)
        for tensor, weight in self._known(_weights_of(optimizer)):
            if tensor.grad is not None:
                self.add(tensor.grad, "gradient", weight.name, at, weight.start, 1.0 if scale is None else float(scale))

    def _find_manual_updates(self, at: At) -> bool:
        """A program with no optimizer writes to its weights between backward passes."""
        found = False
        for weight in self._weights.values():
            tensor = weight.tensor()
            if tensor is None or weight.has_optimizer or weight.seen is None or not is_plain(tensor):
                continue
            memory = self._ops.memories.of(tensor)
            if memory is not weight.seen[0] or memory.writes != weight.seen[1]:
                self._writer.tape.outputs += weight.gradient
                self.add(tensor, "update", weight.name, at, weight.start)
                weight.gradient, weight.seen, found = [], (memory, memory.writes), True
        return found

    def _begin_updates(self, tensor: Tensor, weight: _Weight) -> None:
        if weight.start or len(parts := parts_of([tensor])) != 1:
            return
        memory = self._ops.memories.of(parts[0])
        if self._ops.shadows and not self._writer.recording.close:
            self._ops.memories.drop_shadows(memory)
            memory.trained = True
        weight.start = self._writer.sketch_all(parts[0].detach(), self._shadows_of(parts[0], updating=True))
        weight.seen = memory, memory.writes

    def _shadows_of(self, tensor: Tensor, *, updating: bool) -> list[Tensor]:
        return (self._ops.shadows and self._ops.shadows.stored(tensor, updating=updating)) or []

    def _known(self, tensors: list[Tensor]) -> Iterator[tuple[Tensor, _Weight]]:
        weights = self._weights
        new = [tensor for tensor in tensors if id(tensor) not in weights or weights[id(tensor)].tensor() is not tensor]
        if new:
            for tensor, name in zip(new, weight_names(new, outermost(self._op_context.places.modules())), strict=True):
                if ended := weights.get(id(tensor)):
                    self._writer.tape.outputs += ended.gradient
                weights[id(tensor)] = _Weight(weakref.ref(tensor), name)
        return ((tensor, weights[id(tensor)]) for tensor in tensors)


def _weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]


def _is_for_program(frame: FrameType | None) -> bool:
    """What PyTorch reads for itself, such as an optimizer's count of steps, does not leave it."""
    while frame is not None and frame.f_code.co_filename.startswith(_PASSES_READS_ON):
        frame = frame.f_back
    file = frame.f_code.co_filename if frame else ""
    return not file.startswith(TORCH_CODE) or file.startswith(_WRITES_FILES)
