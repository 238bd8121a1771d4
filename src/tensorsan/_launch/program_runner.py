"""Runs a command as one side of a comparison, as often as that takes."""

from __future__ import annotations

import dataclasses
import json
import os
import pickle
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from tensorsan._compare.runner import RunFailedError, without_recorded_gaps
from tensorsan._launch.mailbox import DIED, UNARMED, Mailbox
from tensorsan._launch.merge import Evidence, merge
from tensorsan._launch.process_report import Settings
from tensorsan._launch.shared_input import SharedInput
from tensorsan._launch.signals import SignalRelay
from tensorsan._launch.supervisor import signal_name, start, supervise
from tensorsan._report import Report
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
            ):
                program = start(self.command, mailbox, stdin=stdin, stdout=printed, stderr=errors)
                while program.poll() is None:
                    time.sleep(_TICK_SECONDS)
                    relay.forward_to(program)
                if relay.was_told_to_end:
                    raise KeyboardInterrupt
                said, text = _read(errors, end=True), _read(printed, end=False)
            # The folder is private, and only our own agents have written to it.
            tapes: list[ResultTape] = [
                pickle.loads(path.read_bytes()) for path in sorted(Path(mailbox.parts).glob("*.tape"))
            ]
            if program.returncode and not any(tape.failure for tape in tapes):
                raise RunFailedError(_how_it_ended(program.returncode, (*mailbox.texts(DIED), said)))
            if why := next(iter(mailbox.texts(UNARMED)), None):
                raise RunFailedError(why)
        tapes = _by_rank(tapes)
        tapes[0].printed = text
        return tapes

    def trace(self, *, is_last: bool) -> Report:
        reports = []

        def on_end(evidence: Evidence) -> int:
            reports.append(merge(evidence))
            return 0

        settings = Settings(TraceOptions(ignore=self.suppressions, keep_going=True), steps=self.steps)
        hidden = None if is_last else subprocess.DEVNULL
        with self.stdin.from_the_start() as stdin:
            supervise(self.command, settings, lambda _: None, on_end, stdin=stdin, stdout=hidden, stderr=hidden)
        # The run went on to its end, so that its output is whole, and one NaN leads to many findings.
        return without_recorded_gaps(dataclasses.replace(reports[0], findings=reports[0].findings[:1]))


def _read(file: IO[bytes], *, end: bool) -> str:
    """Its first or its last part."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _MOST_BYTES) if end else 0)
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
