"""Records one op of the program: its operands, its run with or without shadows, and its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.plans import Plan, Way, values_of
from tensorsan._frontends.torch.results import fused_ops, wide_ops
from tensorsan._frontends.torch.results.codes import CodeOps
from tensorsan._frontends.torch.results.dataflow import Dataflow, plain_arguments
from tensorsan._frontends.torch.results.discrete import is_choice, margin_of
from tensorsan._frontends.torch.results.formats import epsilon_of, is_inexact, name_of
from tensorsan._frontends.torch.results.memory import Memories, is_plain, parts_of
from tensorsan._frontends.torch.results.packed_weights import PARTS, PackedWeights, unpacked_operands
from tensorsan._frontends.torch.results.shadow_ops import Ran, ShadowOps, draws
from tensorsan._frontends.torch.results.shadows import Shadows
from tensorsan._frontends.torch.results.steps import Step, Steps
from tensorsan._trace.ops import OPAQUE, Role
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import Kind
from tensorsan._views.pytrees import flatten

_NOT_WAITED_FOR = "send", "recv", "barrier", "wait_tensor"


class Begun(NamedTuple):
    operands: list[Tensor]
    parents: dict[int, int]
    """The result that each operand holds, by its id."""
    bits: list[int] | None
    """The operands' fingerprints, if the op may write to any of them."""


