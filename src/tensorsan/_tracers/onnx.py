"""One run of a model on the tape, from its inputs to its report."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorsan._analyses.blame.onnx_blame import OnnxBlame
from tensorsan._frontends.onnx import feeds
from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.interpreter import GraphInterpreter
from tensorsan._frontends.onnx.model import OnnxModel, load
from tensorsan._frontends.onnx.seeds import Shapes
from tensorsan._report import Report
from tensorsan._trace.records import End, Program
from tensorsan._trace.session import Session
from tensorsan._trace.tape_file import TapeWriter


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
    model: OnnxModel, feed: Mapping[str, Any], ignore: Iterable[str] = (), program: Program | None = None
) -> tuple[Report, dict[str, Any] | None]:
    """The report of one run, and its outputs if it got that far."""
    blame, program = OnnxBlame(ignore), program or Program()
    session = Session(blame, tape=TapeWriter.if_asked(frontend="onnx", ignore=ignore))

    def stop_the_loop() -> None:
        if loop := blame.branches.endless_loop:
            raise ModelError(f"a NaN decides whether the loop {loop.node} goes on, so it might never end")

    session.deliver = stop_the_loop
    try:
        outputs = GraphInterpreter(model, session).run(feed)
    except ModelError as error:
        session.emit(program)
        if not blame.findings:
            raise feeds.with_expectations(error, model) from None
        session.leave_unchecked("the rest of the model", str(error))
        return session.report(), None
    session.emit(End())
    session.emit(program)
    return session.report(), outputs
