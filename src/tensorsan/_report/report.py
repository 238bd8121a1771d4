"""The Report, and its life as a JSON file."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tensorsan._errors import TensorsanError
from tensorsan._report.codec import decode, dumps, fields_of
from tensorsan._report.comparison import Comparison
from tensorsan._report.headroom import Headroom
from tensorsan._report.model import Finding, Ignored, Magnitudes, Note, Run, StoredTensor, Unchecked
from tensorsan._report.outputs import JSON, write_output
from tensorsan._report.scan import Scan
from tensorsan.status._model import Explanation

SCHEMA = 1

renderers: dict[Literal["html", "text"], Callable[[Report], str]] = {}
"""How a report shows itself. They lie a layer above, and register here when they are loaded."""


class ReportError(TensorsanError):
    """A report could not be read or written."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """What was found, what was let pass and what was not checked."""

    schema: int = SCHEMA
    program_status: int | None = None
    """The exit status of the program under `tensorsan run`."""
    findings: tuple[Finding, ...] = ()
    warnings: tuple[Note, ...] = ()
    ignored: tuple[Ignored, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    tensors: tuple[StoredTensor, ...] = ()
    magnitudes: tuple[Magnitudes, ...] = ()
    scan: Scan | None = None
    headroom: Headroom | None = None
    comparison: Comparison | None = None
    statuses: tuple[Explanation, ...] = ()
    """The GPU errors that the program died of, root cause first."""
    run: Run | None = field(default=None, compare=False)

    @property
    def verdict(self) -> Literal["clean", "findings", "incomplete"]:
        if self.findings:
            return "findings"
        return "incomplete" if self.unchecked else "clean"

    def __str__(self) -> str:
        return renderers.get("text", repr)(self)

    def _repr_html_(self) -> str | None:
        return renderers["html"](self) if "html" in renderers else None

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        # A notebook saves this beside the page, and `repr` would spell out every tensor of a scan.
        printer.text(str(self._redacted()))

    def to_json(self) -> str:
        """Return strict JSON, with secrets redacted. A non-finite number is the string "nan", "inf" or "-inf"."""
        return dumps({"schema": self.schema, "verdict": self.verdict, **fields_of(self._redacted())}) + "\n"

    def _redacted(self) -> Report:
        # Loaded late, since most scans save nothing and should start quickly.
        from tensorsan._report.redaction import redacted

        return redacted(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """Read what `to_json` returned."""
        return _parse(text, "the text")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a report that `save` or `--json` wrote."""
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise ReportError(f"cannot read {os.fspath(path)}: {error.strerror}") from error
        return _parse(content, os.fspath(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON, atomically. It replaces no file but an earlier report or an empty one."""
        with writing(path):
            write_output(Path(path), self.to_json(), JSON)


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn an OSError into a ReportError that names the file."""
    try:
        yield
    except OSError as error:
        refusal = "will not" if isinstance(error, FileExistsError) else "cannot"
        raise ReportError(f"{refusal} write the report to {os.fspath(path)}: {error.strerror}") from error


def _parse(text: str | bytes, name: str) -> Report:
    """`name` says in an error where the text came from."""
    if not text.strip():
        raise ReportError(f"{name} is empty, so it is not a tensorsan report")
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{name} is not a tensorsan report, or is cut short: bad JSON ({error})") from None
    if not isinstance(data, dict) or not {"schema", "verdict", "findings"} <= data.keys():
        raise ReportError(f'{name} is not a tensorsan report: it lacks "schema", "verdict" or "findings"')
    if isinstance(data["schema"], int | float) and data["schema"] > SCHEMA:
        raise ReportError(
            f"{name} has schema {data['schema']}, and this version reads up to {SCHEMA}; upgrade tensorsan"
        )
    try:
        report = decode(Report, data, "report")
    except (ValueError, OverflowError) as error:
        raise ReportError(f"{name} is damaged: {error}") from None
    if data["verdict"] != report.verdict:
        raise ReportError(
            f"{name} is damaged: its verdict is {data['verdict']!r}, but its contents say {report.verdict!r}"
        )
    return report