class OpRecorder:
    def __init__(self, writer: ResultWriter, on_error: Callable[[str, Exception], None]) -> None:
        self.writer, self._on_error = writer, on_error
        self.memories = Memories()
        self.shadows = Shadows(writer, self.memories) if writer.recording.shadow else None
        self.dataflow = Dataflow(writer, self.memories, self.shadows)
        self.before_write: Callable[[Tensor], None] | None = None
        self._shadow_ops = ShadowOps(writer, self.shadows) if self.shadows else None
        self._packed, self._steps, self._code_ops = PackedWeights(), Steps(writer.tape), None
        if self.shadows and writer.unrounding:
            self._code_ops = CodeOps(writer.unrounding, self.shadows, self.memories, self.dataflow)
        self._records, self._close = writer.records_results, writer.recording.close
        self._kinds: dict[str, Kind | None] = {}

    def begin(self, plan: Plan, args: Any, kwargs: Any, at: At) -> Begun | None:
        """Reads the operands. None if the op is not to be recorded."""
        try:
            is_collective = plan.way is Way.COLLECTIVE
            given = flatten((args, kwargs)) if is_collective else values_of(plan.operands, args, kwargs)
            operands = parts_of(given)
            if is_collective and self._passes_over(plan, operands):
                return None
            may_write = is_collective or plan.rule is OPAQUE
            if self.before_write and (plan.writes or may_write):
                for tensor in operands if may_write else parts_of(values_of(plan.writes, args, kwargs)):
                    self.before_write(tensor)
            read = (*operands, *self._quantized(given)) if self._records else ()
            if weights := self._weights_of(plan, args):
                operands = parts_of(given := unpacked_operands(plan, given))
                read = (*operands, *self._quantized(given), *weights)
            parents = {id(tensor): self.dataflow.read(tensor, at) for tensor in read}
            for codes in weights[::PARTS]:
                self.writer.tape.opened.add(parents[id(codes)])
            return Begun(operands, parents, self.fingerprints(operands) if may_write else None)
        except Exception as error:
            self._on_error(plan.name, error)
            return None

    def run(self, plan: Plan, args: Any, kwargs: Any, at: At) -> Ran:
        """Run an op that has begun, on the shadows too."""
        shadows = self._shadow_ops
        if plan.way is Way.COLLECTIVE:

            def run(args: Any, kwargs: Any) -> Any:
                return private.wait_for(plan.call(*args, **kwargs))

            return Ran(shadows.collective(plan, args, kwargs, run) if shadows else run(args, kwargs))
        if shadows is None or plan.rule.role is Role.EMPTY:
            return Ran(wide_ops.call(plan, args, kwargs))
        if self._code_ops and (found := self._code_ops.run(plan, args, kwargs, at, self._weights_of(plan, args))):
            return Ran(found[0])
        return shadows.run(plan, args, kwargs, at)

    def finish(self, plan: Plan, args: Any, kwargs: Any, at: At, begun: Begun, result: Any, lost: bool = False) -> None:
        try:
            fresh, written = plan.outputs(args, kwargs, result)
            if plan.rule.role is Role.EMPTY:
                for part in parts_of(fresh):
                    self.dataflow.allocated(part)
                return
            if begun.bits is not None:
                written = self.changed(begun.operands, begun.bits) or written
            if plan.way is Way.COLLECTIVE:
                given = {id(self.memories.of(each)) for each in begun.operands}
                fresh = [each for each in parts_of(flatten([result])) if id(self.memories.of(each)) not in given]
            self._record(plan, args, kwargs, at, begun.operands, begun.parents, fresh, written, lost=lost)
        except Exception as error:
            self._on_error(plan.name, error)

    def adopt(self, plan: Plan, result: Any, at: At) -> None:
        """Numbers from Python go on the tape at the line that gives them."""
        if plan.name == "aten.lift_fresh" and self._records and is_plain(result):
            self.dataflow.read(result, at)

    def fingerprints(self, tensors: Sequence[Tensor]) -> list[int]:
        sketcher = self.writer.sketcher
        return [sketcher.get(slot)["fingerprint"] for slot in [sketcher.add(tensor.detach()) for tensor in tensors]]

    def changed(self, tensors: Sequence[Tensor], before: Sequence[int]) -> list[Tensor]:
        """Those that code with no declared writes has written to."""
        now = self.fingerprints(tensors)
        return [tensor for tensor, old, new in zip(tensors, before, now, strict=True) if old != new]

    def wrote_unseen(self, tensors: Sequence[Tensor], op: str, at: At, parents: tuple[int, ...]) -> list[int]:
        """Code that cannot run on shadows has written these."""
        found = []
        for tensor in tensors:
            if self.shadows:
                self.shadows.drop(tensor)
            if self._records:
                found.append(self.dataflow.write(tensor, op, Kind.KERNEL, at, parents))
                self.writer.tape.coarse[found[-1]] = epsilon_of(tensor.dtype) if self.shadows else 0.0
        return found

    def _record(
        self,
        plan: Plan,
        args: Any,
        kwargs: Any,
        at: At,
        operands: list[Tensor],
        parents: dict[int, int],
        fresh: Sequence[Any],
        written: Sequence[Any],
        *,
        lost: bool,
    ) -> None:
        made = parts_of(fresh) + self._quantized(fresh)
        for tensor in made:
            self.memories.of(tensor).is_old = False
        if written:
            made += parts_of(written) + self._quantized(written)
        if not self._records:
            for tensor in made:
                self.memories.of(tensor).writes += 1
            return
        if plan.name not in self._kinds:
            self._kinds[plan.name] = fixed_kind_of(plan)
        kind = self._kinds[plan.name] or _kind_of(plan, args, kwargs)
        arguments, of_all = plain_arguments(args, kwargs), tuple(parents[id(tensor)] for tensor in operands)
        of_all += tuple(
            parents[id(tensor)] for tensor in self._quantized(flatten((args, kwargs)) if self._close else ())
        )
        by_tensor = _parents_in_lists(plan, args, kwargs, parents, fresh) if plan.way is Way.FOREACH else {}
        if self._weights_of(plan, args):
            of_all = tuple(parents.values())
        if self._close and (inner := self._open(plan, args, kwargs, at, parents)):
            of_all, arguments = inner, ()
        for tensor in made:
            own = Kind.MOVE if kind is Kind.CHOICE and is_inexact(tensor.dtype) else kind
            found = self.dataflow.write(tensor, plan.name, own, at, by_tensor.get(id(tensor), of_all), arguments)
            if self._close:
                step = self._steps.of(plan, args, kwargs, operands, parents, tensor, found)
                self._note_coarse(found, step, operands, tensor, lost=lost)
                if own is Kind.CHOICE and operands:
                    self.writer.tape.margins[found] = margin_of(plan, args, kwargs)

    def _quantized(self, items: Sequence[Any]) -> list[Tensor]:
        """The tensors of `torch.ao`, which a close look records as the numbers that they stand for."""
        return [item for item in items if isinstance(item, Tensor) and item.is_quantized] if self._close else []

    def _weights_of(self, plan: Plan, args: Any) -> list[Tensor]:
        """A close look records the codes of an op's packed weights, in place of the operands that hold them."""
        return self._packed.of(plan, args) if self._close else []

    def _note_coarse(self, result: int, step: Step, operands: list[Tensor], made: Tensor, *, lost: bool) -> None:
        coarse = self.writer.tape.coarse
        if step.size:
            if not (self._code_ops and self._code_ops.has_undone(result, step.codes)):
                coarse[result] = step.size
        elif shadows := self.shadows:
            # Float8 values without a shadow were rounded before the run.
            stored = (each for each in operands if each.itemsize == 1 and shadows.wide_of(each) is None)
            if epsilon := max((epsilon_of(each.dtype) for each in stored), default=0.0):
                coarse[result] = epsilon / 4
        if lost:
            coarse[result] = max(coarse.get(result, 0), *(epsilon_of(each.dtype) for each in (*operands, made)))

    def _open(self, plan: Plan, args: Any, kwargs: Any, at: At, parents: dict[int, int]) -> tuple[int, ...] | None:
        """Record the values inside a fused op. Returns the parents of its result."""
        if (formula := fused_ops.formula_of(plan)) is None or (shadows := self.shadows) is None:
            return None
        given = wide_ops.named(plan, args, kwargs)
        tensors = {name: item for name, item in given.items() if isinstance(item, Tensor)}
        if not all(is_plain(each) and is_inexact(each.dtype) for each in tensors.values()):
            return None
        known = {name: parents[id(item)] for name, item in tensors.items() if id(item) in parents}
        dtype = next(iter(tensors.values())).dtype
        real = {name: item.to(torch.promote_types(dtype, torch.float32)) for name, item in tensors.items()}
        wide = {name: (shadows.stored(item) or [shadows.converted(item)])[0] for name, item in tensors.items()}
        for narrow, inner in zip(formula(given | real), formula(given | wide), strict=True):
            sources = tuple(known[name] for name in inner.parents if name in known)
            if inner.value is None:
                return sources
            known[inner.name] = self.writer.add(
                f"{plan.name} ({inner.name})",
                Kind.COMPUTE,
                at,
                sources,
                narrow.value,
                inner.value,
                dtype=name_of(dtype),
                epsilon=epsilon_of(dtype),
                arguments=inner.arguments,
            )
        return None

    def _passes_over(self, collective: Plan, tensors: list[Tensor]) -> bool:
        """Waiting for a send or a receive could keep both ends of a pair from ever meeting."""
        for tensor in tensors if "recv" in collective.name else ():
            self.memories.forget(tensor)
            if self.shadows and not self._close and self.shadows.differs(tensor):
                self.writer.leave_unchecked("what other ranks sent", "a shadow does not follow send and recv")
        return any(word in collective.name for word in _NOT_WAITED_FOR)


