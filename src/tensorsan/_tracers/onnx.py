"""One run of a model on the tape, from its inputs to its report."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorsan._analyses.blame import onnx_advice
from tensorsan._analyses.blame.findings import Program
from tensorsan._frontends.onnx import feeds
from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.interpreter import Interpreter
from tensorsan._frontends.onnx.model import Model, load
from tensorsan._frontends.onnx.recorder import Recorder
from tensorsan._frontends.onnx.seeds import Shapes
from tensorsan._frontends.onnx.tensors import unwrap
from tensorsan._report import Report

_PROGRAM = Program(
    fixes=onnx_advice.fixes(
        then="`tensorsan headroom` on the float32 model finds the nodes to keep, and writes that model."
    )
)


def locate(
    path: str | os.PathLike[str],
    feed: Mapping[str, Any] | Sequence[Any] | None,
    *,
    ignore: Iterable[str] = (),
    shapes: Shapes | None = None,
) -> Report:
    """Run a model once. Without a feed it gets seeded inputs, whose dynamic axes `shapes` may set."""
    model = load(path)
    checked, notes = feeds.prepare(model, feed, shapes)
    report, _ = trace(model, checked, ignore)
    return dataclasses.replace(report, warnings=(*notes, *report.warnings))


def trace(
    model: Model, feed: Mapping[str, Any], ignore: Iterable[str] = (), program: Program = _PROGRAM
) -> tuple[Report, dict[str, Any] | None]:
    """The report of one run, and its outputs if it got that far."""
    recorder = Recorder(ignore)
    interpreter = Interpreter(model, recorder)
    try:
        outputs = interpreter.run(feed)
    except ModelError as error:
        recorder.dropped.stopped()
        recorder.judge.release_absorbed(all=True)
        if not recorder.judge.harms:
            raise feeds.with_expectations(error, model) from None
        recorder.judge.ledger.leave_unchecked("the rest of the model", str(error))
        return recorder.report(program), None
    for name, item in outputs.items():
        recorder.returned(name, item)
    for step in model.plan.all_steps():
        idle = [name for name, body in step.bodies.items() if body not in interpreter.entered]
        for name in idle if step in recorder.branches.deciders else ():
            recorder.judge.ledger.warn(f"these inputs did not reach the {name}", step.place)
    return recorder.report(program), {name: unwrap(item) for name, item in outputs.items()}
