"""The verdict on each checkpoint of a run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from tensorsan._files.series import Member, way_up
from tensorsan._report import Finding, StoredTensor
from tensorsan._report.scan import Checkpoint


def verdicts(
    runs: list[list[Member]],
    rows: Sequence[StoredTensor],
    findings: Sequence[Finding],
    unfinished: Iterable[str],
    diverging: Collection[str],
    shown: Callable[[str], str],
) -> list[list[Checkpoint]]:
    """`unfinished` and `diverging` are paths, and `shown` gives a path's name in the report."""
    read = {row.file for row in rows}
    spoilt = {outer for path in unfinished for outer in way_up(path)}
    causes: dict[str, str] = {}
    faults = dict.fromkeys((each.origin.file or "", each.cause) for each in findings if each.cause != "divergence")
    for file, cause in sorted(faults, key=lambda fault: fault[1] != "bad_weight"):
        for outer in way_up(file):
            causes.setdefault(outer, cause)

    def verdict(member: Member) -> Checkpoint | None:
        path = shown(member.path)
        if path in causes:
            return Checkpoint(path, member.step, "findings", causes[path])
        if member.path in spoilt or any(listing.unchecked for listing in member.listings):
            return Checkpoint(path, member.step, "incomplete")
        # Such as the metrics of that step, which are nothing to resume from.
        if not any(listing.tensors for listing in member.listings):
            return None
        if not any(listing.shown in read for listing in member.listings):
            return Checkpoint(path, member.step, "incomplete")
        return Checkpoint(path, member.step, "diverging" if member.path in diverging else "clean")

    return [checkpoints for run in runs if (checkpoints := list(filter(None, map(verdict, run))))]
