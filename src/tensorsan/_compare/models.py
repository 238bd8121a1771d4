"""Runs an ONNX model as one side of a comparison."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorsan._imports import require
from tensorsan._report import Report
from tensorsan._trace.patterns import Suppressions
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import Recording, ResultTape


def is_model(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and os.fsdecode(item).lower().endswith(".onnx")


@dataclass(eq=False)
class ModelRunner:
    path: str
    feed: Mapping[str, Any] | Sequence[Any] | None
    """None for seeded inputs."""
    suppressions: Suppressions

    def record(self, recording: Recording) -> Sequence[ResultTape]:
        require("onnx", "onnx", "an ONNX model")
        from tensorsan._frontends.onnx.results import OnnxResults

        writer = ResultWriter(recording)
        OnnxResults(writer).run(self.path, self.feed)
        return [writer.finish()]

    def trace(self, *, is_last: bool) -> Report:
        from tensorsan._frontends.onnx.model import load
        from tensorsan._frontends.onnx.results.inputs import converted_feed
        from tensorsan._tracers.onnx import locate

        return locate(self.path, converted_feed(load(self.path), self.feed), ignore=self.suppressions)