def fixed_kind_of(plan: Plan) -> Kind | None:
    """The kind of all of its results in every call. A choice returns its values too, and attention may draw."""
    return None if is_choice(plan) or wide_ops.is_attention(plan) else _kind_of(plan, (), {})


def _kind_of(plan: Plan, args: Any, kwargs: Any) -> Kind:
    if is_choice(plan):
        return Kind.CHOICE
    if draws(plan, args, kwargs):
        return Kind.RANDOM
    moves = plan.rule.role in (Role.COPY, Role.MOVE) and not plan.rule.clamps and plan.rule.name != "relu"
    return Kind.MOVE if moves else Kind.COMPUTE


def _parents_in_lists(
    plan: Plan, args: Any, kwargs: Any, parents: dict[int, int], fresh: Sequence[Any]
) -> dict[int, tuple[int, ...]]:
    """An op on lists computes each tensor from those at the same position."""
    given = [args[position] if position < len(args) else kwargs.get(name) for position, name in plan.operands]
    lists = [item for item in (*given, list(fresh), args[0]) if isinstance(item, list) and len(item) == len(args[0])]
    shared = tuple(parents[id(item)] for item in given if id(item) in parents)
    found: dict[int, tuple[int, ...]] = {}
    for row in zip(*lists, strict=True):
        sources = (*dict.fromkeys(parents[id(item)] for item in row if id(item) in parents), *shared)
        found |= {id(item): sources for item in row}
    return found
