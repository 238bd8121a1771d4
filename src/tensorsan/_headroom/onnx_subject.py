"""An ONNX model as the subject of `headroom`. Its parts are nodes."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorsan._analyses.blame import onnx_advice
from tensorsan._analyses.blame.findings import Program
from tensorsan._trace.places import line_of
from tensorsan._analyses.ranges import Mark, Operand, Survey
from tensorsan._frontends.onnx import feeds, ops
from tensorsan._frontends.onnx.convert import Converter, with_opset_for
from tensorsan._frontends.onnx.errors import FeedError, ModelError
from tensorsan._frontends.onnx.interpreter import Interpreter
from tensorsan._frontends.onnx.model import Model, load
from tensorsan._frontends.onnx.narrowing import Narrowings
from tensorsan._frontends.onnx.plan import Step
from tensorsan._frontends.onnx.saving import refuse_as_target, save
from tensorsan._frontends.onnx.seeds import Shapes
from tensorsan._frontends.onnx.tensors import Rerun, Tensor, Watcher, tensors_in, unwrap
from tensorsan._headroom.assess import assess
from tensorsan._headroom.subject import Keep, Outputs, Run
from tensorsan._report import Note, Origin, Report
from tensorsan._report.headroom import Layer
from tensorsan._tracers.onnx import trace
from tensorsan.formats import Format

_PROGRAM = Program(fixes=onnx_advice.fixes(then="This report lists them all under `keep`."))


def onnx_headroom(
    path: str | os.PathLike[str],
    batches: Iterable[tuple[str, Any]],
    format: Format,
    write: str | os.PathLike[str] | None,
    shapes: Shapes | None = None,
) -> Report:
    """Each batch comes with its name for an error. An empty one is made from a seed."""
    model = with_opset_for(load(path), format)
    if write is not None:
        refuse_as_target(Path(write), model)
    prepared = [feeds.prepare(model, feed, shapes, name) for name, feed in batches]
    subject = OnnxSubject(model, [feed for feed, _ in prepared], format)
    report = assess(subject)
    warnings, headroom = [*(note for _, notes in prepared for note in notes), *report.warnings], report.headroom
    assert headroom is not None
    headroom = dataclasses.replace(headroom, layers=tuple(map(subject.with_module, headroom.layers)))
    if write is not None and headroom.error is not None and headroom.error <= headroom.tolerance:
        if data := save(subject.converted(frozenset(headroom.keep)), Path(write)):
            warnings.insert(0, Note(f"{os.fspath(write)} has its weights in {data}; keep the two together"))
        headroom = dataclasses.replace(headroom, written=os.fspath(write))
    elif write is not None:
        warnings.insert(0, Note(f"{os.fspath(write)} was not written, since its answers would be wrong"))
    return dataclasses.replace(report, warnings=tuple(warnings), headroom=headroom)


class OnnxSubject:
    conversion, unit = "cast", "node"

    def __init__(self, model: Model, batches: Sequence[Mapping[str, Any]], format: Format) -> None:
        self._model, self.survey = model, Survey(format)
        self.batches: Sequence[Any] = batches
        self._steps = {step.name: step for step in model.plan.all_steps()}
        self._surveyors = [_Surveyor(self.survey) for _ in batches]
        self.converted = functools.lru_cache(1)(lambda keep: self._converter.convert(keep))
        if overridden := [name for batch in batches for name in batch if name in model.plan.constants]:
            raise FeedError(
                f"the input {overridden[0]!r} has a stored value, which is what gets converted; leave it out"
            )

    def measure(self, batch: int) -> Outputs:
        try:
            outputs = Interpreter(self._model, self._surveyors[batch]).run(self.batches[batch])
        except ModelError as error:
            raise feeds.with_expectations(error, self._model) from None
        for tensor in tensors_in(outputs.values()):
            self.survey.returned(tensor.note)
        return _arrays(map(unwrap, outputs.values()))

    def run(self, batch: int, keep: Keep | None) -> Run:
        if not self._narrowings.by_node:
            what = f"no float32 node that can take {self.survey.format.name}"
            raise ModelError(f"{self._model.path} has {what}; `tensorsan run` checks a model as it is")
        try:
            model = self._model if keep is None else self.converted(keep)
            report, outputs = trace(model, self.batches[batch], program=_PROGRAM)
        except ModelError as error:
            # It ran in float32, so a rounded value has become a wrong index or shape.
            return Run(Report(warnings=(Note(f"after the conversion, {error}"),)), None)
        return Run(report, None if outputs is None else _arrays(outputs.values()))

    def without_margin(self, batches: Sequence[int]) -> Keep:
        by_node = self._narrowings.by_node
        return frozenset(
            node
            for batch in batches
            for node, is_result, mark in self._surveyors[batch].large
            if node in by_node and not mark.mask and (by_node[node].outputs or not is_result)
        )

    def parts(self) -> dict[str, int]:
        return dict.fromkeys(self._narrowings.by_node, 1)

    def listed(self, keep: Keep) -> tuple[str, ...]:
        return tuple(name for name in self._steps if name in keep)

    def is_kept(self, name: str, keep: Keep) -> bool:
        return name in keep

    def origin_in(self, part: str) -> Origin:
        step = self._steps.get(part)
        return Origin(*line_of(step.place), step.op, step.place.module(), "forward", node=part) if step else Origin()

    def with_module(self, layer: Layer) -> Layer:
        step = self._steps.get(layer.name)
        return dataclasses.replace(layer, module=step.place.module() or None) if step else layer

    def share_converted(self, keep: Keep) -> float | None:
        return self._converter.share_of_weights(keep)

    def notes(self) -> Sequence[Note]:
        refused = collections.Counter(step.op for step in self._narrowings.refused)
        listed = ", ".join(f"{op} ({number})" for op, number in refused.items())
        opset, name = self._model.kernels.opsets.get(""), self.survey.format.name
        notes = [f"these ops stay float32, since opset {opset} gives them no {name}: {listed}"] if refused else []
        return list(map(Note, notes))

    @functools.cached_property
    def _narrowings(self) -> Narrowings:
        seen = {name: type for surveyor in self._surveyors for name, type in surveyor.types.items()}
        return Narrowings(self._model, self.survey.format, seen)

    @functools.cached_property
    def _converter(self) -> Converter:
        masks = {layer.name for layer in self.survey.constants() if layer.mask}
        unfit = {layer.name for layer in self.survey.constants()} - masks
        return Converter(self._model, self.survey.format, self._narrowings, masks, unfit)


class _Surveyor(Watcher):
    """One batch's run. A tensor's note is its Mark."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self.types: dict[str, int] = {}
        self.large: set[tuple[str, bool, Mark]] = set()
        """The values near the limit: each with a node, and whether it is that node's result or its operand."""

    def fed(self, name: str, tensor: Tensor) -> None:
        tensor.note = self._survey.given(name, tensor.array) if tensor.format else Mark()

    def loaded(self, name: str, tensor: Tensor, user: Step | None, *, literal: bool) -> None:
        kind = "constant" if literal or tensor.array.size == 1 else "weight"
        tensor.note = self._survey.constant(name, tensor.array, kind, user and user.name) if tensor.format else Mark()

    def ran(self, step: Step, op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rerun: Rerun) -> None:
        operands = [Operand(tensor.array, tensor.note) for tensor in ops.operands_read(op, inputs)]
        floats = [tensor for tensor in outputs if tensor.format]
        if floats and (fill := step.fill) is not None:
            operands.append(Operand(fill, self._survey.constant(step.name, fill)))
        marks = self._survey.op(step.name, step.op, ops.rule_of(op), operands, [tensor.array for tensor in floats])
        for tensor in outputs:
            tensor.note = marks[floats.index(tensor)] if tensor.format else Mark()
        near = self._survey.near
        self.large.update((step.name, False, each.mark) for each in operands if each.mark.max_abs > near)
        self.large.update((step.name, True, mark) for mark in marks if mark.max_abs > near)

    def named(self, name: str, tensor: Tensor) -> None:
        if code := tensor.code:
            self.types[name] = code


def _arrays(outputs: Iterable[Any]) -> Outputs:
    flat = (
        each for output in outputs if output is not None for each in (output if isinstance(output, list) else [output])
    )
    return [np.array(list(each.values())) if isinstance(each, dict) else each for each in flat]
