"""`ts.scan`: the census of stored tensors, by one process."""

from __future__ import annotations

import os
from collections.abc import Iterable

from tensorsan._files import counting
from tensorsan._files.scanning import Plan, without_collection
from tensorsan._report import Report
from tensorsan._report.provenance import stamping


@stamping
def scan(
    *paths: str | os.PathLike[str],
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    allow: str | Iterable[str] = (),
    fits: object = None,
) -> Report:
    """Count every tensor in some checkpoints: files, folders, patterns or `hf://owner/name`.

    `include` and `exclude` choose tensors by shell patterns for their names, and `allow` names those whose non-finite
    values are meant. With a format as `fits`, values that would overflow it are warned of. A file that cannot be read
    raises nothing: it is listed in the report's `unchecked`.
    """
    with without_collection():
        plan = Plan([os.fsdecode(path) for path in paths], include, exclude, allow, fits)
        return plan.report(counting.count(plan.tensors))
