"""One scan, from paths to a report."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tensorsan._files import counting, divergence, quantized, roles, series, state_files, unfinished, zeros
from tensorsan._files.errors import UnreadableError, WrongCallError, cause_of
from tensorsan._files.find import Survey
from tensorsan._files.judge import FLOATS, Judge
from tensorsan._files.lacking import lacking
from tensorsan._files.listing import Listing, Places
from tensorsan._files.names import in_number_order
from tensorsan._files.patterns import Patterns
from tensorsan._files.series import Member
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
        folders: dict[str, list[Listing]] = {}
        for listing in self._listings:
            folders.setdefault(os.path.dirname(listing.path), []).append(listing)
        for listings in folders.values():
            quantized.retype([tensor for listing in listings for tensor in listing.tensors])
        for listing in self._listings:
            quantized.add_offsets(listing)
        self._every = [tensor for listing in self._listings for tensor in listing.tensors]
        filters = self._include or self._exclude
        self.tensors = [tensor for tensor in self._every if self._wants(tensor.name)] if filters else self._every

    def _wants(self, name: str) -> bool:
        return (not self._include or self._include.match(name)) and not self._exclude.match(name)

    def report(self, results: counting.Results) -> Report:
        runs = series.runs_among(self._listings, self._survey.roots)
        steps = {listing.shown: member.step for run in runs for member in run for listing in member.listings}
        self._note_failures(results)
        rows, floats = self._rows(results, steps)
        zero_weights = self._judge_zeros(runs, floats, steps)
        diverging = self._judge_growth(runs, floats, steps)
        signs = self._signs(runs)
        for listing in self._listings:
            self._judge_settings(listing.shown, listing.bad_settings, steps.get(listing.shown))
        unchecked = [part for listing in self._listings for part in listing.unchecked]
        unchecked += [Unchecked(self._survey.shown(path), why) for path, why in signs.items()]
        if self._every and not self.tensors:
            unchecked.append(Unchecked(f"all {len(self._every):,} tensors", "the filters by name leave none of them"))
        warnings = [note for listing in self._listings for note in listing.warnings if self._is_wanted(note)]
        warnings += [*self._survey.warnings, *self._judge.warnings, *self._idle_patterns()]
        checkpoints = self._checkpoints(runs, rows, signs, diverging)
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
                zero_weights=zero_weights,
            ),
        )

    def _is_wanted(self, note: Note) -> bool:
        return note.tensor is None or (self._wants(note.tensor) and not self._allow.match(note.tensor))

    def _idle_patterns(self) -> Iterator[Note]:
        names = [tensor.name for tensor in self._every] if self._include or self._exclude else []
        for option, patterns in {"include": self._include, "exclude": self._exclude}.items():
            yield from (Note(f"the {option} pattern {text!r} matches no tensor") for text in patterns.unused(names))

    def _note_failures(self, results: counting.Results) -> None:
        failed: dict[str, dict[str, list[str]]] = {}
        for number, why in sorted(results.failures.items()):
            failed.setdefault(self.tensors[number].file, {}).setdefault(why, []).append(self.tensors[number].name)
        told = {(file, why) for file, whys in failed.items() for why in whys}
        for file, name, why in self._failed_checksums(results):
            if (file, why) not in told:
                failed.setdefault(file, {}).setdefault(why, []).append(name)
        for listing in self._listings:
            if not _note_changes(listing):
                for why, (name, *others) in failed.get(listing.shown, {}).items():
                    listing.fail(why, f"{name} and {len(others):,} more" if others else name)

    def _failed_checksums(self, results: counting.Results) -> Iterator[tuple[str, str, str]]:
        """Each with its file, the tensor or member that it is of, and why it failed."""
        expected = [(listing, checksum) for listing in self._listings for checksum in listing.checksums]
        if len(self.tensors) < len(self._every):
            chosen, listed = Places(self.tensors), Places(self._every)
            expected = [pair for pair in expected if chosen.first_in(pair[1]) or not listed.first_in(pair[1])]
        failures = counting.verify([checksum for _, checksum in expected], self.tensors, results)
        places = Places(self.tensors if failures else ())
        for number, why in sorted(failures.items()):
            listing, checksum = expected[number]
            yield listing.shown, places.first_in(checksum) or checksum.member, why

    def _rows(
        self, results: counting.Results, steps: dict[str, int]
    ) -> tuple[tuple[StoredTensor, ...], list[StoredTensor]]:
        """All of them, and those of floats whose values `allow` does not excuse."""
        rows, floats = [], []
        for number, tensor in enumerate(self.tensors):
            *counts, first = results.tallies.get(number, counting.EMPTY)
            # What was read of a tensor can show that it is bad, but not that it is good.
            if first is None and number in results.failures:
                continue
            if first is not None and tensor.first_of_block:
                first = tensor.first_of_block(first)
            row = StoredTensor(tensor.file, tensor.name, tensor.dtype, tensor.shape, *counts, first, first is None)  # type: ignore[arg-type,call-arg]
            self._judge.judge(row, tensor, steps.get(tensor.file))
            rows.append(row)
            if (row.dtype in FLOATS or tensor.first_of_block) and not (self._allow and self._allow.match(row.name)):
                floats.append(row)
        return tuple(rows), floats

    def _judge_zeros(self, runs: list[list[Member]], rows: list[StoredTensor], steps: dict[str, int]) -> int:
        """Return how many weights are zero with nothing to show whether they are meant to be."""
        if not any(row.zero == row.size > 1 for row in rows):
            return 0
        models = {file for each in self._listings for file in series.model_files(Member(each.path, 0, [each]))}
        in_runs = {file for run in runs for member in run for file in series.model_files(member)}
        rows = [row for row in rows if row.file in (in_runs if row.file in steps else models)]
        # The weights that a filter leaves are no sample of their file.
        found = [] if len(self.tensors) < len(self._every) else list(zeros.in_blank_files(rows))
        found += [pair for run in runs for pair in zeros.wiped(run, rows)]
        signs = {id(row): sign for row, sign in found}
        doubtful = 0
        for row in rows:
            if id(row) in signs:
                self._judge.zero(row, signs[id(row)], steps.get(row.file))
            elif zeros.is_zero_matrix(row) and roles.is_of_the_model(row.name) and not roles.starts_at_zero(row.name):
                self._judge.warn(f"a {row.dtype} matrix of shape {list(row.shape)} is all zero", row)
                doubtful += roles.is_weight(row.name)
        return doubtful

    def _judge_growth(self, runs: list[list[Member]], rows: list[StoredTensor], steps: dict[str, int]) -> set[str]:
        """Return the paths of the checkpoints that are diverging. The first of each run is a finding."""
        by_file: dict[str, list[StoredTensor]] = {}
        for row in rows:
            by_file.setdefault(row.file, []).append(row)
        alone = [[Member(listing.path, 0, [listing])] for listing in self._listings if listing.shown not in steps]
        paths = set()
        for run in (*runs, *alone):
            held = [row for member in run for listing in member.listings for row in by_file.get(listing.shown, ())]
            signs = list(divergence.diverging(run, held))
            paths |= {member.path for member, _, _ in signs}
            for _, row, sign in signs[:1]:
                self._judge.diverging(row, sign, steps.get(row.file))
        return paths

    def _judge_settings(self, file: str, settings: Iterable[tuple[str, complex]], step: int | None) -> None:
        for name, number in settings:
            if self._wants(name):
                self._judge.setting(file, name, number, step)

    def _signs(self, runs: list[list[Member]]) -> dict[str, str]:
        """What shows that a save did not finish, by path. A checkpoint that is known to be incomplete needs no more."""
        roots = self._survey.roots
        paths = unfinished.paths_around(self._listings, roots)
        steps = {member.path: member.step for run in runs for member in run}
        signs: dict[str, str] = {}
        for path in (path for folder in paths for path in state_files.among(folder)):
            try:
                numbers = state_files.non_finite(state_files.read_json(path))
                step = next((steps[outer] for outer in unfinished.way_up(path) if outer in steps), None)
                self._judge_settings(self._survey.shown(path), [n for n in numbers if roles.is_bad_setting(*n)], step)
            except (OSError, UnreadableError) as error:
                signs[path] = cause_of(error)
        failed = [listing.path for listing in self._listings if listing.unchecked]
        signs = {path: why for path, why in signs.items() if path not in failed}
        known = {outer for path in (*failed, *signs) for outer in unfinished.way_up(path)}
        inferred = [(member.path, f"it may be unfinished: {why}") for run in runs for member, why in lacking(run)]
        for path, why in (*unfinished.signs(paths, self._listings, roots), *inferred):
            if path not in known:
                signs[path] = why
                known.update(unfinished.way_up(path))
        return signs

    def _checkpoints(
        self, runs: list[list[Member]], rows: Sequence[StoredTensor], signs: Iterable[str], diverging: set[str]
    ) -> list[list[Checkpoint]]:
        shown, read = self._survey.shown, {row.file for row in rows}
        spoilt = {outer for path in signs for outer in unfinished.way_up(path)}
        causes: dict[str, str] = {}
        for finding in sorted(self._judge.findings, key=lambda finding: finding.cause != "bad_weight"):
            for outer in unfinished.way_up(finding.origin.file or "") if finding.cause != "divergence" else ():
                causes.setdefault(outer, finding.cause)

        def checkpoint(member: Member) -> Checkpoint | None:
            path = shown(member.path)
            if path in causes:
                return Checkpoint(path, member.step, "findings", causes[path])
            if member.path in spoilt or any(listing.unchecked for listing in member.listings):
                return Checkpoint(path, member.step, "incomplete")
            # Such as the metrics of that step.
            if not any(listing.tensors for listing in member.listings):
                return None
            if not any(listing.shown in read for listing in member.listings):
                return Checkpoint(path, member.step, "incomplete")
            return Checkpoint(path, member.step, "diverging" if member.path in diverging else "clean")

        return [found for run in runs if (found := list(filter(None, map(checkpoint, run))))]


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
