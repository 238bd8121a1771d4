"""An ONNX model as the subject of `headroom`. Its parts are nodes."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from tensorsan._analyses.ranges import LargeValue, Ranges
from tensorsan._compare import comparing
from tensorsan._compare.models import ModelRunner
from tensorsan._frontends.onnx import feeds
from tensorsan._frontends.onnx.convert import Converter, with_opset_for
from tensorsan._frontends.onnx.errors import FeedError, ModelError
from tensorsan._frontends.onnx.interpreter import GraphInterpreter
from tensorsan._frontends.onnx.model import OnnxModel, load
from tensorsan._frontends.onnx.narrowing import Narrowings
from tensorsan._frontends.onnx.saving import refuse_as_target, save
from tensorsan._frontends.onnx.seeds import Shapes
from tensorsan._headroom.assess import assess
from tensorsan._headroom.subject import Keep, Outputs, Run
from tensorsan._report import Finding, Note, Origin, Report, Unchecked
from tensorsan._report.headroom import Layer
from tensorsan._trace.onnx_records import ConvertedModel
from tensorsan._trace.patterns import Suppressions
from tensorsan._trace.places import line_of
from tensorsan._trace.session import Session
from tensorsan._tracers.onnx import trace
from tensorsan.formats import Format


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

    def __init__(self, model: OnnxModel, batches: Sequence[Mapping[str, Any]], format: Format) -> None:
        self._model, self.ranges = model, Ranges(format, lambda op: str(op.place.node))
        self.batches: Sequence[Any] = batches
        self._steps = {step.name: step for step in model.plan.all_steps()}
        self._large: dict[int, list[LargeValue]] = {}
        """By batch."""
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self.converted = functools.lru_cache(1)(lambda keep: self._converter.convert(keep))
        if overridden := [name for batch in batches for name in batch if name in model.plan.constants]:
            raise FeedError(
                f"the input {overridden[0]!r} has a stored value, which is what gets converted; leave it out"
            )

    def measure(self, batch: int) -> Outputs:
        interpreter = GraphInterpreter(self._model, Session(self.ranges))
        try:
            outputs = interpreter.run(self.batches[batch])
        except ModelError as error:
            raise feeds.with_expectations(error, self._model) from None
        self._dtypes |= interpreter.dtypes
        self._large[batch] = list(self.ranges.large)
        self.ranges.large.clear()
        return _arrays(outputs.values())

    def run(self, batch: int, keep: Keep | None) -> Run:
        if not self._narrowings.by_node:
            what = f"no float32 node that can take {self.ranges.format.name}"
            raise ModelError(f"{self._model.path} has {what}; `tensorsan run` checks a model as it is")
        try:
            model = self._model if keep is None else self.converted(keep)
            report, outputs = trace(model, self.batches[batch], program=ConvertedModel())
        except ModelError as error:
            # It ran in float32, so a rounded value has become a wrong index or shape.
            return Run(Report(warnings=(Note(f"after the conversion, {error}"),)), None)
        return Run(report, None if outputs is None else _arrays(outputs.values()))

    def compare_with_float32(self, batch: int) -> Iterable[Finding]:
        with tempfile.TemporaryDirectory() as folder:
            save(self.converted(frozenset()), path := Path(folder, "converted.onnx"))
            runner = ModelRunner(str(path), self.batches[batch], Suppressions())
            try:
                return comparing.compare(runner, "float32", None, Suppressions()).findings
            except ModelError:  # `run` has reported it.
                return ()

    def without_margin(self, batches: Sequence[int]) -> Keep:
        by_node = self._narrowings.by_node
        large = (each for batch in batches for each in self._large[batch] if not each.magnitude.is_mask)
        return frozenset(
            each.part
            for each in large
            if each.part in by_node and (by_node[each.part].outputs or each.result_format is None)
        )

    def wide_layers(self) -> Collection[tuple[str, str]]:
        narrow = self._narrowings.by_node.keys()
        # A float32 node's result is cast if a narrow node reads it.
        cast = {each.magnitude.part for large in self._large.values() for each in large if each.part in narrow}
        wide = self._steps.keys() - narrow - cast
        return {(layer.name, layer.op) for layer in self.ranges.layers() if layer.name in wide}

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
        opset, name = self._model.kernels.opsets.get(""), self.ranges.format.name
        notes = [f"these ops stay float32, since opset {opset} gives them no {name}: {listed}"] if refused else []
        return list(map(Note, notes))

    def unchecked(self) -> Sequence[Unchecked]:
        return ()

    @functools.cached_property
    def _narrowings(self) -> Narrowings:
        seen = {name: helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in self._dtypes.items()}
        return Narrowings(self._model, self.ranges.format, seen)

    @functools.cached_property
    def _converter(self) -> Converter:
        masks = {layer.name for layer in self.ranges.constants() if layer.mask}
        unfit = {layer.name for layer in self.ranges.constants()} - masks
        return Converter(self._model, self.ranges.format, self._narrowings, masks, unfit)


def _arrays(outputs: Iterable[Any]) -> Outputs:
    flat = (
        each for output in outputs if output is not None for each in (output if isinstance(output, list) else [output])
    )
    return [np.array(list(each.values())) if isinstance(each, dict) else each for each in flat]
