"""Turns the symptoms that the blame has convicted into findings, for the tracer of any framework."""

from __future__ import annotations

from collections.abc import Callable

from tensorsan._analyses.blame.analysis import Blame
from tensorsan._trace.records import Program
from tensorsan._trace.session import Session


def word_findings(session: Session, blame: Blame, program: Callable[[], Program]) -> bool:
    """Returns whether there are new ones."""
    with session.lock:
        known = len(blame.findings)
        # A symptom whose wording fails is dropped, and the next try goes on with the rest.
        for _ in range(len(blame.verdicts.convicted)):
            if session.has_news:
                with session.record_tracer_errors("the origin of a non-finite value"):
                    session.emit(program())
        return len(blame.findings) > known
