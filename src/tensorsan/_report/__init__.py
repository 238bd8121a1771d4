"""The report: what was found, what was let pass and what was not checked."""

from tensorsan._report.error import NumericsError
from tensorsan._report.model import (
    Damage,
    Finding,
    Frame,
    Ignored,
    Link,
    Magnitudes,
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
    "Damage",
    "Finding",
    "Frame",
    "Ignored",
    "Link",
    "Magnitudes",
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
