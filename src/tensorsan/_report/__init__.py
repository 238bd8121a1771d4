"""The report: what was found, what was let pass and what was not checked."""

from tensorsan._report.error import NumericsError
from tensorsan._report.model import (
    Finding,
    Frame,
    Ignored,
    Link,
    Note,
    Origin,
    StoredTensor,
    Symptom,
    Unchecked,
    Values,
)
from tensorsan._report.report import SCHEMA, Report, ReportError

__all__ = [
    "SCHEMA",
    "Finding",
    "Frame",
    "Ignored",
    "Link",
    "Note",
    "NumericsError",
    "Origin",
    "Report",
    "ReportError",
    "StoredTensor",
    "Symptom",
    "Unchecked",
    "Values",
]
