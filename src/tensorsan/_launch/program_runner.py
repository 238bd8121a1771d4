"""Runs a command as one side of a comparison, as often as that takes."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from tensorsan._api.appended_files import read_journal, take_back, written_parts
from tensorsan._compare.runner import RunFailedError, without_recorded_gaps
from tensorsan._compare.written_files import read_written
from tensorsan._launch.mailbox import DIED, UNARMED, Mailbox
from tensorsan._launch.merge import Evidence, merge
from tensorsan._launch.opened_files import OpenedFiles
from tensorsan._launch.process_report import Settings
from tensorsan._launch.process_tree import is_running
from tensorsan._launch.recording_agent import OWED, TAPE
from tensorsan._launch.shared_input import SharedInput
from tensorsan._launch.signals import SignalRelay
from tensorsan._launch.supervisor import STRAGGLER_SECONDS, signal_name, start, supervise
from tensorsan._report import Report, Unchecked
from tensorsan._report.codec import encode
from tensorsan._trace.joined_tapes import joined
from tensorsan._trace.options import TraceOptions
from tensorsan._trace.patterns import Suppressions
from tensorsan._trace.results import Recording, ResultTape

_TICK_SECONDS = 0.05
_MOST_BYTES = 1 << 20


@dataclasses.dataclass(eq=False)
class ProgramRunner:
    command: Sequence[str]
    suppressions: Suppressions
    steps: int | None
    stdin: SharedInput

    def record(self, recording: Recording) -> Sequence[ResultTape]:
        with (
            SignalRelay() as relay,
            tempfile.TemporaryDirectory(prefix="tensorsan-", ignore_cleanup_errors=True) as folder,
        ):
            mailbox = Mailbox(folder)
            mailbox.create()
            Path(mailbox.recording).write_text(json.dumps(encode(dataclasses.replace(recording, steps=self.steps))))
            with (
                tempfile.TemporaryFile() as printed,
                tempfile.TemporaryFile() as errors,
                self.stdin.from_the_start() as stdin,
                _appends_taken_back() as journal,
            ):
                opened, streams = OpenedFiles(folder), {"stdin": stdin, "stdout": printed, "stderr": errors}
                program = start(self.command, mailbox, journal, opened.environment, **streams)
                relay.started(program)
                while program.poll() is None:
                    time.sleep(_TICK_SECONDS)
                    relay.forward_to(program)
                if relay.was_told_to_end:
                    raise KeyboardInterrupt
                lost = _lost_recordings(mailbox)
                said, text = _end_of(errors), _start_of(printed)
                # The folder is private, and only our own agents have written to it.
                tapes: list[ResultTape] = [
                    pickle.loads(path.read_bytes()) for path in sorted(Path(mailbox.parts).glob(f"*{TAPE}"))
                ]
                parts = opened.written_parts() | written_parts(read_journal(journal))
                has_saved = any(output.how == "saved" for tape in tapes for output in tape.outputs)
                written = read_written(parts, has_saved_tensors=has_saved)
            if program.returncode and not any(tape.failure for tape in tapes):
                raise RunFailedError(_how_it_ended(program.returncode, (*mailbox.texts(DIED), said)))
            if why := next(iter(mailbox.texts(UNARMED)), None):
                raise RunFailedError(why)
        tapes = _by_rank(tapes)
        tapes[0].printed, tapes[0].logged, tapes[0].written = text, said, written
        tapes[0].gaps += lost
        return tapes

    def trace(self, *, is_last: bool) -> Report:
        reports = []

        def on_end(evidence: Evidence) -> int:
            reports.append(merge(evidence))
            return 0

        settings = Settings(TraceOptions(ignore=self.suppressions, keep_going=True), steps=self.steps, compares=True)
        hidden = None if is_last else subprocess.DEVNULL
        with (
            self.stdin.from_the_start() as stdin,
            contextlib.nullcontext("") if is_last else _appends_taken_back() as journal,
        ):
            streams = {"stdin": stdin, "stdout": hidden, "stderr": hidden}
            supervise(self.command, settings, lambda _: None, on_end, journal=journal, **streams)
        # The run went on to its end, so that its output is whole, and one NaN leads to many findings.
        return without_recorded_gaps(dataclasses.replace(reports[0], findings=reports[0].findings[:1]))


@contextlib.contextmanager
def _appends_taken_back() -> Iterator[str]:
    """Gives the path of the run's journal."""
    with tempfile.TemporaryDirectory(prefix="tensorsan-", ignore_cleanup_errors=True) as folder:
        journal = Path(folder, "journal")
        journal.touch()
        try:
            yield str(journal)
        finally:
            take_back(read_journal(str(journal)))


def _lost_recordings(mailbox: Mailbox) -> list[Unchecked]:
    """Of the processes that have handed in no tape. A helper, such as a fork server, ends just after the program."""
    deadline = time.monotonic() + STRAGGLER_SECONDS
    while True:
        owed = {path: int(path.stem.partition("-")[2]) for path in Path(mailbox.parts).glob(f"*{OWED}")}
        living = set(filter(is_running, owed.values()))
        if not living or time.monotonic() > deadline:
            break
        time.sleep(_TICK_SECONDS)
    lost = []
    for path, pid in owed.items():
        # The tape may have come since.
        with contextlib.suppress(FileNotFoundError):
            how = "outlived the program" if pid in living else "was killed, or left without Python's exit,"
            what = f"what a process of {os.fsdecode(path.read_bytes()) or 'the program'} computed"
            lost.append(Unchecked(what, f"it {how} before it could hand in its recording"))
    return lost


def _start_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(_MOST_BYTES).decode(errors="replace")


def _end_of(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _MOST_BYTES))
    return file.read(_MOST_BYTES).decode(errors="replace")


def _how_it_ended(code: int, texts: Sequence[str]) -> str:
    ending = f"it was killed by {signal_name(-code)}" if code < 0 else f"it ended with status {code}"
    said = next((text.strip().splitlines()[-1] for text in texts if text.strip()), None)
    return f"{ending} ({said})" if said else ending


def _by_rank(tapes: list[ResultTape]) -> list[ResultTape]:
    """A launcher may compute a little too, and is no counterpart of a rank."""
    gaps = [gap for tape in tapes for gap in tape.gaps]
    ranks = [tape for tape in tapes if tape.rank is not None or tape.failure]
    kept = sorted(ranks, key=lambda tape: tape.rank or 0)
    kept = kept or [joined([tape for tape in tapes if tape.outputs] or tapes[:1] or [ResultTape()])]
    kept[0].gaps = gaps
    return kept
