"""Saves a tape as lines of JSON, and reads it back with no framework.

A saved tape is for developers, to prove that a change to an analysis changes no report. Its form is no promise.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import enum
import hashlib
import io
import itertools
import json
import os
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from tensorsan import formats
from tensorsan._census import Counts
from tensorsan._errors import TensorsanError
from tensorsan._report import Damage, Frame, Note, Report, Values
from tensorsan._trace.health_records import NarrowedGradient, Settings, WeightSamples
from tensorsan._trace.input_records import ArrayBirth, InputSource, Spread
from tensorsan._trace.inspector import Inspector, Layout, SavedCall
from tensorsan._trace.ops import Role, Rule, rule_for
from tensorsan._trace.patterns import Suppressions
from tensorsan._trace.places import Place, SavedPlace, When
from tensorsan._trace.project import Project
from tensorsan._trace.records import ExternalWrite, FusedKernel, Op, Record, UseKind
from tensorsan._trace.values import UNCOUNTED, Value

VARIABLE = "TENSORSAN_TAPES"
"""Names the folder into which each trace saves its tape."""

_SAMPLES = NarrowedGradient, Settings, WeightSamples, ArrayBirth, InputSource, Spread, Values
_PARTS = Counts, Damage, ExternalWrite, Frame, FusedKernel, Layout, Note, Role, Rule, UseKind, When, *_SAMPLES
_QUESTIONS = [name for name in vars(Inspector) if not name.startswith("_") and name != "call"]


class TapeWriter:
    def __init__(self, folder: str, header: Mapping[str, Any]) -> None:
        self._folder, self._header = folder, header
        self._process: int | None = None

    @classmethod
    def if_asked(cls, *, ignore: Iterable[str], **header: Any) -> TapeWriter | None:
        """The header says how to set up the analyses for a replay. Give `ignore` just as the blame gets it."""
        if not (folder := os.environ.get(VARIABLE)):
            return None
        project = ignore.project if isinstance(ignore, Suppressions) else None
        return cls(folder, {**header, "ignore": list(ignore), "project": project and dataclasses.astuple(project)})

    @contextlib.contextmanager
    def writing(self, record: Record) -> Iterator[Record]:
        """Gives the record for the analyses. It is saved after them, with all that they asked of its inspector."""
        if inspector := getattr(record, "inspector", None):
            record = dataclasses.replace(record, inspector=_SavedInspector({}, inspector))  # type: ignore[call-arg]
        yield record
        suspect = isinstance(record, Op) and not all(value.finite for value in record.inputs)
        self._write("record", (record, record.place.bad_weights() if isinstance(record, Op) and suspect else ()))

    def write_report(self, report: Report) -> None:
        self._write("report", report.to_json())

    def _write(self, kind: str, item: object) -> None:
        # A fork starts a file of its own.
        if self._process != os.getpid():
            self._process, self._encoder = os.getpid(), _Encoder()
            os.makedirs(self._folder, exist_ok=True)
            self._path = Path(self._folder, f"{time.time_ns()}-{self._process}.jsonl")
            # It holds tensors, which may be training data.
            self._path.touch(0o600)
            self._path.write_text(json.dumps(self._header) + "\n", "utf-8")
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps([kind, self._encoder.encode(item)]), file=file)


def read_tape(file: TextIO) -> tuple[dict[str, Any], Iterator[Record | Report]]:
    """The header, and then the records, with each report that the run gave in its place among them."""
    header = json.loads(next(file))
    project = header.pop("project")
    header["ignore"] = Suppressions(tuple(header["ignore"]), project and Project(project[0], tuple(project[1])))
    return header, _records_in(file)


def _records_in(file: TextIO) -> Iterator[Record | Report]:
    decoder = _Decoder()
    for kind, item in map(json.loads, file):
        if kind == "report":
            yield Report.from_json(item)
            continue
        record, weights = decoder.decode(item)
        if isinstance(record, Op) and isinstance(record.place, SavedPlace):
            record.place.weights = weights
        yield record


class _SavedInspector(Inspector):
    """Remembers the answers of a live inspector, or without one gives those that were saved."""

    def __init__(self, answers: dict[str, Any], live: Inspector | None = None) -> None:
        self.answers, self._live = answers, live

    def __getattribute__(self, name: str) -> Any:
        # Stored wrappers would form a cycle, which would keep the op's tensors alive until the next collection.
        if name in _QUESTIONS:
            return lambda *args, **kwargs: self._answer(name, args, kwargs)
        return super().__getattribute__(name)

    def call(self) -> SavedCall | None:
        """A tape holds none of a framework's own types."""
        return self._live.call() if self._live else None

    def _answer(self, name: str, args: Any, kwargs: Any) -> Any:
        question = f"{name} {hashlib.sha256(json.dumps(_Encoder().encode((args, kwargs))).encode()).hexdigest()[:16]}"
        if self._live is not None:
            self.answers[question] = getattr(self._live, name)(*args, **kwargs)
        elif question not in self.answers:
            raise TensorsanError(f"the tape holds no answer to this call of the inspector's {name}; record it again")
        return self.answers[question]


