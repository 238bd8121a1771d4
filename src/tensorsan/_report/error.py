"""The error that carries a report."""

from tensorsan._errors import TensorsanError
from tensorsan._report.model import Unchecked
from tensorsan._report.report import Report

_LOST = Unchecked("the values behind this error", "the error was made from its message alone, without its report")


class NumericsError(TensorsanError, FloatingPointError):
    """A non-finite value did harm. `report` says where it was born."""

    __module__ = "tensorsan"

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        # Loaded late, since most scans raise nothing and should start quickly.
        from tensorsan._report.provenance import stamped

        # A DataLoader raises a worker's error again from its text. The stand-in must not read as clean.
        self.report = Report(unchecked=(_LOST,)) if report is None else stamped(report)
