"""One scan, from paths to a report."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tensorsan._files import counting, divergence, quantized, series
from tensorsan._files.errors import WrongCallError
from tensorsan._files.find import Survey
from tensorsan._files.judge import Judge
from tensorsan._files.listing import Listing, Tensor
from tensorsan._files.names import in_number_order
from tensorsan._files.patterns import Patterns
from tensorsan._report import Note, Report, StoredTensor, Unchecked
from tensorsan._report.scan import Checkpoint, Scan, last_healthy

Names = str | Iterable[str]


class Plan:
    """The tensors to count. Every rank makes the same plan."""

    def __init__(
        self, paths: Sequence[str], include: Names = (), exclude: Names = (), allow: Names = (), fits: object = None
    ) -> None:
        if not paths:
            raise WrongCallError("name a file, a folder, a pattern or hf://owner/name to scan")
        self._include, self._exclude, self._allow = Patterns(include), Patterns(exclude), Patterns(allow)
        self._judge = Judge(self._allow, fits)
        self._survey = Survey(paths)
        self._listings = sorted(self._survey.listings.values(), key=lambda listing: in_number_order(listing.path))
        folders: dict[str, list[Tensor]] = {}
        for listing in self._listings:
            folders.setdefault(os.path.dirname(listing.path), []).extend(listing.tensors)
        for tensors in folders.values():
            quantized.retype(tensors)
        self._every = [tensor for listing in self._listings for tensor in listing.tensors]
        filters = self._include or self._exclude
        self.tensors = [tensor for tensor in self._every if self._wants(tensor.name)] if filters else self._every

    def _wants(self, name: str) -> bool:
        return (not self._include or self._include.match(name)) and not self._exclude.match(name)

    def report(self, results: counting.Results) -> Report:
        runs = series.runs_among(self._listings, self._survey.roots)
        steps = {listing.shown: member.step for run in runs for member in run for listing in member.listings}
        self._note_failures(results.failures)
        rows = tuple(self._rows(results, steps))
        unchecked = [part for listing in self._listings for part in listing.unchecked]
        if self._every and not self.tensors:
            unchecked.append(Unchecked(f"all {len(self._every):,} tensors", "the filters by name leave none of them"))
        warnings = [note for listing in self._listings for note in listing.warnings if self._is_wanted(note)]
        warnings += [*self._survey.warnings, *self._judge.warnings, *self._idle_patterns()]
        checkpoints = [self._checkpoints(run, rows, warnings) for run in runs]
        files = {path: file.size for listing in self._listings for path, file in listing.files.items()}
        return Report(
            findings=tuple(sorted(self._judge.findings, key=lambda found: _order(found.origin.step))),
            warnings=tuple(warnings),
            ignored=tuple(self._judge.ignored),
            unchecked=tuple(dict.fromkeys(unchecked)),
            tensors=rows,
            scan=Scan(
                files=len(files),
                bytes=counting.total_bytes(self.tensors),
                checkpoints=tuple(checkpoint for run in checkpoints for checkpoint in run),
                resume_from=last_healthy(checkpoints[0]) if len(checkpoints) == 1 else None,
                filtered=len(self._every) - len(self.tensors),
                passed_over=self._survey.passed_over,
            ),
        )

    def _is_wanted(self, note: Note) -> bool:
        return note.tensor is None or (self._wants(note.tensor) and not self._allow.match(note.tensor))

    def _idle_patterns(self) -> Iterator[Note]:
        names = [tensor.name for tensor in self._every] if self._include or self._exclude else []
        for option, patterns in {"include": self._include, "exclude": self._exclude}.items():
            yield from (Note(f"the {option} pattern {text!r} matches no tensor") for text in patterns.unused(names))

    def _note_failures(self, failures: dict[int, str]) -> None:
        failed: dict[str, dict[str, list[str]]] = {}
        for number, why in sorted(failures.items()):
            failed.setdefault(self.tensors[number].file, {}).setdefault(why, []).append(self.tensors[number].name)
        for listing in self._listings:
            if not _note_changes(listing):
                for why, (name, *others) in failed.get(listing.shown, {}).items():
                    listing.fail(why, f"{name} and {len(others):,} more" if others else name)

    def _rows(self, results: counting.Results, steps: dict[str, int]) -> Iterator[StoredTensor]:
        for number, tensor in enumerate(self.tensors):
            *counts, first = results.tallies.get(number, counting.EMPTY)
            # What was read of a tensor can show that it is bad, but not that it is good.
            if first is None and number in results.failures:
                continue
            if first is not None and tensor.first_of_block:
                first = tensor.first_of_block(first)
            row = StoredTensor(tensor.file, tensor.name, tensor.dtype, tensor.shape, *counts, first, first is None)  # type: ignore[arg-type,call-arg]
            self._judge.judge(row, steps.get(tensor.file), tensor.first_of_block is not None)
            yield row

    def _checkpoints(
        self, run: list[series.Member], rows: Sequence[StoredTensor], warnings: list[Note]
    ) -> list[Checkpoint]:
        shown = self._survey.shown
        bad, read = {finding.origin.file for finding in self._judge.findings}, {row.file for row in rows}
        unfinished = set()
        for member, sign in series.unfinished(run):
            unfinished.add(member.path)
            if not any(listing.unchecked for listing in member.listings):
                warnings.append(Note(f"it may be unfinished: {sign}", shown(member.path)))
        signs = divergence.diverging(run, rows, self._allow)
        diverging = {member.path: sign for member, sign in signs}
        if first := next(iter(diverging), None):
            warnings.append(Note(f"the weights are diverging: {diverging[first]}", shown(first)))

        def verdict(member: series.Member) -> str:
            files = {listing.shown for listing in member.listings}
            if files & bad:
                return "findings"
            unread = any(listing.unchecked for listing in member.listings) or not files & read
            if unread or member.path in unfinished:
                return "incomplete"
            return "diverging" if member.path in diverging else "clean"

        return [Checkpoint(shown(member.path), member.step, verdict(member)) for member in run]


def _order(step: int | None) -> tuple[bool, int]:
    return step is None, step or 0


def _note_changes(listing: Listing) -> bool:
    changes = {path: change for path, file in listing.files.items() if (change := file.change())}
    for path, change in changes.items():
        listing.fail(change, None if path == listing.path else os.path.basename(path))
    return bool(changes)


@contextmanager
def without_collection() -> Iterator[None]:
    """The collector would walk every listed tensor again and again, for a third of the time of a scan of small ones."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
