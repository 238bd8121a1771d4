"""Runs the analyses again on a saved tape, with no framework."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorsan._analyses.blame.analysis import Blame
from tensorsan._analyses.blame.jax_blame import JaxBlame
from tensorsan._analyses.blame.onnx_blame import OnnxBlame
from tensorsan._analyses.health import Health
from tensorsan._analyses.peaks import PeakHistory
from tensorsan._errors import TensorsanError
from tensorsan._report import Report
from tensorsan._trace.session import Analysis, Session
from tensorsan._trace.tape_file import read_tape


class Replay(NamedTuple):
    """Each report that the run gave, and the one that the analyses give now at the same point of the tape."""

    saved: list[Report]
    replayed: list[Report]


def replay(path: str | os.PathLike[str]) -> Replay:
    """The two lists are equal unless an analysis has changed since the tape was saved."""
    reports = Replay([], [])
    with open(path, encoding="utf-8") as file:
        header, items = read_tape(file)
        session = Session(*_analyses_for(header))
        for item in items:
            if isinstance(item, Report):
                reports.saved.append(_without_times(item))
                # The saved report has been through JSON, which redacts it.
                reports.replayed.append(_without_times(Report.from_json(session.report().to_json())))
            else:
                session.emit(item)
    return reports


def _analyses_for(header: Mapping[str, Any]) -> list[Analysis]:
    match header["frontend"]:
        case "torch":
            return [Blame(header["ignore"], keep_going=header["keep_going"]), PeakHistory(), Health(header["ignore"])]
        case "jax":
            return [JaxBlame(header["ignore"])]
        case "onnx":
            return [OnnxBlame(header["ignore"])]
    raise TensorsanError(f"the tape is from an unknown frontend, {header['frontend']!r}; record it again")


def _without_times(report: Report) -> Report:
    findings = tuple(dataclasses.replace(finding, time=None) for finding in report.findings)
    return dataclasses.replace(report, findings=findings)
