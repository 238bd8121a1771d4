"""Every known status: the vendors' names and numbers, joined with our advice. It is read on first use."""

from __future__ import annotations

import functools
import operator
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex

from tensorsan._invocation import tracer
from tensorsan.status._libraries import LIBRARIES, library_named
from tensorsan.status._model import Status

_HERE = Path(__file__).parent
_CUDNN_CATEGORY = 1000


class Table(NamedTuple):
    by_code: dict[int, Status]
    by_name: dict[str, Status]
    """By `spelling`. It includes aliases, and names without their prefix."""


def lookup(library: str, code_or_name: SupportsIndex | str) -> Status:
    """Find a status by its number, or by its name in any case. A ValueError says that there is none."""
    library = library_named(library)
    status = find(library, code_or_name)
    if status is None:
        raise ValueError(f"{LIBRARIES[library].title} has no status {code_or_name!r} that tensorsan knows")
    return status


def find(library: str, key: SupportsIndex | str) -> Status | None:
    if isinstance(key, str) and (number := number_in(key)) is not None:
        key = number
    table = tables()[library]
    status = table.by_name.get(spelling(key)) if isinstance(key, str) else table.by_code.get(operator.index(key))
    # cuDNN 9 reuses none of the earlier numbers, so nobody has to know which version they have.
    return find("cudnn8", key) if status is None and library == "cudnn" else status


def status_of(library: str, code: int, name: str | None = None) -> Status:
    """Also for a code that is newer than the table."""
    if known := find(library, code):
        return known
    category = find(library, code - code % _CUDNN_CATEGORY) if library == "cudnn" and code > _CUDNN_CATEGORY else None
    fallback = category or Status(library, "", code, advice=LIBRARIES[library].advice)
    return replace(fallback, code=code, name=name or "unknown status")


def number_in(text: str) -> int | None:
    if match := re.fullmatch(r"(-?[0-9]{1,20})|0x([0-9a-f]{1,16})", text.strip().lower()):
        return int(match[1]) if match[1] else int(match[2], 16)
    return None


def spelling(name: str) -> str:
    """What is left of a name without its enum, its case and its underscores."""
    return re.split(r"\.|::", name.strip())[-1].replace("_", "").lower()


def follows(status: Status) -> str | None:
    """What the status is often only an echo of: "runtime", "anything" or None."""
    return _entry(status.library, status.name).get("follows")


@functools.cache
def tables() -> dict[str, Table]:
    tables = {library: Table({}, {}) for library in LIBRARIES}
    for line in (_HERE / "codes.tsv").read_text(encoding="utf-8").splitlines()[1:]:
        library, number, name, *message = line.split("\t")
        (by_code, by_name), code, prefix = tables[library], int(number), LIBRARIES[library].prefix
        status = by_code.setdefault(code, _with_advice(Status(library, name, code, *message[:1])))  # type: ignore[arg-type]
        short = name.removeprefix(prefix) if code else "success"
        by_name.update({spelling(each): status for each in (name, short, prefix + short)})
    return tables


def _with_advice(status: Status) -> Status:
    if not status.code:
        return replace(status, meaning="The call succeeded.", failure=False)
    entry = {key: value for key, value in _entry(status.library, status.name).items() if key != "follows"}
    if entry.get("failure", True):
        entry.setdefault("advice", LIBRARIES[status.library].advice)
    return replace(status, **entry)


def _entry(library: str, name: str) -> dict[str, Any]:
    entries = advice()
    # The name of a code of cuDNN 9 starts with that of its category.
    while library == "cudnn" and name and name not in entries:
        name = name.rpartition("_")[0]
    return entries.get(name, {})


@functools.cache
def advice() -> dict[str, dict[str, Any]]:
    import tomllib

    entries = tomllib.loads((_HERE / "advice.toml").read_text(encoding="utf-8"))["status"]
    for entry in (each for each in entries if "advice" in each):
        entry["advice"] = entry["advice"].format(tracer=tracer(), synced_tracer=tracer("sync"))
    return {name: entry for entry in entries for name in entry.pop("names").split()}
