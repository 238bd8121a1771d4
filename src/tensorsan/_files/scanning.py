"""One scan, from paths to a report."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tensorsan._census.result import census_fields
from tensorsan._files import counting, quantized, series, state_files, unfinished
from tensorsan._files.errors import UnreadableError, WrongCallError, cause_of
from tensorsan._files.find import Survey
from tensorsan._files.judge import FLOATS, Judge
from tensorsan._files.listing import Listing, Places
from tensorsan._files.names import in_number_order
from tensorsan._files.patterns import Patterns
from tensorsan._files.series import Member
from tensorsan._files.verdicts import verdicts
from tensorsan._report import Note, Report, StoredTensor, Unchecked
from tensorsan._report.scan import Scan, last_healthy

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
        # Each checkpoint that is in no run is judged as a run of its own.
        alone = [[Member(listing.path, 0, [listing])] for listing in self._listings if listing.shown not in steps]
        filtered = len(self.tensors) < len(self._every)
        zero_weights = self._judge.zeros([*runs, *alone], floats, steps, filtered)
        diverging = self._judge.growth([*runs, *alone], floats, steps)
        paths = unfinished.paths_around(self._listings, self._survey.roots)
        broken = self._judge_settings(paths, runs, steps)
        signs = unfinished.signs(paths, self._listings, self._survey.roots, runs, broken)
        unchecked = [part for listing in self._listings for part in listing.unchecked]
        unchecked += [Unchecked(self._survey.shown(path), why) for path, why in signs.items()]
        if self._every and not self.tensors:
            unchecked.append(Unchecked(f"all {len(self._every):,} tensors", "the filters by name leave none of them"))
        warnings = [note for listing in self._listings for note in listing.warnings if self._is_wanted(note)]
        warnings += [*self._judge.warnings, *self._idle_patterns()]
        checkpoints = verdicts(runs, rows, self._judge.findings, signs, diverging, self._survey.shown)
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
        if not expected:
            return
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
            size, counts, first = results.tallies.get(number, counting.EMPTY)
            # What was read of a tensor can show that it is bad, but not that it is good.
            if first is None and number in results.failures:
                continue
            if first is not None and tensor.first_of_block:
                first = tensor.first_of_block(first)
            row = StoredTensor(
                tensor.file, tensor.name, tensor.dtype, tensor.shape, *census_fields(size, counts, first)
            )
            self._judge.judge(row, tensor, steps.get(tensor.file))
            rows.append(row)
            if (row.dtype in FLOATS or tensor.first_of_block) and not (self._allow and self._allow.match(row.name)):
                floats.append(row)
        return tuple(rows), floats

    def _judge_settings(self, paths: list[str], runs: list[list[Member]], steps: dict[str, int]) -> dict[str, str]:
        """Those in the checkpoints, and those in the state files among `paths`. Return why each broken one is."""
        settings = [(each.shown, pair, steps.get(each.shown)) for each in self._listings for pair in each.bad_settings]
        folders = {member.path: member.step for run in runs for member in run}
        with_tensors = {path for each in self._listings for path in (each.path, os.path.dirname(each.path) or ".")}
        broken = {}
        for folder, path in ((each, path) for each in paths for path in state_files.among(each)):
            try:
                step = next((folders[outer] for outer in series.way_up(path) if outer in folders), None)
                found = state_files.bad_settings(state_files.read_json(path))
                settings += [(self._survey.shown(path), pair, step) for pair in found]
            except (OSError, UnreadableError) as error:
                # A project's own config.json, further out, may have comments or a value on each line.
                is_numbered = series.step_in(os.path.basename(os.path.abspath(folder))) is not None
                if folder in with_tensors or is_numbered or path.endswith(("state.json", "model_index.json")):
                    broken[path] = cause_of(error)
        for file, (name, number), step in settings:
            if self._wants(name):
                self._judge.setting(file, name, number, step)
        return broken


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