class _Encoder:
    """A value or a place is described where it first appears, and is a number from then on."""

    def __init__(self) -> None:
        self._ids: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._next_id = itertools.count()

    def encode(self, item: Any) -> Any:
        if isinstance(item, enum.Enum):
            return {"enum": type(item).__name__, "name": item.name}
        if item is None or isinstance(item, str | int | float):
            return item
        if isinstance(item, Value | Place):
            return self._with_id(item)
        if isinstance(item, formats.Format):
            return {"format": item.name}
        if isinstance(item, Rule) and item == rule_for(item.name):
            return {"rule": item.name}
        if isinstance(item, _SavedInspector):
            return {"answers": self.encode(item.answers)}
        if isinstance(item, bytes):
            return {"bytes": base64.b64encode(item).decode()}
        if isinstance(item, np.ndarray | np.generic):
            np.save(file := io.BytesIO(), np.array(item, order="C"))
            return {"array": self.encode(file.getvalue())}
        if isinstance(item, Mapping):
            return {"items": self.encode(list(item.items()))}
        if isinstance(item, (Record, *_PARTS)):
            names = getattr(item, "_fields", None) or [field.name for field in dataclasses.fields(item)]  # type: ignore[arg-type]
            return {"type": type(item).__name__, "fields": {name: self.encode(getattr(item, name)) for name in names}}
        return list(map(self.encode, item))

    def _with_id(self, item: Value | Place) -> Any:
        if item in self._ids:
            return {"id": self._ids[item]}
        number = self._ids[item] = next(self._next_id)
        if isinstance(item, Place):
            return {"id": number, "place": self.encode(item.__reduce__()[1])}
        counts = None if item.counts is UNCOUNTED else item.counts
        return {
            "id": number,
            "value": self.encode((item.format, item.shape, item.size, item.basis, counts, item.place)),
        }


class _Decoder:
    def __init__(self) -> None:
        self._types: dict[str, Any] = {kind.__name__: kind for kind in (*_PARTS, *_subclasses(Record))}
        self._by_id: dict[int, Value | Place] = {}

    def decode(self, item: Any) -> Any:
        match item:
            case list():
                return tuple(map(self.decode, item))
            case {"id": number, "place": fields}:
                return self._by_id.setdefault(number, SavedPlace(*self.decode(fields)))
            case {"id": number, "value": fields}:
                format, shape, size, basis, counts, place = self.decode(fields)
                return self._by_id.setdefault(number, Value(format, shape, size, basis, counts or UNCOUNTED, place))
            case {"id": number}:
                return self._by_id[number]
            case {"type": name, "fields": fields}:
                return self._types[name](**{name: self.decode(field) for name, field in fields.items()})
            case {"enum": kind, "name": name}:
                return self._types[kind][name]
            case {"format": name}:
                return formats.get(name)
            case {"rule": name}:
                return rule_for(name)
            case {"answers": answers}:
                return _SavedInspector(self.decode(answers))
            case {"bytes": text}:
                return base64.b64decode(text)
            case {"array": data}:
                return np.load(io.BytesIO(self.decode(data)))
            case {"items": items}:
                return dict(self.decode(items))
        return item


def _subclasses(kind: type) -> Sequence[type]:
    children: list[type] = kind.__subclasses__()
    return [each for child in children for each in (child, *_subclasses(child))]
